"""Files on a node, handled so that a crash or a second process does no harm."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import shutil
import stat
import sys
import threading
from pathlib import Path
from typing import IO, Any, Callable, Collection, Iterator, Mapping

from ..protocol import damage
from ..protocol.errors import DISK_FULL, HerdError, VersionError
from ..protocol.frames import Message
from ..protocol.records import Record, decode
from . import leases

LAYOUT_VERSION = 1
SPARE_BYTES = 64 << 20
"""Left free by a large transfer, so that logs and records can still be written."""
DEEPEST = 200
"""Folders within folders."""
LONGEST = 4095
"""Bytes in a path, on Linux."""
Failed = Callable[[str, str], object]
"""Is told a path that was passed over, and why."""


def open_root(work_dir: str) -> Path:
    """The one folder that gpuherd writes in, made on first use."""
    root = Path.home() / os.path.expanduser(work_dir)
    if not (root / "node.json").exists():
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(root / "node.json", {"version": LAYOUT_VERSION})
    version = read_json(root / "node.json").get("version")
    if isinstance(version, int) and version > LAYOUT_VERSION:
        raise VersionError(f"A newer gpuherd has used {root}.", "Upgrade gpuherd.")
    return root


def read_json(path: Path) -> Message:
    """A JSON file's object. Empty if the file is missing or damaged. For what can be done without."""
    with contextlib.suppress(damage.Damaged):
        return read_intact(path)
    return {}


def read_intact(path: Path, shape: Any = dict) -> Message:
    """A JSON file's object. Empty only if the file is missing."""
    try:
        return damage.parse(_content(path), path, shape)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise damage.Damaged.at(path, f"unreadable: {error.strerror}") from None


def _content(path: Path) -> bytes:
    """Over NFS, a read fails if another machine replaces the file meanwhile. The next one finds the new file."""
    for _ in range(5):
        try:
            return read_small(path)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return read_small(path)


def read_small(path: str | Path) -> bytes:
    """A file's bytes, with half the system calls of `open`. A listing of jobs reads tens of thousands."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 1 << 16), b""))
    finally:
        os.close(descriptor)


def read_record(path: Path, kind: type[Record]) -> Record:
    return decode(kind, read_json(path))


def write_json(path: Path, value: Mapping[str, object], last: bool = False, lasting: bool = True) -> None:
    """Replace a JSON file whole.

    With `last`, it is written into the room that `reserve` set aside, which works on a full disk. Unless it is
    `lasting`, it is of no use after a power cut, and is not synced.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident():x}")
    if last:
        with contextlib.suppress(FileNotFoundError):
            os.replace(_room_for(path), draft)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
        file.write(json.dumps(value))
        file.truncate()
        if lasting:
            os.fsync(file.fileno())
    os.replace(draft, path)


def sync(paths: Collection[str | Path]) -> None:
    """Make files or folders, all on one file system, outlast a power cut. Many are synced faster with the whole."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            if len(paths) > 32:
                sync_all(path)
                return
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def sync_all(path: str | Path) -> None:
    """The whole file system that `path` is on."""
    import ctypes

    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform != "linux" or ctypes.CDLL(None).syncfs(descriptor):
            os.sync()
    finally:
        os.close(descriptor)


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


def has_flock(root: Path) -> bool:
    """Whether files in a node's folder can be locked."""
    try:
        with (root / "node.json").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def is_locked(path: Path, by_anyone: bool = False) -> bool:
    """Whether someone holds the lock alone; with `by_anyone`, also if it is shared.

    Without that, two who ask at once do not take each other for its holder.
    """
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, (fcntl.LOCK_EX if by_anyone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def locked(path: Path, waiting: Callable[[], object] = lambda: None) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    if leases.in_use:
        with leases.held(path, waiting), open(os.devnull, "rb") as nothing:
            yield nothing
        return
    file = try_lock(path)
    if file is None:
        waiting()
        file = path.open("ab")
        fcntl.flock(file, fcntl.LOCK_EX)
    with file:
        yield file


def walk(
    folder: str | Path, enter: Callable[[str], bool] = lambda path: True, failed: Failed = lambda path, why: None
) -> Iterator[tuple[str, os.stat_result]]:
    """Everything below `folder`, parents first, by relative path. Links are not followed."""
    pending = [""]
    while pending:
        prefix = pending.pop()
        try:
            for name, status in _contents(f"{folder}/{prefix}", lambda name, why: failed(prefix + name, why)):  # noqa: B023
                yield prefix + name, status
                if stat.S_ISDIR(status.st_mode) and enter(prefix + name):
                    if prefix.count("/") < DEEPEST:
                        pending.append(f"{prefix}{name}/")
                    else:
                        failed(prefix + name, f"it is more than {DEEPEST} folders deep")
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            failed(prefix.rstrip("/"), str(error.strerror))


def _contents(folder: str, failed: Failed) -> Iterator[tuple[str, os.stat_result]]:
    """Through a descriptor, so that the kernel walks the path once and not for every file."""
    descriptor, room = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), LONGEST - len(os.fsencode(folder))
    try:
        for name in os.listdir(descriptor):
            try:
                if room < 256 and len(os.fsencode(name)) > room:
                    failed(name, "its path is longer than the system allows")
                else:
                    yield name, os.lstat(name, dir_fd=descriptor)
            except FileNotFoundError:
                continue
            except OSError as error:
                failed(name, str(error.strerror))
    finally:
        os.close(descriptor)


def link(source: str, target: str) -> bool:
    """Whether a hard link could be made. A file can have too many, and a file system none."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def unprotect(folder: Path) -> None:
    """Make a tree's folders writable.

    Jobs and package managers leave read-only folders, from which nothing can be moved or deleted.
    """
    for path, status in walk(folder):
        if stat.S_ISDIR(status.st_mode) and status.st_mode & 0o700 != 0o700:
            os.chmod(folder / path, status.st_mode | 0o700)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        try:
            shutil.rmtree(path)
        except (OSError, RecursionError):  # It is read-only in places, or deeper than Python can go.
            import subprocess

            for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
                subprocess.run([*command, "--", path], stdin=subprocess.DEVNULL, capture_output=True)
            if path.exists():
                raise
    else:
        path.unlink(missing_ok=True)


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
