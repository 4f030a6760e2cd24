"""The supervisors of one job, one on each node, keeping in step with no client attached.

The first node leads. The others hold a TLS connection to it, over which they report trouble and meet between steps.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import time
from pathlib import Path
from typing import IO, Any, Callable, Iterator, Mapping, TypedDict, cast

from ..protocol import frames
from ..protocol.advice import fab
from ..protocol.errors import NodeError
from ..protocol.records import Contact, Outcome, Record, decode
from ..system import tls

# When a node vanishes or a job is cancelled, ranks fail too. Those failures are effects, not the cause.
_WEIGHT = {"failed": 1, "interrupted": 2, "cancelled": 3}
_PROOF_SIZE = 32
_TLS_HANDSHAKE = b"\x16"
"""The first byte of one. A token's is a hexadecimal digit."""
_GREETING_SECONDS, _ACCEPT_SECONDS = 5, 60
"""How long a listener waits for a caller to speak, and a caller for a listener that is busy."""
_LANES = 1000


class PeerUnreachable(NodeError):
    code = "network"


def _keep_alive(connection: socket.socket) -> None:
    """Turn on TCP keep-alive. A node that has been silent for two minutes is gone."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 20)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 120_000)


def tell(connection: socket.socket, message: Mapping[str, object]) -> None:
    with contextlib.suppress(OSError), connection.makefile("wb") as stream:  # Its end shows up when we next read.
        frames.send(stream, message)


def listen_to(connection: socket.socket, kind: type[Record]) -> Record | None:
    try:
        with connection.makefile("rb", buffering=0) as stream:
            return decode(kind, frames.receive(cast("IO[bytes]", stream))[0])
    except (OSError, EOFError, frames.Garbled):
        return None


def dial(contact: Contact, purpose: Mapping[str, object]) -> tuple[socket.socket, str]:
    """A connection to the leader, and the address at which it answered. It returns once the leader has accepted."""
    complaint: object = ""
    for address in contact["addresses"]:
        try:
            connection = _connect(contact, address)
        except OSError as error:
            complaint = error.strerror or error
            continue
        tell(connection, {**purpose, "address": address})
        return connection, address
    raise PeerUnreachable(
        f"It cannot reach node0 at {' or '.join(contact['addresses'])}, port {contact['port']}: {complaint}.",
        "Let the nodes reach each other on every TCP port, or run on one with `nodes: 1` in workload.yaml.",
    )


@contextlib.contextmanager
def call(contact: Contact, errand: str, opening: Mapping[str, object]) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The streams from and to the leader, for one errand, once its `opening` frame is sent."""
    from ssl import SSLError

    try:
        with dial(contact, {errand: True})[0] as line, line.makefile("rb") as incoming, line.makefile("wb") as outgoing:
            frames.send(outgoing, opening)
            outgoing.flush()
            yield incoming, outgoing
    except (EOFError, ConnectionError, SSLError):
        raise PeerUnreachable(
            "The first node stopped sending files.", f"Go on from there with: {fab('resume')}"
        ) from None


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "localhost"


def _proofs(contact: Contact) -> tuple[bytes, bytes]:
    """What a caller says, and what the listener answers. A neighbour who takes over a freed port cannot answer."""
    token = contact["token"].encode()
    return token[:_PROOF_SIZE], token[_PROOF_SIZE:]


def _connect(contact: Contact, address: str) -> socket.socket:
    """Over TLS, unless the contact is for the listener's own node."""
    context = tls.client_context(contact["certificate"]) if contact.get("certificate") else None
    if not (context or _is_loopback(address)):
        raise ConnectionError("it has no key for TLS")
    greeting, answer = _proofs(contact)
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.create_connection((address, contact["port"]), timeout=5))
        _keep_alive(connection)
        connection.settimeout(_ACCEPT_SECONDS)
        if context:
            connection = on_failure.enter_context(context.wrap_socket(connection))
        connection.sendall(greeting)
        if not hmac.compare_digest(connection.recv(_PROOF_SIZE), answer):
            raise ConnectionError("something else answers there")
        on_failure.pop_all()
    connection.settimeout(None)
    return connection


