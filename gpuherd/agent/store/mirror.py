"""Copy a node's jobs and notebooks to the store, which outlives it."""

from __future__ import annotations

import contextlib
import itertools
import threading
from pathlib import Path

from ..files.blobs import Blobs
from ..jobs import batches, by_hand, last_files, results, torn
from ..jobs.job_folder import JobFolder, stamps
from ..protocol import damage, store_keys
from ..protocol.errors import HerdError
from ..protocol.frames import Message
from ..protocol.records import FINAL, JobState
from ..protocol.store_records import STORING, MirrorRecord, Roster, StoreAddress
from ..system import disk
from . import job_records, objects
from .file_set import FileSet
from .kept_inputs import KeptInputs
from .objects import Store


class Mirror:
    def __init__(self, store: Store, root: Path, node: str, machine: str, origin: StoreAddress) -> None:
        self.store, self.root, self.node, self.machine, self.origin = store, root, node, machine, origin
        self.lifetime: float | None = None
        """Of an object in the store."""
        self.inputs = KeptInputs(store, root)
        self._lock = threading.Lock()
        self._queue_lock = threading.RLock()
        """Held while batches or code are copied, which can happen during a pass."""
        self._file_sets: dict[str, FileSet] = {}
        self._seen: dict[str, int] = {}
        self._done: dict[str, int] = {}
        self._in_shell: set[str] = set()
        """The ended jobs whose files can still change."""
        self._code: dict[str, str] = {}
        self._workspace: MirrorRecord = {}
        self._roster: set[str] = set()
        self._batches: dict[str, int] = batches.mirrored_sizes(root)
        """The size of each journal that the store has, so that a guard which starts need not copy thousands."""
        self._batches_with_code: set[str] = set()
        self._is_settled = False
        """Whether the store has all of the jobs that were `_seen`, for good."""

    def has_news(self) -> bool:
        """Whether a job has been queued, begun, moved on or ended since the last copy."""
        return stamps(self.root) != self._seen or batches.journal_sizes(self.root) != self._batches

    def copy_queue(self) -> None:
        """Copy what is new in the journals. It does not wait for a pass, whose uploads can take long."""
        with self._queue_lock:
            self._copy_batches()

    def _copy_batches(self) -> None:
        """With their code, so that jobs which never began can be resumed on another cluster."""
        sizes = batches.journal_sizes(self.root)
        if sizes == self._batches:
            return
        for name, size in sizes.items():
            if self._batches.get(name) != size:
                with contextlib.suppress(damage.Damaged, FileNotFoundError, KeyError):
                    path = batches.folder(self.root) / name
                    batch = disk.read_intact(path.with_suffix(".json"), damage.BATCH)
                    key = store_keys.batch(batch["jobs"][0]["id"], batch["request"]["about"]["queued"])
                    if name not in self._batches_with_code:
                        code = self._copy_code("", batch["request"]["code"])
                        objects.write(self.store, f"{key}.json", {**batch, "code": code})
                        self._batches_with_code.add(name)
                    self.store.put(f"{key}.log", path.with_suffix(".log").read_bytes())
                self._batches[name] = size
        self._batches = dict(sizes)
        with contextlib.suppress(OSError):
            disk.write_json(batches.mirrored_file(self.root), {"version": objects.VERSION, "sizes": sizes})

    def copy(self) -> bool:
        """One pass, the newest job first. True if the store then has everything."""
        with self._lock:
            if self._is_settled and not self.has_news() and objects.read(self.store, store_keys.roster(self.node)):
                return self._copy_workspace()
            self._seen, self._is_settled, complete, failures = stamps(self.root), False, True, []
            objects.note_for_node(self.root, self.origin)
            self._keep_roster()
            self.copy_queue()
            for name, stamp in sorted(self._seen.items(), reverse=True):
                try:
                    is_done = self._done.get(name) == stamp and name not in self._in_shell
                    if is_done or self._copy_job(JobFolder(self.root, name)):
                        self._done[name] = stamp
                    else:
                        complete = False
                except (HerdError, OSError) as error:
                    if isinstance(error, HerdError) and error.code == "not-on-node":  # It is half submitted.
                        continue
                    failures.append(error)
                    if len(failures) > 2:  # It is the store, then, and not these jobs.
                        break
            self._is_settled = not self._in_shell and self._seen.items() <= self._done.items()
            complete &= self._copy_workspace()
            if failures:
                raise failures[0]
            return complete

    def _keep_roster(self) -> None:
        """If the store has lost it, it may have lost anything, so everything is gone through again."""
        stored = objects.read(self.store, store_keys.roster(self.node))
        if not stored:
            with self._queue_lock:
                self._file_sets, self._done, self._code, self._workspace, self._batches = {}, {}, {}, {}, {}
                self._batches_with_code = set()
            for name in self._seen:
                disk.remove(self.root / "jobs" / name / "mirrored.json")
        jobs = [name for name in sorted(self._seen) if name in self._roster or JobFolder(self.root, name).has_begun()]
        self._roster = set(jobs)
        if stored.get("jobs") != jobs:
            objects.write(self.store, store_keys.roster(self.node), Roster(jobs=jobs))

    def _file_set(self, prefix: str) -> FileSet:
        if prefix not in self._file_sets:
            self._file_sets[prefix] = FileSet(self.store, prefix)
        self._file_sets[prefix].renew(self.lifetime)
        return self._file_sets[prefix]

    def _copy_job(self, job: JobFolder) -> bool:
        prefix, note = store_keys.file_set(job.id, self.node), job.folder / "mirrored.json"
        if job.record().get("cause") == damage.Damaged.code:  # What the store has of its record is better.
            self._file_set(prefix).update(results.listing(job), ended=False, final=False, add_only=True)
            return False
        request, state = job.request, job.state()  # Before the files: once it is final, they are too.
        ended = state["state"] in FINAL
        if ended and disk.read_json(note) == _as_mirrored(state):
            return True
        is_storing, has_last_files = state.get("phase") == STORING, last_files.are_stored(job, state)
        if (ended or prefix not in self._file_sets) and not has_last_files:  # Its files may take too long.
            job_records.write_state(self.store, job, self.node, request, state)
        record: MirrorRecord = {"request": request, "state": state}
        if not request["rank"]:
            record["code"] = self._copy_code(job.id, request["code"])
        left: results.Left = {}
        files, listing = self._file_set(prefix), results.listing(job, left)
        add_only = bool(state.get("cleaned") or left)  # What cannot be listed has not been deleted.
        in_shell, succeeded = by_hand.is_open(job.folder), state["state"] == "succeeded"
        half_written = [] if succeeded or is_storing else torn.among(job.folder, listing)
        has_stopped_writing = ended or is_storing
        is_quiet = (has_stopped_writing or _has_rested_since(job, state)) and not in_shell
        began = state["attempts"][-1]["began"] if state["attempts"] else 0
        complete = files.update(
            listing, ended=is_quiet, final=succeeded, add_only=add_only, torn=half_written, began=began
        )
        complete &= has_stopped_writing and not left
        has_last_files |= is_storing and bool(complete or left or files.left or in_shell)
        record.update({**_tally(files, left), "complete": complete, "has_last_files": has_last_files})
        job_records.write(self.store, job, self.node, record)
        if is_storing and has_last_files:
            last_files.note_stored(job, state)
        if in_shell:
            self._in_shell.add(job.id)
        elif complete and ended:
            self._in_shell.discard(job.id)
            del self._file_sets[prefix]
            with contextlib.suppress(OSError):
                disk.write_json(note, _as_mirrored(state))
        return complete

    def _copy_code(self, job: str, code: str) -> str:
        """Store a job's code.

        The jobs of a day share a file set, so that an edit costs one file and code expires with its results.
        """
        day = int(self.store.now() // 86400)  # A file set has one writer.
        prefix = store_keys.file_set("code", str(day) if self.node == "node0" else f"{day}-{self.node}")
        if self._code.get(job + code) != prefix:
            blobs = Blobs(self.root)
            # It may have yet to come from the first node, or have been cleaned away. The results still count.
            with self._queue_lock, contextlib.suppress(HerdError, FileNotFoundError):
                if self._file_set(prefix).add_blobs(blobs, blobs.of_tree(code)):
                    self._code[job + code] = prefix
        return prefix

    def _copy_workspace(self) -> bool:
        """By machine, so that a node which replaces a lost one cannot overwrite that one's notebooks."""
        left: results.Left = {}
        listing = results.workspace(self.root, left)
        if not (listing or left):
            return True
        files = self._file_set(store_keys.file_set(store_keys.WORKSPACE, self.machine))
        complete = files.update(listing, ended=False, final=True, add_only=bool(left)) and not left
        newest = max((entry["stamp"][1] for entry in files.files.values()), default=0)
        record: MirrorRecord = {"node": self.node, "complete": complete, "newest": newest, **_tally(files, left)}
        if record != self._workspace:
            objects.write(self.store, store_keys.record(store_keys.WORKSPACE, self.machine), record)
            self._workspace = record
        return complete


def _has_rested_since(job: JobFolder, state: JobState) -> bool:
    """Whether no script has run here since the job was in that state, as while it waits for its other nodes."""
    attempts = state["attempts"]
    return bool(attempts and attempts[-1]["ended"] and len(job.saved_state()["attempts"]) == len(attempts))


def _as_mirrored(state: JobState) -> Message:
    """The note in the folder of a job that the store has in full."""
    return {
        "version": objects.VERSION,
        "ended": state["ended"],
        **({"by_hand": state["by_hand"]} if "by_hand" in state else {}),
    }


def is_mirrored(job: JobFolder) -> bool:
    state = job.state()
    return state["state"] in FINAL and disk.read_json(job.folder / "mirrored.json") == _as_mirrored(state)


def _tally(files: FileSet, left: results.Left) -> MirrorRecord:
    """By which a reader can tell that the index is the whole one."""
    some = dict(itertools.islice({**left, **files.left}.items(), 100))
    return {"bytes": files.size, "files": len(files.files), "left": some}
