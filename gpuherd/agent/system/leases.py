"""Locks for a folder that several machines share, where `flock` may fail or hold on one machine only.

A lease is a symbolic link that names its holder, since making one is atomic on every shared file system. The holder
keeps touching it. No clocks are compared: a waiter breaks a lease that it has watched stay the same for long enough.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Callable, Iterator

from . import processes

RENEW_SECONDS = 5.0
STALE_SECONDS = 90.0
"""Longer than NFS caches a file's times."""
in_use = False
"""Set by a process that works in a shared folder. `disk.locked` then takes leases."""


def link_of(path: Path) -> Path:
    return Path(f"{path}.lease")


@contextlib.contextmanager
def held(path: Path, waiting: Callable[[], object] = lambda: None) -> Iterator[None]:
    import threading  # Only a shared folder pays for it.

    link, holder, released = link_of(path), f"{_machine()} {os.getpid()} {os.urandom(8).hex()}", threading.Event()
    _acquire(link, holder, waiting)

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(link, follow_symlinks=False)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        release(link, holder)


def take(link: Path, holder: str) -> bool:
    """Whether the link is now the holder's. Over NFS, a request that succeeded can be reported as failed."""
    with contextlib.suppress(FileExistsError):
        os.symlink(holder, link)
        return True
    return holder_of(link) == holder


def release(link: Path, holder: str) -> None:
    if holder_of(link) == holder:
        link.unlink(missing_ok=True)


def holder_of(link: Path) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(link)
    return ""


def _machine() -> str:
    """Equal for processes that can see each other."""
    return f"{os.uname().nodename}:{os.stat('/proc/self/ns/pid').st_ino}"


def _acquire(link: Path, holder: str, waiting: Callable[[], object]) -> None:
    began = since = time.monotonic()
    seen, told = ("", 0), False
    while not take(link, holder):
        with contextlib.suppress(FileNotFoundError):
            now = os.readlink(link), link.lstat().st_mtime_ns
            if now != seen:
                seen, since = now, time.monotonic()
            if _has_died(now[0]) or time.monotonic() > since + STALE_SECONDS:
                _break(link, now[0], holder)
        if not told and time.monotonic() > began + 2:
            told = True
            waiting()
        time.sleep(min(1.0, 0.01 + (time.monotonic() - began) / 4) * os.urandom(1)[0] / 255)


def _has_died(holder: str) -> bool:
    machine, pid, _ = holder.rsplit(" ", 2)
    return machine == _machine() and processes.inspect(int(pid)) is None


def _break(link: Path, old: str, holder: str) -> None:
    """One waiter at a time, or a second would remove the lease that the first has just taken."""
    turn = Path(f"{link}.{old.rpartition(' ')[2]}")
    if take(turn, holder):
        release(link, old)
        release(turn, holder)