class Listener(socket.socket):
    """Speaks TLS to the callers that begin with it, which are all but those on its own node."""

    root: Path

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(connection)
            _keep_alive(connection)
            connection.settimeout(_GREETING_SECONDS)
            if connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                connection = tls.server_context(self.root).wrap_socket(connection, server_side=True)
            on_failure.pop_all()
        return connection, address


def listen(address: str, root: Path) -> tuple[socket.socket, Contact]:
    """A socket for other nodes to `dial`, and what they need for that. With no address, only for this machine."""
    # Behind address translation the name that the client knows may be no good, but the one sshd saw is.
    own = os.environ.get("SSH_CONNECTION", "").split()[2:3] if address else []
    address = address or "127.0.0.1"
    addresses = list(dict.fromkeys([address, *own]))
    loopback = all(map(_is_loopback, addresses))
    both = not loopback and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    bound = socket.create_server((address if loopback else "", 0), family=family, backlog=512, dualstack_ipv6=both)
    listener = Listener(fileno=bound.detach())
    listener.root = root
    port, token = listener.getsockname()[1], os.urandom(_PROOF_SIZE).hex()
    return listener, {"addresses": addresses, "port": port, "token": token, "certificate": tls.certificate(root)}


def from_own_node(listener: socket.socket, contact: Contact) -> Contact:
    """The contact over loopback, where nobody can listen in. A host cannot always reach itself by its public name."""
    bound = listener.getsockname()[0]
    return {**contact, "addresses": [bound if _is_loopback(bound) else "127.0.0.1"], "certificate": ""}


def purpose_of(connection: socket.socket, own: Contact, kind: type[Record]) -> Record:
    """What a caller has come for. Empty unless it knows the token."""
    greeting, answer = _proofs(own)
    if not hmac.compare_digest(connection.recv(_PROOF_SIZE), greeting):
        return kind()
    connection.sendall(answer)
    purpose = listen_to(connection, kind)
    connection.settimeout(None)
    return purpose or kind()


def share_key(root: Path, connection: socket.socket) -> None:
    """The first node's half of `obtain_key`."""
    tell(connection, {"key": (root / tls.KEY_FILE).read_text()})


def obtain_key(root: Path, first_node: Contact) -> None:
    """A node that has joined with no client was given no key over SSH, and needs one to lead a job."""
    if not tls.certificate(root):
        with dial(first_node, {"key": True})[0] as connection:
            if answer := listen_to(connection, dict):
                tls.keep(root, answer["key"])


def _secret_of(contact: Contact) -> str:
    token = contact["token"].encode() if contact else os.urandom(_PROOF_SIZE)
    return hmac.new(token, b"job", "sha256").hexdigest()


def _lost(node: str) -> Outcome:
    return Outcome("interrupted", reason=f"The other nodes lost contact with {node}.", node=node, cause="lost")


class PeerMessage(TypedDict, total=False):
    join: str
    address: str
    question: bool
    trouble: Outcome
    arrived: bool
    progress: bool
    """The job is at work on that node. True if it has also shown something new."""
    verdict: Outcome | None
    port: int
    workers: list[str]
    """For each node in the order of their ranks, its address with a free port."""


