"""A connection to the agent on one node, through the system's OpenSSH.

OpenSSH, not a Python client, so that a host is reached exactly as `ssh HOST` reaches it. One connection carries
everything: the agent travels as its first bytes and then answers requests.
"""

import contextlib
import fcntl
import functools
import os
import select
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any, Self

from gpuherd.agent.protocol import frames as wire
from gpuherd.agent.protocol.errors import HerdError, NodeError
from gpuherd.agent.protocol.frames import Message
from gpuherd.core.programs import find_program
from gpuherd.core.ssh import bootstrap, login, multiplexing
from gpuherd.core.ssh.certificates import key_for
from gpuherd.core.ssh.route import Route

if TYPE_CHECKING:
    from gpuherd.core.ssh.agent_client import AgentClient

_TIMEOUTS = {"ConnectTimeout": "15", "ServerAliveInterval": "5", "ServerAliveCountMax": "4"}
_PLAIN = {"RequestTTY": "no", "RemoteCommand": "none", "ClearAllForwardings": "yes", "ForwardX11": "no"}

Frames = Callable[[Any, bytes], object]
_STALE_SECONDS = 10


class Unreachable(HerdError):
    """The network or the node is down. That says nothing about a job, and trying again can help."""

    code = "unreachable"


class _NoAgent(Unreachable):
    """The node has not kept the agent, or has that of another version."""


def ssh_command(route: Route, **settings: str) -> list[str]:
    """`ssh` and its options, up to the destination."""
    config = login.config_file() if route.own_config else os.devnull
    options = {**_TIMEOUTS, **route.options, **route.first_try, **settings}
    words = [word for name, value in options.items() for word in ("-o", f"{name}={value}")]
    return [find_program("ssh"), *(["-F", config] if config else []), *words, "--", route.destination]


