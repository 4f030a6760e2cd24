"""Keep uploaded inputs in the store by digest, so that the next cluster need not get them from the user again."""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path

from ..files.blobs import Blobs
from ..jobs import batches
from ..jobs.job_folder import JobFolder, stamps
from ..protocol import store_keys
from ..protocol.errors import HerdError
from ..protocol.store_records import StoredFile
from ..system import disk
from . import file_set, objects, restore
from .file_set import FileSet
from .objects import Store

MAX_FILES = 100_000
"""Each file is an object of its own, and a request to pay for."""
_FROM_STORE = "inputs-from-store.json"


def take(root: Path, files: dict[str, StoredFile], addresses: dict[str, str], are_inputs: bool) -> None:
    """Download blobs, given by digest. Inputs that are right are not stored again, so a data set is paid for once."""
    blobs = Blobs(root)
    restore.download_files(root, {Path(blobs.path(digest)): entry for digest, entry in files.items()}, addresses)
    right = [digest for digest, entry in files.items() if blobs.has(digest, entry["stamp"][0])]
    if are_inputs:
        disk.write_json(root / _FROM_STORE, {**disk.read_json(root / _FROM_STORE), **dict.fromkeys(right)})


def take_back(root: Path, digests: set[str]) -> None:
    """Fetch those of these blobs that the node's own store has, if it has one and can reach it."""
    with contextlib.suppress(HerdError, OSError):
        if store := objects.of_node(root):
            kept, blobs = file_set.contents(store, store_keys.INPUTS), Blobs(root)
            files = {Path(blobs.path(digest)): kept[digest] for digest in digests & kept.keys()}
            restore.copy_files(root, files, store, store_keys.INPUTS)


class KeptInputs:
    """Copies a node's uploaded inputs to the store.

    It works apart from the mirror, so that a large input never holds up a checkpoint.
    """

    def __init__(self, store: Store, root: Path) -> None:
        self.store, self.root = store, root
        self._lock = threading.Lock()
        self._seen: set[str] = set()
        self._kept: set[str] = set()

    def copy(self) -> None:
        with self._lock:
            queued, jobs = batches.journal_sizes(self.root), stamps(self.root)
            if queued.keys() <= self._seen and jobs.keys() <= self._seen:
                return
            for name in sorted({*queued, *jobs} - self._seen):
                with contextlib.suppress(HerdError, FileNotFoundError):  # Half submitted, or cleaned away.
                    journal = batches.BatchFile(self.root, name).journal if name in queued else None
                    request = journal.batch["request"] if journal else JobFolder(self.root, name).request
                    is_spot = bool(request["about"].get("spot"))
                    # Only the first node writes this file set, and it has the inputs of every queued job.
                    if not request["rank"] and "lane" not in request:
                        keys = {source["key"] for source in request["inputs"].values() if source["kind"] == "upload"}
                        if journal and is_spot:
                            keys.update(event.source["key"] for event in journal.gathered.values())
                        for key in keys - self._kept:
                            self._copy(key, is_spot)
                    may_gather = journal and journal.job_inputs and not (journal.began or journal.is_finished)
                    if not (is_spot and may_gather):
                        self._seen.add(name)

    def _copy(self, key: str, is_spot: bool) -> None:
        """An input that lacks a blob is tried again with the next job that has it, which has brought the blob.

        The node that replaces a spot node can read no store but this one, so that gets all that its jobs read.
        """
        blobs = Blobs(self.root)
        elsewhere = {} if is_spot else disk.read_json(self.root / _FROM_STORE)
        sizes = {digest: size for digest, size in blobs.of_tree(key).items() if digest not in elsewhere}
        if not 0 < len(sizes) <= MAX_FILES + 1 or FileSet(self.store, store_keys.INPUTS).add_blobs(blobs, sizes):
            self._kept.add(key)