class Peers:
    address = "127.0.0.1"
    """The leader's, as this node's ranks should use it."""
    secret: str
    """Known to the job's nodes alone. The script gets it as `JOB_SECRET`."""
    trouble: Outcome | None = None
    """Set on every node soon after one raises the alarm."""
    meeting: PeerMessage | None = None
    """Set once every node has arrived."""

    def sockets(self) -> list[socket.socket]:
        raise NotImplementedError

    def hear(self, source: socket.socket) -> None:
        """Handle one of `sockets` that has become readable."""
        raise NotImplementedError

    def alarm(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def arrive(self) -> None:
        """This node has finished its step."""
        raise NotImplementedError

    def progress(self, shown: bool) -> None:
        """The job is at work on this node. `shown` says that it has written something too."""
        raise NotImplementedError

    def _note(self, outcome: Outcome) -> bool:
        graver = self.trouble is None or _WEIGHT[outcome.state] > _WEIGHT[self.trouble.state]
        if graver:
            self.trouble = outcome
        return graver


class Leader(Peers):
    def __init__(
        self,
        followers: list[str],
        address: str,
        root: Path,
        answer: Callable[[socket.socket], None],
    ) -> None:
        """`answer` is given the connection of a follower that has come with a question."""
        self.expected = set(followers)
        self.contact: Contact = {}
        self.lane: int | None = None
        self._answer = answer
        self.progressed = self.worked = time.monotonic()
        """When the job last showed something new on any node, and when it last did any work."""
        self._peers: dict[socket.socket, str] = {}
        self._arrived: set[str] = set()
        self._workers = dict.fromkeys(followers, "")
        self._listeners = []
        if followers:
            listener, self.contact = listen(address, root)
            self._listeners.append(listener)
        self.secret = _secret_of(self.contact)

    def sockets(self) -> list[socket.socket]:
        return [*self._listeners, *self._peers]

    def hear(self, source: socket.socket) -> None:
        if source in self._listeners:
            with contextlib.suppress(OSError):
                self._admit(source.accept()[0])
        else:
            message = listen_to(source, PeerMessage)
            if message is None:
                self.alarm(_lost(self._peers.pop(source)))
            elif "trouble" in message:
                self.alarm(Outcome(*message["trouble"]))
            elif "progress" in message:
                self.progress(message["progress"])
            else:
                self._arrived.add(self._peers[source])
                with contextlib.suppress(OSError):
                    self._workers[self._peers[source]] = _with_port(source.getpeername()[0], message.get("port", 0))
        self._convene()

    def _admit(self, connection: socket.socket) -> None:
        purpose = purpose_of(connection, self.contact, PeerMessage)
        if purpose.get("join") in self.expected:
            self.expected.remove(purpose["join"])
            self._peers[connection], self.address = purpose["join"], purpose["address"]
            if self.trouble:
                tell(connection, {"trouble": self.trouble})
            return
        with connection:
            if "question" in purpose:
                self._answer(connection)

    def give_up(self, outcome: Outcome) -> None:
        """Stop waiting for followers that have not joined."""
        self.expected.clear()
        self.alarm(outcome)
        self._convene()

    def alarm(self, outcome: Outcome) -> None:
        if self._note(outcome):
            for peer in self._peers:
                tell(peer, {"trouble": outcome})

    def arrive(self) -> None:
        self._arrived.add("")
        self._convene()

    def progress(self, shown: bool) -> None:
        self.worked = time.monotonic()
        if shown:
            self.progressed = self.worked

    def _convene(self) -> None:
        if not self.expected and self._arrived >= {"", *self._peers.values()}:
            self._arrived.clear()
            port = _free_port(self.lane)
            workers = [_with_port(self.address, port), *self._workers.values()]
            self.meeting = {"verdict": self.trouble, "port": port, "workers": workers}
            self.trouble = None
            for peer in self._peers:
                tell(peer, self.meeting)


class Follower(Peers):
    def __init__(self, name: str, contact: Contact, first: str = "node0") -> None:
        self._first, self.secret = first, _secret_of(contact)
        self._leader, self.address = dial(contact, {"join": name})
        self._alone = self._waiting = False

    def sockets(self) -> list[socket.socket]:
        return [] if self._alone else [self._leader]

    def hear(self, source: socket.socket) -> None:
        message = listen_to(source, PeerMessage)
        if message is None:
            self._alone = True
            self._note(_lost(self._first))
            if self._waiting:
                self.arrive()
        elif "trouble" in message:
            self._note(Outcome(*message["trouble"]))
        else:
            self.meeting, self.trouble, self._waiting = message, None, False

    def alarm(self, outcome: Outcome) -> None:
        if self._note(outcome):
            tell(self._leader, {"trouble": outcome})

    def progress(self, shown: bool) -> None:
        tell(self._leader, {"progress": shown})

    def arrive(self) -> None:
        self._waiting = True
        if self._alone:
            self.meeting = {"verdict": self.trouble}
        else:
            tell(self._leader, {"arrived": True, "port": _free_port(None)})


def _with_port(address: str, port: int) -> str:
    if address.startswith("::ffff:") and "." in address:
        address = address.rpartition(":")[2]
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _free_port(lane: int | None) -> int:
    """A free port below the range of outgoing connections, one of which could take it before torchrun does."""
    while True:
        port = 20000 + int.from_bytes(os.urandom(2), "big") % 10000
        if lane is not None:  # A neighbour may have picked its own, and not yet be listening.
            port += (lane - port) % _LANES
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
