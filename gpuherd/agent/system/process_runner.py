"""Run a step and see all of its processes out.

The runner is a process between the step and its caller. It adopts the step's orphans, so that none escapes, copies
the output with secrets masked, and ends the step when told to or when the caller dies.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import select
import signal
import struct
import sys
import time
from typing import Callable, Iterable, NoReturn

from ..protocol.records import GRACE
from . import processes
from .graceful_stop import GracefulStop, Killing

LEFTOVER_GRACE = 5.0
"""For what a script left in the background when it ended."""
sigterm_spread = 0.0
"""Set where a SIGTERM from outside reaches the whole job, as Slurm's does, to the seconds that this may take.

One of ours beside it could cut a save short.
"""
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Mask:
    """Hides secrets in a stream, also where one is split between two reads."""

    def __init__(self, secrets: Iterable[str]) -> None:
        # A long line of a key is as bad as the key; a short one, like a brace, is just text.
        lines = {line.strip() for secret in secrets for line in [secret, *re.findall(".{16,}", secret)]}
        self._secrets = sorted((os.fsencode(line) for line in lines if line), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)))
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """The data with its secrets masked. Empty data ends the stream."""
        if not self._secrets:
            return data
        text = self._held + data
        cut = len(text)
        if data:
            starts = range(max(0, len(text) - len(self._secrets[0]) + 1), len(text))
            cut = next((at for at in starts if any(each.startswith(text[at:]) for each in self._secrets)), cut)
            cut = next(
                (found.start() for found in self._pattern.finditer(text) if found.start() < cut < found.end()),
                cut,
            )
        self._held = text[cut:]
        return self._pattern.sub(b"***", text[:cut])


def fork(body: Callable[[], int | None], keep: Iterable[int] = ()) -> int:
    """Run `body` in a child that has only the standard streams and the descriptors in `keep`."""
    pid = os.fork()
    if pid:
        return pid
    status = 70
    try:
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, null, *keep}:
            # Not closed: objects inherited from the parent still name these numbers, and would close their reuse.
            os.dup2(null, descriptor, inheritable=False)
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        status = body() or 0
    except BaseException:
        sys.__excepthook__(*sys.exc_info())
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def detach(body: Callable[[], int | None], keep: Iterable[int], errors: str) -> None:
    """Run `body` in a session of its own, where the end of the SSH connection does not reach it."""

    def leave() -> None:
        os.setsid()
        os.chdir("/")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
        os.dup2(2, 1)
        fork(body, keep)

    os.waitpid(fork(leave, keep), 0)


def readable(descriptor: int) -> bool:
    return bool(select.select([descriptor], [], [], 0)[0])


def exit_code(status: int) -> int:
    """A wait status as a shell reports it."""
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


class ProcessRunner:
    """Runs a step and ends all its processes; this is the caller's handle.

    `select` finds it readable once the step and all that it started have ended.
    """

    def __init__(
        self,
        step: Callable[[], int | None],
        output: int,
        secrets: Iterable[str] = (),
        marker: str | None = None,
        killing: Killing = lambda doomed: None,
    ) -> None:
        """`step` runs in a new process, and may `exec`. What it prints is written to the descriptor `output`.

        The processes of a container are no descendants of the step, and are known by the variable `marker`.
        """
        orders, self._orders = os.pipe()
        self._report, report = os.pipe()
        watch = _Watch(orders, output, Mask(secrets), marker, killing)
        self._pid = fork(lambda: watch.run(step, report), keep=(orders, report, output))
        os.close(orders)
        os.close(report)

    def fileno(self) -> int:
        return self._report

    @property
    def has_ended(self) -> bool:
        return readable(self._report)

    def stop(self, grace: float = GRACE) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._orders, struct.pack("d", grace))

    def result(self) -> int | None:
        """Waits for the step's exit code. None if the runner itself was killed."""
        code = os.read(self._report, 1)
        os.waitpid(self._pid, 0)
        os.close(self._report)
        os.close(self._orders)
        return code[0] if code else None


class _Watch:
    """The runner process."""

    def __init__(self, orders: int, output: int, mask: Mask, marker: str | None, killing: Killing) -> None:
        self.killing = killing
        self.orders, self.output, self.mask, self.marker = orders, output, mask, marker
        self.code: int | None = None
        self.deadline = float("inf")
        self.stop: GracefulStop | None = None
        self.next_census = 0.0
        self.silent_until = 0.0

    def run(self, step: Callable[[], int | None], report: int) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        printed, pipe = os.pipe()
        woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self.leader = fork(lambda: _begin(step, pipe), keep=[pipe])
        os.close(pipe)
        sources = [printed, woken, self.orders]
        while self._reap():
            nap = self._signal() if self.deadline < float("inf") else None
            for source in select.select(sources, [], [], nap)[0]:
                data = os.read(source, 8 if source == self.orders else 1 << 16)
                if source == printed and data:
                    self._write(data)
                elif source == self.orders:
                    self._allow(struct.unpack("d", data)[0] if data else GRACE)
                elif source == woken and signal.SIGTERM in data:
                    self._on_sigterm()
                if not data:
                    sources.remove(source)
        os.set_blocking(printed, False)
        with contextlib.suppress(BlockingIOError):
            for data in iter(lambda: os.read(printed, 1 << 16), b""):
                self._write(data)
        self._write(b"")
        with contextlib.suppress(BrokenPipeError):
            os.write(report, bytes([137 if self.code is None else self.code]))

    def _on_sigterm(self) -> None:
        if sigterm_spread and self.silent_until < float("inf"):
            self.silent_until = self.deadline = float("inf")
        self._allow(GRACE)

    def _allow(self, grace: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + grace)

    def _reap(self) -> bool:
        """Whether there is anything left to wait for."""
        try:
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid == self.leader and not os.WIFSTOPPED(status):
                    self.code = exit_code(status)
        except ChildProcessError:
            return False
        if self.code is not None and self.deadline == float("inf"):
            # The script's shell may have died of a signal that is still on its way here.
            self.silent_until = time.monotonic() + sigterm_spread
            self._allow(sigterm_spread + LEFTOVER_GRACE)
        return time.monotonic() < self.deadline + 10  # Stuck in a driver, a process survives even SIGKILL.

    def _signal(self) -> float:
        """Signal the step's processes. Returns the seconds until it wants to be called again."""
        now, orphans = time.monotonic(), []
        if now >= self.deadline:
            self.killing(processes.family(self.marker, [os.getpid()]))
            processes.send(processes.family(None, [os.getpid()]), signal.SIGKILL)
            return 0.1
        if self.stop is None and now < self.silent_until:
            return 0.1
        if self.stop is None:
            self.stop = GracefulStop(processes.family(self.marker, [os.getpid()]), self.killing)
        elif now >= self.next_census:
            orphans = [each for each in processes.family(None, [os.getpid()]) if each.parent == os.getpid()]
            self.next_census = now + 0.1
        self.stop.advance(orphans)
        return 0.001 if self.stop.urgent else 0.05

    def _write(self, data: bytes) -> None:
        text = self.mask.feed(data)
        with contextlib.suppress(OSError):  # A full disk costs the log some lines, but must not block the job.
            while text:
                text = text[os.write(self.output, text) :]


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _begin(step: Callable[[], int | None], pipe: int) -> int | None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(pipe, 1)
    os.dup2(pipe, 2)
    return step()


def become(command: list[str], variables: dict[str, str], folder: str) -> NoReturn:
    """The last act of a step that runs a program."""
    os.chdir(folder)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and programs would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", flush=True)
        os._exit(127)