def settings(route: Route) -> list[tuple[str, str]]:
    """All that OpenSSH would use, names in lower case. Nothing connects."""
    ssh, *words = ssh_command(route)
    done = subprocess.run([ssh, "-G", *words], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        complaint = f"OpenSSH cannot resolve {route.destination}: {done.stderr.strip()}"
        raise login.explain(route.destination, route, done.stderr) or NodeError(complaint, "Correct your SSH config.")
    return [(key, value) for key, _, value in (line.partition(" ") for line in done.stdout.splitlines())]


class Link:
    """A connection to one node's agent. Connects on first use, and again after any error. For one thread at a time."""

    module = "serve"
    """The agent's module that answers. Its `main` is given the work folder and the `arguments`."""
    arguments: Sequence[object] = ()
    may_stay = True
    """Whether a loaded agent stays on the node for as long as the login is kept."""

    def __init__(self, name: str, route: Route, work_dir: str, remedy: Callable[[], str], keep_for: str = "") -> None:
        """`remedy` says what to do if the node does not answer. `keep_for` is a cluster's id, to keep the login."""
        self.name, self.route, self.work_dir, self._remedy = name, route, work_dir, remedy
        self._ssh: subprocess.Popen[bytes] | None = None
        self._greeted = self._hung_up = self._reused = self._lacked_agent = False
        self._control = multiplexing.control_path(keep_for, route)
        self._asked_ahead: list[Message] = []
        """The requests that went with an earlier one, and whose replies have yet to be read."""
        self._payload_ahead = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self._ssh is not None and self._ssh.poll() is None

    @property
    def incoming(self) -> IO[bytes]:
        """For a receiver of frames that reads those which belong to its first one by itself."""
        return self._incoming

    @property
    def has_login(self) -> bool:
        """Whether an earlier command's login is still open."""
        return bool(self._control and self._control.exists())

    @property
    def kept(self) -> dict[str, str]:
        """The settings with which another `ssh` joins this login, if it is kept."""
        return multiplexing.options(self._control)

    def open(self) -> IO[bytes]:
        """Start connecting without waiting for it."""
        if self._hung_up:
            raise NodeError(f"The connection to {self.name} has been closed.")
        if self._ssh is None:
            self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
            self._reused = self.has_login
            self._ssh = subprocess.Popen(
                [*ssh_command(self.route, **_PLAIN, **self.kept), wire.SSH_COMMAND],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._complaints,
                env=login.environment() if self.route.own_config else None,
                bufsize=1 << 16,
                start_new_session=True,  # Ctrl-C is ours to handle.
            )
            assert self._ssh.stdin and self._ssh.stdout
            self._outgoing, self._incoming, self._greeted = self._ssh.stdin, self._ssh.stdout, False
            for pipe in (self._outgoing, self._incoming):
                with contextlib.suppress(AttributeError, OSError):  # Linux only.
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, wire.CHUNK // 4)
            self._watchdog = threading.Timer(_STALE_SECONDS, self._end_if_stale)
            self._watchdog.daemon = True
            if self._reused:
                self._watchdog.start()
            with contextlib.suppress(BrokenPipeError):
                self._outgoing.write(self._first_bytes())  # Gathered while ssh logs in.
                self._outgoing.flush()
        return self._outgoing

    def _first_bytes(self) -> bytes:
        key = key_for(f"{self.route.destination} {self.work_dir}")
        kept = self._control.name if self._control and self.may_stay else ""
        with_agent = self._lacked_agent or not self._reused  # A kept login has brought it, and costs little to try.
        return bootstrap.first_bytes(self.work_dir, key, self.module, self.arguments, kept, with_agent)

    def _end_if_stale(self) -> None:
        """End a kept connection that has not answered.

        A kept connection that a sleep or a change of network has broken stays silent, and does not fail.
        """
        with contextlib.suppress(OSError, ValueError):
            if self._control and not self._greeted and not select.select([self._incoming], [], [], 0)[0]:
                multiplexing.end(self._control)

    def put(self, message: Message, payload: bytes = b"") -> None:
        """Send a frame that has no reply."""
        if self._asked_ahead:  # Its reply is in the way, and may be long.
            self.close()
        try:
            wire.send(self.open(), message, payload)
        except BrokenPipeError:
            self._reply(None)  # Raises the reason.

    def hint(self, message: Message) -> None:
        """Send at once a frame that has no reply, and without which all still works."""
        if not self._asked_ahead:
            with contextlib.suppress(BrokenPipeError):
                wire.send(self.open(), message)
                self._outgoing.flush()

    def agent(self, frames: Frames | None = None, payload: bytes = b"", then: Sequence[Message] = ()) -> "AgentClient":
        """The agent's requests. `frames` is given what comes before a reply, and `payload` goes with the request."""
        from gpuherd.core.ssh.agent_client import AgentClient  # Not before the agent is starting.

        return AgentClient(functools.partial(self.call, payload=payload, frames=frames, then=then))

    def call(
        self,
        do: str,
        payload: bytes = b"",
        frames: Frames | None = None,
        then: Sequence[Message] = (),
        **arguments: object,
    ) -> Any:
        """The reply of the agent's method `do`. `frames` is given those that come before it.

        `then` are the requests that are expected next, which get the same payload. The agent answers them at once, so
        they cost no round trip.
        """
        try:
            request = {"do": do, **arguments}
            if self._asked_ahead[:1] == [request] and payload in (b"", self._payload_ahead):
                del self._asked_ahead[0]
            else:
                self.put({**request, "then": then} if then else request, payload)
                with contextlib.suppress(BrokenPipeError):
                    self._outgoing.flush()
                self._asked_ahead, self._payload_ahead = list(then), payload
            return self._reply(frames)
        except _NoAgent:
            self._lacked_agent = True
            return self.call(do, payload, frames, then, **arguments)
        except Unreachable:
            if self._greeted or not (self._reused and self._control):
                raise
            multiplexing.end(self._control)
            return self.call(do, payload, frames, then, **arguments)
        except login.Denied:
            if not self.route.first_try:
                raise
        self.route = replace(self.route, first_try={})
        reply = self.call(do, payload, frames, then, **arguments)
        login.first_try_note(self.route).touch()
        return reply

    def _reply(self, frames: Frames | None) -> Any:
        try:
            while not self._greeted:
                if not (line := self._incoming.readline()):
                    raise EOFError
                self._greeted = line == wire.GREETING
            while True:
                message, payload = wire.receive(self._incoming)
                if "reply" in message:
                    return message["reply"]
                if "error" in message:
                    raise NodeError(f"{self.name}: {message['error']}", message["remedy"], message["code"])
                assert frames, message
                frames(message, payload)
        except EOFError:
            raise self._diagnose() from None
        except BaseException:
            self.close()
            raise

    def _diagnose(self) -> HerdError:
        assert self._ssh
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(5)
        status = self._ssh.returncode
        self._complaints.seek(0)
        said = self._complaints.read().decode(errors="replace").replace("\r", "").strip()
        self.close()
        if refused := login.explain(self.name, self.route, said):
            return refused
        if "Traceback" in said:
            return NodeError(
                f"The agent on {self.name} crashed:\n{said}", "This is a fault in gpuherd; please report it."
            )
        last = said.splitlines()[-1] if said else "the connection ended"
        if self._greeted:
            return Unreachable(f"{self.name} is unreachable: {last}", self._remedy())
        if status == bootstrap.NO_AGENT and not self._lacked_agent:
            return _NoAgent(f"{self.name} no longer has gpuherd's agent.", "Try again.")
        if status == bootstrap.UNFIT:
            return NodeError(f"{self.name}: {last}.", "Put that right on the node, or choose another `workDir`.")
        if "python3" in said:
            return NodeError(f"{self.name} has no python3: {last}", "Install Python 3.8 or later there.")
        return Unreachable(f"{self.name} is unreachable: {last}", self._remedy())

    def close(self) -> None:
        self._asked_ahead = []
        if ssh := self._ssh:
            self._ssh = None
            self._watchdog.cancel()
            ssh.terminate()
            with contextlib.suppress(OSError):
                self._outgoing.close()
            ssh.wait()
            self._incoming.close()
            self._complaints.close()

    def hang_up(self) -> None:
        """End the connection from another thread, for good."""
        self._hung_up = True
        if ssh := self._ssh:
            ssh.terminate()
