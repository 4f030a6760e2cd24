"""Find and end a set of processes, and no others. Linux only: it reads /proc."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import stat
import time
from typing import Callable, Iterable, NamedTuple

_CLOCK_SLACK = 0.1
"""Seconds. Files are dated by a coarse clock."""


class Process(NamedTuple):
    pid: int
    started: int
    """Clock ticks since boot. With the pid it tells a process from a later one that reuses the number."""
    parent: int
    group: int


def inspect(pid: int) -> Process | None:
    """The process, unless it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b")")[2].split()
    except OSError:
        return None
    if not fields or fields[0] in (b"Z", b"X"):
        return None
    return Process(pid, int(fields[19]), int(fields[1]), int(fields[2]))


def read(pid: int, name: str) -> bytes:
    """A file of a process in /proc. Empty if the process has ended, or is another user's and the file is private."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def every_id() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def ids_since(moment: float) -> list[int]:
    """Of the processes that may have started since then. A process's folder is dated when somebody first sees it."""
    found = []
    for pid in every_id():
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_ctime > moment - _CLOCK_SLACK:
                found.append(pid)
    return found


def with_argument(*words: str) -> list[Process]:
    """The processes that have all these in their command lines, oldest first."""
    found = []
    for pid in every_id():
        line = read(pid, "cmdline")
        if all(os.fsencode(word) in line for word in words):
            found.append(inspect(pid))
    return sorted(filter(None, found), key=lambda process: process.started)


def family(marker: str | None, roots: Iterable[int] = (), among: Iterable[int] | None = None) -> list[Process]:
    """`roots`, the processes with `NAME=VALUE` marker in their environment, and all their descendants.

    Descent finds children that cleared their environment; the marker finds those whose parent has died.
    The caller is never included. With `among`, no other processes are looked at.
    """
    table = list(filter(None, map(inspect, every_id() if among is None else among)))
    members = set(roots)
    if marker:
        members.update(each.pid for each in table if os.fsencode(marker) in read(each.pid, "environ").split(b"\0"))
    while children := {process.pid for process in table if process.parent in members} - members:
        members |= children
    return [process for process in table if process.pid in members and process.pid != os.getpid()]


class NewFamily:
    """The `family` of a marker that no process has yet. A shared machine's thousands of older ones are never read."""

    def __init__(self, marker: str) -> None:
        self._marker, self._older = marker, set(every_id())

    def members(self) -> list[Process]:
        present = every_id()
        self._older.intersection_update(present)  # The ids of the others can be given out again.
        return family(self._marker, among=[pid for pid in present if pid not in self._older])


def open_for_writing(pids: Iterable[int] | None = None, appending: bool = True) -> set[tuple[int, int]]:
    """The device and inode of each file that these processes, or any, have open for writing."""
    found = set()
    for pid in every_id() if pids is None else pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    if not descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        continue
                    status = descriptor.stat()
                    if stat.S_ISREG(status.st_mode) and (appending or not _appends(pid, descriptor.name)):
                        found.add((status.st_dev, status.st_ino))
    return found


def _appends(pid: int, descriptor: str) -> bool:
    flags = re.search(rb"flags:\s*(\d+)", read(pid, f"fdinfo/{descriptor}"))
    return not flags or bool(int(flags[1], 8) & os.O_APPEND)


def is_alive(process: Process) -> bool:
    now = inspect(process.pid)
    return now is not None and now.started == process.started


def send(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        if is_alive(process):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, number)


def kill_all(find: Callable[[], list[Process]], patience: float = 10) -> list[Process]:
    """SIGKILL until `find` comes up empty, which also catches late forks. Returns any that would not die."""
    deadline = time.monotonic() + patience
    while (remaining := find()) and time.monotonic() < deadline:
        send(remaining, signal.SIGKILL)
        time.sleep(0.01)
    return remaining
