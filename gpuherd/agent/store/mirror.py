"""Copy a node's jobs and notebooks to the store, which outlives it."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

from ..files.blobs import Blobs
from ..jobs import results
from ..jobs.job_folder import Job
from ..protocol import store_keys
from ..protocol.errors import HerdError
from ..protocol.records import FINAL
from ..protocol.store_records import MirrorRecord, StoreAddress
from ..system import disk
from . import objects
from .file_set import FileSet
from .objects import Store


class Mirror:
    def __init__(self, store: Store, root: Path, node: str, machine: str, origin: StoreAddress) -> None:
        self.store, self.root, self.node, self.machine, self.origin = store, root, node, machine, origin
        self.lifetime: float | None = None
        """Of an object in the store."""
        self._lock = threading.Lock()
        self._file_sets: dict[str, FileSet] = {}
        self._seen: dict[str, int] = {}
        self._done: dict[str, int] = {}
        self._code: dict[str, str] = {}
        self._workspace: MirrorRecord = {}

    def _stamps(self) -> dict[str, int]:
        """For each job, a number that changes with its state."""
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.root / "jobs") as folders:
            for folder in folders:
                with contextlib.suppress(OSError):
                    found[folder.name] = os.stat(f"{folder.path}/state.json").st_mtime_ns
        return found

    def has_news(self) -> bool:
        """Whether a job has begun, moved on or ended since the last copy."""
        return self._stamps() != self._seen

    def copy(self) -> bool:
        """One pass, the newest job first. True if the store then has everything."""
        with self._lock:
            self._seen, complete = self._stamps(), True
            for name, stamp in sorted(self._seen.items(), reverse=True):
                if self._done.get(name) == stamp:
                    continue
                try:
                    if self._copy_job(Job(self.root, name)):
                        self._done[name] = stamp
                    else:
                        complete = False
                except HerdError:  # It is half submitted, or half cleaned away.
                    continue
            return self._copy_workspace() and complete

    def _file_set(self, prefix: str) -> FileSet:
        if prefix not in self._file_sets:
            self._file_sets[prefix] = FileSet(self.store, prefix)
        self._file_sets[prefix].renew(self.lifetime)
        return self._file_sets[prefix]

    def _copy_job(self, job: Job) -> bool:
        request, state = job.request, job.state()  # Before the files: once it is final, they are too.
        ended, note = state["state"] in FINAL, job.folder / "mirrored.json"
        if ended and disk.read_json(note).get("ended") == state["ended"]:
            return True
        prefix, key = store_keys.file_set(job.id, self.node), store_keys.record(job.id, self.node)
        record: MirrorRecord = {"request": request, "state": state, "complete": False}
        if ended or prefix not in self._file_sets:  # How it ended is known even if its files take too long.
            objects.write(self.store, key, {**objects.read(self.store, key), **record})
            with contextlib.suppress(OSError):
                disk.write_json(job.shelf_note, {**self.origin, "prefix": prefix})
        if not request["rank"]:
            record["code"] = self._copy_code(job.id, request["code"])
        files = self._file_set(prefix)
        trusted, cleaned = state["state"] == "succeeded", bool(state.get("cleaned"))
        complete = files.update(results.listing(job), ended=ended, trusted=trusted, add_only=cleaned) and ended
        objects.write(self.store, key, MirrorRecord({**record, "complete": complete, "bytes": files.size}))
        if complete:
            del self._file_sets[prefix]
            with contextlib.suppress(OSError):
                disk.write_json(note, {"version": objects.VERSION, "ended": state["ended"]})
        return complete

    def _copy_code(self, job: str, code: str) -> str:
        """The jobs of a day share a file set, so that an edit costs one file and code expires with its results."""
        prefix = store_keys.file_set("code", str(int(self.store.now() // 86400)))
        if self._code.get(job) != prefix:
            blobs = Blobs(self.root)
            with contextlib.suppress(HerdError, FileNotFoundError):  # Cleaned off the node. The results still count.
                digests = {code, *(entry.content for entry in blobs.entries(code) if entry.is_file)}
                listing = {digest: (blobs.path(digest), os.stat(blobs.path(digest))) for digest in digests}
                self._file_set(prefix).update(listing, ended=True, trusted=True, add_only=True)
            self._code[job] = prefix
        return prefix

    def _copy_workspace(self) -> bool:
        """By machine, so that a node which replaces a lost one cannot overwrite that one's notebooks."""
        listing = results.workspace(self.root)
        if not listing:
            return True
        files = self._file_set(store_keys.file_set(store_keys.WORKSPACE, self.machine))
        complete = files.update(listing, ended=False, trusted=True)
        newest = max((entry["stamp"][1] for entry in files.files.values()), default=0)
        record: MirrorRecord = {"node": self.node, "complete": complete, "bytes": files.size, "newest": newest}
        if record != self._workspace:
            objects.write(self.store, store_keys.record(store_keys.WORKSPACE, self.machine), record)
            self._workspace = record
        return complete
