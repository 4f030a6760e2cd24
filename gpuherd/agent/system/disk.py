"""Files on a node, handled so that a crash or a second process does no harm."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import stat
from pathlib import Path
from typing import IO, Callable, Iterator, Mapping

from ..protocol.errors import DISK_FULL, HerdError, VersionError
from ..protocol.frames import Message
from ..protocol.records import Record, decode

LAYOUT_VERSION = 1
SPARE_BYTES = 64 << 20
"""Left free by a large transfer, so that logs and records can still be written."""


def open_root(work_dir: str) -> Path:
    """The one folder that gpuherd writes in, made on first use."""
    root = Path.home() / os.path.expanduser(work_dir)
    if not (root / "node.json").exists():
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(root / "node.json", {"version": LAYOUT_VERSION})
    if read_json(root / "node.json").get("version", 0) > LAYOUT_VERSION:
        raise VersionError(f"A newer gpuherd has used {root}.", "Upgrade gpuherd.")
    return root


def read_json(path: Path) -> Message:
    """Empty if the file is missing, or was torn by a power cut."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}


def read_record(path: Path, kind: type[Record]) -> Record:
    return decode(kind, read_json(path))


def write_json(path: Path, value: Mapping[str, object], last: bool = False) -> None:
    """With `last`, it is written into the room that `reserve` set aside, which works on a full disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    if last:
        with contextlib.suppress(FileNotFoundError):
            os.replace(_room_for(path), draft)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
        file.write(json.dumps(value))
        file.truncate()
    os.replace(draft, path)


def reserve(path: Path) -> None:
    _room_for(path).write_bytes(b" " * 8192)


def _room_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.room")


def try_lock(path: Path) -> IO[bytes] | None:
    """The lock, held until the file is closed or its holders die; None if someone else has it."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


@contextlib.contextmanager
def locked(path: Path, waiting: Callable[[], object] = lambda: None) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = try_lock(path)
    if file is None:
        waiting()
        file = path.open("ab")
        fcntl.flock(file, fcntl.LOCK_EX)
    with file:
        yield


def walk(folder: str | Path, enter: Callable[[str], bool] = lambda path: True) -> Iterator[tuple[str, os.stat_result]]:
    """Everything below `folder`, parents first, by relative path. Links are not followed."""
    pending = [""]
    while pending:
        prefix = pending.pop()
        for name, status in _contents(f"{folder}/{prefix}"):
            yield prefix + name, status
            if stat.S_ISDIR(status.st_mode) and enter(prefix + name):
                pending.append(f"{prefix}{name}/")


def _contents(folder: str) -> list[tuple[str, os.stat_result]]:
    """Through a descriptor, so that the kernel walks the path once and not for every file."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    found = []
    try:
        for name in os.listdir(descriptor):
            try:
                found.append((name, os.lstat(name, dir_fd=descriptor)))
            except (FileNotFoundError, PermissionError):
                continue
    finally:
        os.close(descriptor)
    return found


def unprotect(folder: Path) -> None:
    """Jobs and package managers leave read-only folders, from which nothing can be moved or deleted."""
    for path, status in walk(folder):
        if stat.S_ISDIR(status.st_mode) and status.st_mode & 0o700 != 0o700:
            os.chmod(folder / path, status.st_mode | 0o700)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        path.chmod(0o700)
        unprotect(path)
        shutil.rmtree(path)
    else:
        with contextlib.suppress(FileNotFoundError):
            path.unlink()


def need_space(root: Path, size: int, purpose: str) -> None:
    free, needed = shutil.disk_usage(root).free, size + min(size + (1 << 20), SPARE_BYTES)
    if size and needed > free:
        raise HerdError(
            f"The disk is too full for {purpose}: it needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free.",
            DISK_FULL.remedy,
            DISK_FULL.code,
        )


def mark_busy(root: Path) -> None:
    """Note that a transfer or a set-up is going on, so that the node does not count as idle."""
    with contextlib.suppress(OSError):
        (root / "busy").touch()
