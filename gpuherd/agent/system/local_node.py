"""Which processes belong to a `local` node. Its guard and its owner have to agree on that."""

from __future__ import annotations

from pathlib import Path

from ..protocol import damage
from . import disk, processes

MARKER = "GPUHERD_LOCAL_NODE"
POWER_LOCK = "power.lock"
"""Held by whoever starts the node's sshd, and by a guard that is shutting the node down for want of one."""


def recorded(path: Path, *arguments: str) -> processes.Process | None:
    """The process that a record names, if it is alive. If the record is lost, the one with these `arguments`."""
    record = disk.read_json(path)
    if not damage.fits(record, {"pid": int, "started": int}):
        return next(iter(processes.with_argument(*arguments)), None) if arguments else None
    found = processes.inspect(record["pid"])
    return found if found and found.started == record["started"] else None


def record(path: Path, pid: int, **more: float) -> None:
    if process := processes.inspect(pid):
        disk.write_json(path, {"version": 1, "pid": pid, "started": process.started, **more})


def sshd_of(folder: Path) -> processes.Process | None:
    """A start that was cut short leaves a server of which there is no record."""
    return recorded(folder / "sshd.json") or next(iter(processes.with_argument(f"{folder}/sshd_config", "sshd:")), None)


def processes_of(folder: Path) -> list[processes.Process]:
    """sshd and all that was started through it. Detached jobs outlive sshd, but keep the marker."""
    server = sshd_of(folder)
    return processes.family(f"{MARKER}={folder}", [server.pid] if server else [])
