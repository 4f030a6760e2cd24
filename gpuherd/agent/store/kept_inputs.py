"""Keep uploaded inputs in the store by digest, so that the next cluster need not get them from the user again."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

from ..files.blobs import SEALED, Blobs
from ..jobs import batches
from ..jobs.job_folder import Job
from ..protocol import store_keys
from ..protocol.errors import HerdError
from ..protocol.store_records import StoredFile
from ..system import disk
from . import restore
from .file_set import FileSet
from .objects import Store

MAX_FILES = 100_000
"""Each file is an object of its own, and a request to pay for."""
_FROM_STORE = "inputs-from-store.json"


def take(root: Path, files: dict[str, StoredFile], addresses: dict[str, str]) -> None:
    """Download blobs, given by digest. They are not stored again, so a data set is paid for once."""
    restore.download_files(root, {Path(Blobs(root).path(digest)): entry for digest, entry in files.items()}, addresses)
    disk.write_json(root / _FROM_STORE, {**disk.read_json(root / _FROM_STORE), **dict.fromkeys(files)})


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
            queued = set(batches.names(self.root))
            for name in sorted({*queued, *(path.name for path in self.root.glob("jobs/*"))} - self._seen):
                with contextlib.suppress(HerdError, FileNotFoundError):  # Half submitted, or cleaned away.
                    batch = batches.BatchFile(self.root, name).batch if name in queued else None
                    request = batch["request"] if batch else Job(self.root, name).request
                    # Only the first node writes this file set, and it has the inputs of concurrent jobs too.
                    for source in () if request["rank"] or "lane" in request else request["inputs"].values():
                        if source["kind"] == "upload" and source["key"] not in self._kept:
                            self._copy(source["key"])
                    self._seen.add(name)

    def _copy(self, key: str) -> None:
        blobs = Blobs(self.root)
        digests = {key, *(entry.content for entry in blobs.entries(key) if entry.is_file)}
        digests -= disk.read_json(self.root / _FROM_STORE).keys()
        if 0 < len(digests) <= MAX_FILES + 1:
            listing = {digest: (blobs.path(digest), os.stat(blobs.path(digest))) for digest in digests}
            # Only unchanged blobs. A job can write to a large input, which is a hard link to its blob.
            intact = {digest: (path, status) for digest, (path, status) in listing.items() if status.st_mtime == SEALED}
            FileSet(self.store, store_keys.INPUTS).update(intact, ended=True, trusted=True, add_only=True)
        self._kept.add(key)
