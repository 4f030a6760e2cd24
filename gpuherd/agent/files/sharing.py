"""How a job gets files that the node keeps once: as its own copies where that is cheap, and else as read-only links.

Nothing stops root from writing through such a link, so whoever hands one out also looks for changes afterwards.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
from pathlib import Path
from typing import Iterable

from ..system import disk

COPIED_BYTES = 256 << 20
COPIED_FILES = 10_000
_FICLONE = 0x40049409


def is_cheap(folder: Path, files: int, size: int, most_bytes: int = 0) -> bool:
    """Whether so much may be copied into the folder for one job. `most_bytes` raises the usual limit."""
    room = shutil.disk_usage(folder).free / 4
    return files <= COPIED_FILES and size <= min(max(COPIED_BYTES, most_bytes), room)


def clone(source: str, target: str) -> bool:
    """Whether a reflink could be made: a copy that takes no space until it is written to, as on XFS and Btrfs."""
    with open(source, "rb") as original, open(target, "wb") as copy, contextlib.suppress(OSError):
        fcntl.ioctl(copy.fileno(), _FICLONE, original.fileno())
        return True
    os.unlink(target)
    return False


def can_clone(source: str, folder: Path) -> bool:
    trial = folder / f".clone-{os.getpid()}"
    try:
        return clone(source, str(trial))
    finally:
        disk.remove(trial)


def protect(path: str) -> None:
    """Make a file read-only."""
    mode = stat.S_IMODE(os.stat(path).st_mode)
    if mode & 0o222:
        with contextlib.suppress(PermissionError):  # It is somebody else's.
            os.chmod(path, mode & ~0o222)


def link(source: str, target: str) -> bool:
    """Whether a read-only hard link could be made."""
    protect(source)
    return disk.link(source, target)


def fingerprint(found: Iterable[tuple[str, os.stat_result]], own: bool) -> str:
    """Changes when one of these files is written, replaced, added or removed.

    Only for a job's `own` copies does it cover the change time, since that moves whenever a hard link comes or goes.
    """
    total = 0  # A sum needs neither an order nor memory.
    for path, status in found:
        if not stat.S_ISDIR(status.st_mode):
            path = f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {own and status.st_ctime_ns}"
        total += int.from_bytes(hashlib.blake2s(os.fsencode(path), digest_size=8).digest(), "big")
    return f"{total:x}"
