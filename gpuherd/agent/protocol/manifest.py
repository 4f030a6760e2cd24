"""A folder as a list of entries. Files are named by their content, so a node is sent only what it lacks."""

from __future__ import annotations

import hashlib
import itertools
import json
import stat
import zlib
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

from .frames import CHUNK

_BATCH, _PIECE = 500, 1 << 15
SECRET_MODE = stat.S_IFREG | 0o600
"""That of a file such as `.env` or a private key. All other files have mode 644 or 755."""


class Entry(NamedTuple):
    path: str
    content: str
    """A file's digest, a link's target, or nothing for a folder."""
    size: int
    mode: int
    mtime: int
    """Whole seconds, which every file system can keep."""

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_secret(self) -> bool:
        """Such a file reaches the job, and neither the store nor anyone who fetches the code."""
        return self.mode == SECRET_MODE


class Manifest:
    """Entries, each folder before its contents. They stay packed, since a data set can have a million."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        self.digest = digest(packed)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, unpack(self.packed))

    def keepable(self) -> set[str]:
        """The blobs that may leave a node: this manifest, and each of its files that is no secret."""
        return {self.digest, *(entry.content for entry in self if entry.is_file and not entry.is_secret)}


def pack(rows: Iterable[Sequence[Any]]) -> bytes:
    """Compressed lines of JSON, each a batch of rows. Like `unpack`, it holds one batch at a time."""
    rows, packer = iter(rows), zlib.compressobj(1)
    batches = iter(lambda: list(itertools.islice(rows, _BATCH)), [])
    pieces = [packer.compress(json.dumps(batch, separators=(",", ":")).encode() + b"\n") for batch in batches]
    return b"".join([*pieces, packer.flush()])


def unpack(packed: bytes) -> Iterator[list[Any]]:
    unpacker, rest = zlib.decompressobj(), b""
    for start in range(0, len(packed), _PIECE):
        *lines, rest = (rest + unpacker.decompress(packed[start : start + _PIECE])).split(b"\n")
        for line in lines:
            yield from json.loads(line)
    if not unpacker.eof:
        raise zlib.error("the list of files is cut short")


def name_of(sha256: hashlib._Hash) -> str:
    """A hash as a blob's name. Half of a SHA-256 is ample, and digests are most of a manifest's size."""
    return sha256.hexdigest()[:32]


def digest(data: bytes) -> str:
    return name_of(hashlib.sha256(data))


def hash_file(
    path: str, limit: float = float("inf"), look: Callable[[bytes], object] = lambda data: None
) -> hashlib._Hash:
    """The running hash of a file, or of its first `limit` bytes. `look` is shown each piece."""
    running = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while limit > 0 and (data := file.read(int(min(CHUNK, limit)))):
            running.update(data)
            limit -= len(data)
            look(data)
    return running
