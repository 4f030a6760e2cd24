"""A set of files in the store: an index, and their contents in parts that are named by digest.

Parts are written first and the index last, so a reader finds each file whole however an upload ends. A part that is
there already is not sent again, which makes appending, renaming and going on after a break cheap.

Until its job succeeds, a file set also has the previous version of each file that was changed or deleted.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Collection, Iterable, Iterator, List, NamedTuple

from ..files.blobs import Blobs
from ..jobs.results import Left, Listing, has_versions, link_target, only_grows, stamp
from ..jobs.torn import PARTIAL
from ..protocol import damage, manifest, store_keys
from ..protocol.store_records import StoredFile
from ..system import processes
from ..system.pools import in_order
from . import objects
from .objects import Store

Part = List[Any]
"""A digest and a size."""
PART = 16 << 20
THREADS = 6
_SCRAPS = 64


def index_key(prefix: str) -> str:
    return f"{prefix}index.json"


def part_key(prefix: str, digest: str) -> str:
    return f"{prefix}parts/{digest}"


class Index(NamedTuple):
    files: dict[str, StoredFile]
    previous: dict[str, StoredFile]
    """The version before the present one of each file that was changed, and the last of each that was deleted."""

    def whole_before(self, path: str, status: os.stat_result) -> StoredFile | None:
        """The last whole version of a file, other than the one with that status."""
        versions = filter(None, (self.files.get(path), self.previous.get(path)))
        return next((each for each in versions if each["whole"] and each["stamp"] != stamp(status)), None)


def read_index(store: Store, prefix: str) -> Index:
    index = objects.read_intact(store, index_key(prefix), damage.INDEX)
    files, previous = dict(index.get("files", {})), index.get("previous", {})
    if not (type(previous) is dict and all(map(_is_entry, [*files.values(), *previous.values()]))):
        raise damage.Damaged.at(f"{index_key(prefix)} in the store")
    for path in [path for path, entry in files.items() if "partial" in entry]:
        files.setdefault(path + PARTIAL, files[path].pop("partial"))
    return Index(files, previous)


def _is_entry(entry: Any) -> bool:
    try:
        (size, modified), parts = entry["stamp"], entry["parts"]
        numbers = all(type(each) is int for each in (size, modified, entry["mode"], entry["inode"]))
        content = type(entry["target"]) is str if "target" in entry else sum(length for _, length in parts) == size
        named = all(digest.isalnum() for digest, _ in parts)
        partial_is_sound = "partial" not in entry or _is_entry(entry["partial"])
        return numbers and content and named and "whole" in entry and partial_is_sound
    except (AttributeError, KeyError, TypeError, ValueError):
        return False


def contents(store: Store, prefix: str) -> dict[str, StoredFile]:
    """Path -> `stamp`, `mode`, and a link's `target` or a file's `parts`."""
    return read_index(store, prefix).files


class FileSet:
    """A file set as its one writer sees it."""

    def __init__(self, store: Store, prefix: str) -> None:
        self.store, self.prefix = store, prefix
        try:
            self.files, self.previous = read_index(store, prefix)
        except damage.Damaged:  # It is made anew from the node's files.
            objects.set_aside(store, index_key(prefix))
            self.files, self.previous = {}, {}
        self.left: Left = {}
        """What the last `update` could not read."""
        stored = store.listing(part_key(prefix, ""))
        self._parts = {key.rpartition("/")[2] for key in stored}
        self._since = min((item.modified for item in stored.values()), default=store.now())
        self._unsaved = not self.files
        if self.files and store.get(store_keys.fetched_mark(prefix)) is not None:
            # Its job goes on. Only a part that is written again is safe from expiring with what was fetched.
            self._parts.clear()
            self._unsaved = True
            store.delete(store_keys.fetched_mark(prefix))
        self._by_digest = self._keeps_previous = False

    @property
    def size(self) -> int:
        return sum(entry["stamp"][0] for entry in self.files.values())

    def renew(self, lifetime: float | None) -> None:
        """Have old parts sent again.

        S3 expires each object by its own age, so the parts of files still in use are sent again at half of it.
        """
        if lifetime and self.store.now() - self._since > lifetime / 2:
            self._parts.clear()
            self._since = self.store.now()

    def update(
        self,
        listing: Listing,
        *,
        ended: bool,
        final: bool,
        add_only: bool = False,
        torn: Collection[str] = (),
        began: float = 0,
    ) -> bool:
        """Store what has changed, and say whether the file set now has it all.

        With `ended` nothing writes to the files any more. With `final`, no previous version is of use. A file in
        `torn` is stored under another name if there is a whole version, which stays. Only processes that started
        after the time `began` can be writing to the files.
        """
        self._keeps_previous = not final
        listing, spared = self._set_torn_aside(listing, torn)
        changed = [path for path, (_, status) in listing.items() if not self._has(path, status)]
        # What an earlier attempt saved goes first, and then the newest, since time may run out.
        changed.sort(key=lambda path: (not path.startswith("earlier/"), -listing[path][1].st_mtime_ns))
        is_quiet = ended or all(map(only_grows, changed))
        writing = set() if is_quiet else processes.open_for_writing(processes.ids_since(began))
        complete, turn, due = True, time.time(), time.monotonic() + 1
        newest_unfinished, self.left = 0.0, {}
        with ThreadPoolExecutor(THREADS) as self._senders, ThreadPoolExecutor(THREADS) as readers:
            entries = in_order(readers, lambda path: self._take(path, *listing[path], writing), changed)
            for path, entry in zip(changed, entries):
                complete &= entry is not None and entry["whole"]
                old = self.files.get(path, StoredFile(whole=True))
                if entry:
                    entry["came"] = turn if old["whole"] or entry["whole"] else old["came"]
                if not (ended or (entry and entry["whole"])):
                    newest_unfinished = max(newest_unfinished, entry["came"] if entry else turn)
                if entry and entry != self.files.get(path):
                    if entry["parts"] != old.get("parts") and not _continues(entry, old):
                        self._retire(path)
                    self.files[path], self._unsaved = entry, True
                if time.monotonic() > due:
                    self._save()
                    due = time.monotonic() + 1 + len(self.files) / 2000
        # A script may delete its last checkpoint before it has finished the next.
        for path in () if add_only else self.files.keys() - listing.keys() - spared:
            if not (self.files[path]["whole"] and self.files[path]["came"] < newest_unfinished):
                self._retire(path)
                del self.files[path]
                self._unsaved = True
        if final and self.previous:
            self.previous, self._unsaved = {}, True
        self._save()
        needed = {digest for entry in [*self.files.values(), *self.previous.values()] for digest in _digests(entry)}
        for digest in self._parts - needed:
            self.store.delete(part_key(self.prefix, digest))
            self._parts.discard(digest)
        return complete

    def _set_torn_aside(self, listing: Listing, torn: Collection[str]) -> tuple[Listing, set[str]]:
        """The listing with torn files renamed, and the names under which their whole versions stay."""
        spared: set[str] = set()
        listing = dict(listing) if torn else listing
        for path in torn:
            if whole := Index(self.files, self.previous).whole_before(path, listing[path][1]):
                self._unsaved |= self.files.get(path) is not whole
                self.files[path], listing[path + PARTIAL] = whole, listing.pop(path)
                spared.add(path)
        return listing, spared

    def _retire(self, path: str) -> None:
        """Keep the stored version of a file, which is about to be replaced or deleted."""
        old = self.files.get(path)
        if self._keeps_previous and old and old["whole"] and has_versions(path):
            self.previous[path] = old

    def add_blobs(self, blobs: Blobs, sizes: dict[str, int]) -> bool:
        """Store blobs under their digests, and say whether all are there now. None is stored with other content."""
        listing: Listing = {}
        for digest, size in sizes.items():
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(blobs.path(digest))
                if blobs.has(digest, size):
                    listing[digest] = blobs.path(digest), status
        self._by_digest = True
        return self.update(listing, ended=True, final=True, add_only=True) and len(listing) == len(sizes)

    def _save(self) -> None:
        if self._unsaved:
            objects.write(self.store, index_key(self.prefix), Index(self.files, self.previous)._asdict())
            self._unsaved = False

    def _has(self, path: str, status: os.stat_result) -> bool:
        entry = self.files.get(path)
        if entry is None or not self._parts.issuperset(_digests(entry)):
            return False
        return bool(entry["whole"] and entry["stamp"] == stamp(status) and entry["inode"] == status.st_ino)

    def _take(self, path: str, source: str, status: os.stat_result, writing: set[tuple[int, int]]) -> StoredFile | None:
        """The file's new entry, or None if the one that it has should stay for now."""
        entry: StoredFile = {"stamp": stamp(status), "mode": status.st_mode, "inode": status.st_ino, "whole": True}
        try:
            if stat.S_ISLNK(status.st_mode):
                return {**entry, "target": link_target(path, source), "parts": []}
            descriptor = os.open(source, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # Or it has only moved.
                self.left[path] = str(error.strerror)
            return None
        try:
            return self._take_file(path, descriptor, entry, (status.st_dev, status.st_ino) in writing)
        finally:
            os.close(descriptor)

    def _take_file(self, path: str, descriptor: int, entry: StoredFile, is_open: bool) -> StoredFile | None:
        old, size = self.files.get(path), entry["stamp"][0]

        def at_rest() -> bool:
            return only_grows(path) or (not is_open and stamp(os.fstat(descriptor)) == entry["stamp"])

        grown = old is not None and old["stamp"][0] <= size
        if old and grown and not (only_grows(path) or old["stamp"] == entry["stamp"]):
            grown = not at_rest() and _begins_with(descriptor, old["parts"])
        replaces_whole = old is not None and old["whole"] and not grown
        if replaces_whole and not at_rest():
            return None
        kept = self._reusable(old["parts"]) if old and grown else []
        starts = range(sum(length for _, length in kept), size, PART)

        def send(start: int) -> Part:
            return self._send(descriptor, start, min(PART, size - start))

        sent = in_order(self._senders, send, starts) if len(starts) > 1 else map(send, starts)
        entry = {**entry, "parts": [*kept, *sent], "whole": at_rest()}
        if sum(length for _, length in entry["parts"]) != size or (replaces_whole and not entry["whole"]):
            return None
        if self._by_digest and not (entry["whole"] and _has_digest(descriptor, entry["parts"], path)):
            return None
        return entry

    def _reusable(self, parts: list[Part]) -> list[Part]:
        """The parts that a grown file keeps. Each growth adds a small one, so now and then those are joined."""
        if not self._parts.issuperset(digest for digest, _ in parts):
            return []
        full = list(itertools.takewhile(lambda part: part[1] == PART, parts))
        return parts if len(parts) - len(full) < _SCRAPS else full

    def _send(self, descriptor: int, start: int, length: int) -> Part:
        data = os.pread(descriptor, length, start)
        digest = manifest.digest(data)
        if digest not in self._parts:
            self.store.put(part_key(self.prefix, digest), data)
            self._parts.add(digest)
        return [digest, len(data)]


def _digests(entry: StoredFile) -> Iterator[str]:
    return (digest for digest, _ in entry["parts"])


def _continues(entry: StoredFile, old: StoredFile) -> bool:
    """Whether a file has only grown, as far as its parts show."""
    return bool(old.get("parts")) and entry["parts"][: len(old["parts"])] == old["parts"]


def _has_digest(descriptor: int, parts: list[Part], digest: str) -> bool:
    if len(parts) == 1:
        return bool(parts[0][0] == digest)
    return manifest.name_of(manifest.hash_file(f"/proc/self/fd/{descriptor}")) == digest


def _begins_with(descriptor: int, parts: Iterable[Part]) -> bool:
    start = 0
    for digest, length in parts:
        if manifest.digest(os.pread(descriptor, length, start)) != digest:
            return False
        start += length
    return True
