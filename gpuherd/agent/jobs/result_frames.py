"""Results on the wire: the same frames take them home, to a job's other nodes, and back to a node.

Results change, so a file is known by its path and its stamp. Hashing a live checkpoint for each fetch would be slow.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from pathlib import Path
from typing import IO, Callable

from ..protocol import frames, manifest
from ..protocol.replies import FileFrame, Stamps
from ..system import disk, processes
from .results import Left, Listing, has_versions, link_target, only_grows, stamp

Put = Callable[[FileFrame, bytes], object]


def send(
    put: Put,
    files: Listing,
    have: Stamps,
    begun: Stamps,
    left: Left | None = None,
    live: bool = False,
    last: FileFrame | None = None,
) -> None:
    """Frame the files that differ from `have`, going on from where `begun` says that a transfer stopped.

    Both map a path to its stamp; in `begun` an offset follows. The frames: one with `bytes`, then for each file
    a header, its content and `hole`s, and one with `whole`, which is false if the file changed meanwhile. For a small
    file these are one frame. The last has what is `left`, and as its payload the list of all files, sent or not.
    If the files are `live`, the header says of each whether it is `open` for writing. `last` goes into the last frame.
    """
    offsets, left = {}, dict(left or {})
    for path, (_, status) in files.items():
        if have.get(path) == stamp(status):
            continue
        if only_grows(path):
            known = have.get(path, [0])[0]
            offsets[path] = known if known <= status.st_size else 0
        else:
            offsets[path] = begun[path][2] if begun.get(path, [])[:2] == stamp(status) else 0
    put({"bytes": sum(files[path][1].st_size - offset for path, offset in offsets.items())}, b"")
    writing = processes.open_for_writing() if live and any(map(has_versions, offsets)) else set()
    for path, offset in offsets.items():
        source, status = files[path]
        header: FileFrame = {"path": path, "stamp": stamp(status), "offset": offset, "mode": status.st_mode}
        if (status.st_dev, status.st_ino) in writing:
            header["open"] = True
        try:
            if stat.S_ISLNK(status.st_mode):
                put({**header, "target": link_target(path, source)}, b"")
            else:
                _send_file(put, header, source, sparse=status.st_blocks * 512 < status.st_size)
        except BrokenPipeError:
            raise
        except FileNotFoundError:  # The receiver misses it in the list.
            continue
        except OSError as error:
            left[path] = str(error.strerror)
    put({**(last or {}), "left": left}, manifest.pack([path] for path in files))


def _send_file(put: Put, header: FileFrame, source: str, sparse: bool) -> None:
    file, position, size = os.open(source, os.O_RDONLY | os.O_NONBLOCK), header["offset"], header["stamp"][0]

    def whole() -> bool:
        return position == size and (only_grows(header["path"]) or stamp(os.fstat(file)) == header["stamp"])

    try:
        if not position and size <= frames.CHUNK:
            data = os.read(file, size)
            position = len(data)
            put({**header, "whole": whole()}, data)
            return
        put(header, b"")
        while position < size:
            if sparse and (hole := min(size, _next_data(file, position, size)) - position):
                put({"hole": hole}, b"")
                position += hole
            data = os.pread(file, min(frames.CHUNK, size - position), position)
            if not data:
                break
            put({}, data)
            position += len(data)
        put({"whole": whole()}, b"")
    finally:
        os.close(file)


def _next_data(file: int, position: int, size: int) -> int:
    try:
        return os.lseek(file, position, os.SEEK_DATA)
    except OSError as error:
        return size if error.errno == errno.ENXIO else position


class NodeReceiver:
    """Puts whole files in their places on a node. At home, `provision.results.receiver` reads the same frames."""

    def __init__(self, root: Path, drafts: Path, place_of: Callable[[str], Path | None]) -> None:
        """`place_of` says where a path goes, or None for one that is to be passed over.

        A file lies in `drafts` until it is whole. Machines that share a disk need different ones.
        """
        self.root, self.place_of = root, place_of
        self.placed: Stamps = {}
        self._draft = drafts / f".arriving{os.getpid()}"
        self._header: FileFrame = {}
        self._file: IO[bytes] | None = None

    def receive(self, incoming: IO[bytes]) -> Left:
        """Read all that one `send` has framed. Returns the paths that were listed and not placed, with the reasons."""
        frame, data = frames.receive(incoming)
        disk.need_space(self.root, frame["bytes"], "the job's saved files")
        try:
            while "left" not in frame:
                frame, data = frames.receive(incoming)
                self._take(frame, data)
                disk.mark_busy(self.root)
        finally:
            self._discard()
        missing = {path: "it changed meanwhile" for (path,) in manifest.unpack(data) if path not in self.placed}
        return {**missing, **frame["left"]}

    def _take(self, frame: FileFrame, data: bytes) -> None:
        if "path" in frame:
            self._discard()
            self._header = frame
            if "target" in frame:
                self._draft.symlink_to(frame["target"])
                self._place()
                return
            self._file = self._draft.open("wb")
        if self._file is None or "left" in frame:
            return
        if "hole" in frame:
            self._file.truncate(self._file.seek(frame["hole"], os.SEEK_CUR))
        self._file.write(data)
        if frame.get("whole"):
            self._file.close()
            self._draft.chmod(stat.S_IMODE(self._header["mode"]))
            self._place()

    def _place(self) -> None:
        path = self._header["path"]
        if target := self.place_of(path):
            os.utime(self._draft, ns=(self._header["stamp"][1],) * 2, follow_symlinks=False)
            target.parent.mkdir(parents=True, exist_ok=True)
            self.placed[path] = stamp(self._draft.lstat())
            os.replace(self._draft, target)

    def _discard(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()
        disk.remove(self._draft)
