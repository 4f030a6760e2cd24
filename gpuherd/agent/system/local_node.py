"""Which processes belong to a `local` node. Its guard and its owner have to agree on that."""

from __future__ import annotations

from pathlib import Path

from . import disk, processes

MARKER = "GPUHERD_LOCAL_NODE"


def recorded(path: Path) -> processes.Process | None:
    """The process that a record names, if it is still alive."""
    record = disk.read_json(path)
    found = processes.inspect(record["pid"]) if record else None
    return found if found and found.started == record["started"] else None


def processes_of(folder: Path) -> list[processes.Process]:
    """sshd and all that was started through it. Detached jobs outlive sshd, but keep the marker."""
    server = recorded(folder / "sshd.json")
    return processes.family(f"{MARKER}={folder}", [server.pid] if server else [])
