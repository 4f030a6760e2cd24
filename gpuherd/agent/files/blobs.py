"""File contents on a node, stored once by digest. An interrupted upload goes on where it stopped."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import IO, Callable, Iterable, TypedDict

from ..protocol import frames, manifest
from ..protocol.errors import SetupError
from ..protocol.frames import Message
from ..system import disk

SEALED = 1_000_000_000
"""The earliest modification time that marks a blob as verified."""
_SEALS = 1 << 24
Put = Callable[[Message, bytes], object]


def seal_of(digest: str) -> int:
    """The modification time of a verified blob. It depends on the content, so that not even `cp -p` hides a write."""
    return SEALED + int(digest[:6], 16)


def is_sealed(status: os.stat_result) -> bool:
    """Whether a file has the time of some blob, and so is nothing that a job wrote."""
    return SEALED <= status.st_mtime < SEALED + _SEALS


class BlobHeader(TypedDict):
    digest: str
    size: int
    offset: int
    name: str


class Blobs:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = f"{root}/blobs"
        self.spoiled = f"{self.folder}/spoiled"
        """Holds a file DIGEST.TIME for each time that a blob was found written to, with the bytes if they differ."""
        os.makedirs(self.folder, exist_ok=True)
        self._unsynced: list[str] = []

    def path(self, digest: str) -> str:
        return f"{self.folder}/{digest}"

    def has(self, digest: str, size: int) -> bool:
        """Whether the blob is here and right. One that has been written to is noted as spoiled."""
        path = self.path(digest)
        try:
            status = os.stat(path)
            if status.st_size == size and status.st_mtime == seal_of(digest):
                return True
            intact = manifest.name_of(manifest.hash_file(path)) == digest
            note = Path(self.spoiled, f"{digest}.{time.time_ns():x}")
            note.parent.mkdir(exist_ok=True)
            if not intact:
                os.replace(path, note)
                return False
            if status.st_mtime != SEALED:  # Or it comes from the store. Else a job may have read other bytes meanwhile.
                note.touch()
            os.utime(path, (seal_of(digest),) * 2)
        except FileNotFoundError:
            return False
        return True

    def intact(self, entries: Iterable[manifest.Entry]) -> set[str]:
        """The digests of those of these files whose blobs are here and right."""
        return {entry.content for entry in entries if entry.is_file and self.has(entry.content, entry.size)}

    def lacking(self, entries: Iterable[manifest.Entry]) -> list[manifest.Entry]:
        """Those of these files whose blobs are not here and right."""
        return [entry for entry in entries if entry.is_file and not self.has(entry.content, entry.size)]

    def spoilings(self) -> set[str]:
        """The names in `spoiled`."""
        with contextlib.suppress(FileNotFoundError):
            return set(os.listdir(self.spoiled))
        return set()

    def inodes(self) -> set[int]:
        """Of the blobs, spoiled or not."""
        found: set[int] = set()
        for folder in (self.folder, self.spoiled):  # In the order in which a blob moves.
            with contextlib.suppress(FileNotFoundError), os.scandir(folder) as items:
                found.update(item.inode() for item in items)
        return found

    def missing(self, entries: Iterable[manifest.Entry]) -> dict[str, int]:
        """The digests to send, each with the offset to start from. Refuses if they will not fit."""
        wanted, needed = {}, 0
        for entry in entries:
            if entry.is_file and entry.content not in wanted and not self.has(entry.content, entry.size):
                wanted[entry.content] = min(self._received(entry), entry.size)
                needed += entry.size - wanted[entry.content]
        disk.need_space(self.root, needed, "this upload")
        return wanted

    def _received(self, entry: manifest.Entry) -> int:
        with contextlib.suppress(FileNotFoundError):
            if entry.size > frames.CHUNK:
                return os.stat(self.path(entry.content) + ".part").st_size
        return 0

    def add(self, data: bytes) -> str:
        digest = manifest.digest(data)
        if self.has(digest, len(data)):
            return digest
        draft = f"{self.path(digest)}.{os.getpid()}"
        with open(draft, "wb") as file:
            file.write(data)
        self._seal(draft, digest)
        return digest

    def add_file(self, path: str) -> str:
        digest, size = manifest.name_of(manifest.hash_file(path)), os.stat(path).st_size
        if not self.has(digest, size):
            disk.need_space(self.root, size, f"a copy of {os.path.basename(path)}")
            self._seal(shutil.copyfile(path, f"{self.path(digest)}.{os.getpid()}"), digest)
        return digest

    def adopt(self, path: str, digest: str) -> None:
        """Move in a file whose digest the caller has just taken."""
        if not self.has(digest, os.stat(path).st_size):
            self._seal(path, digest)

    def entries(self, digest: str) -> manifest.Manifest:
        """A manifest, which is a blob itself."""
        try:
            found = manifest.Manifest(Path(self.path(digest)).read_bytes())
        except FileNotFoundError:
            raise SetupError("The job's files have been cleaned off the node.", "Deploy again.") from None
        if found.digest != digest:
            raise SetupError(f"The list of the job's files, {self.path(digest)}, is damaged.", "Deploy again.")
        return found

    def of_tree(self, digest: str) -> dict[str, int]:
        """The size of each blob of a tree that may be kept off the node, by digest. Its manifest is one of them."""
        entries = self.entries(digest)
        sizes = {digest: len(entries.packed), **{entry.content: entry.size for entry in entries if entry.is_file}}
        return {each: sizes[each] for each in entries.keepable()}

    def sync(self) -> None:
        """Make what has arrived outlast a power cut, before anything is built on it."""
        if self._unsynced:
            disk.sync([*self._unsynced, self.folder])
            self._unsynced = []

    def receive(self, stream: IO[bytes], header: BlobHeader, data: bytes) -> None:
        """Take one blob as `send` frames it, given its first frame."""
        arrived = self.add(data) if header["size"] <= frames.CHUNK else self._receive_large(stream, header, data)
        if arrived != header["digest"]:
            raise SetupError(f"{header['name']} changed while it was being sent.", "Deploy again.")

    def _receive_large(self, stream: IO[bytes], header: BlobHeader, data: bytes) -> str:
        from concurrent.futures import ThreadPoolExecutor  # Slow to import, and most deploys have no large file.

        # No lock: two uploads of one digest write the same bytes to the same places, and a stalled one blocks nobody.
        part, position = self.path(header["digest"]) + ".part", header["offset"]
        with open(os.open(part, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file, ThreadPoolExecutor(1) as pool:
            running = manifest.hash_file(f"/dev/fd/{file.fileno()}", position)
            file.seek(position)

            def keep(piece: bytes) -> None:
                file.write(piece)
                running.update(piece)

            while True:
                kept = pool.submit(keep, data)  # Meanwhile the next piece is read and decrypted.
                position += len(data)
                disk.mark_busy(self.root)
                if not data or position >= header["size"]:
                    break
                data = frames.receive(stream)[1]
                kept.result()
            kept.result()
        arrived = manifest.name_of(running)
        if arrived != header["digest"] and self.has(header["digest"], header["size"]):
            arrived = header["digest"]  # Another upload finished it, and took the part that this one built on.
        elif arrived == header["digest"]:
            with contextlib.suppress(FileNotFoundError):
                self._seal(part, arrived)
        disk.remove(Path(part))
        return arrived

    def _seal(self, draft: str, digest: str) -> None:
        os.utime(draft, (seal_of(digest),) * 2)
        os.replace(draft, self.path(digest))
        self._unsynced.append(self.path(digest))


def send(put: Put, path: str, entry: manifest.Entry, offset: int) -> None:
    """Frame a file for `Blobs.receive`."""
    header = {"do": "put", **BlobHeader(digest=entry.content, size=entry.size, offset=offset, name=entry.path)}
    with open(path, "rb") as file:
        file.seek(offset)
        while True:
            data = file.read(min(frames.CHUNK, entry.size - offset))
            put(header, data)
            header, offset = {}, offset + len(data)
            if not data or offset >= entry.size:
                return
