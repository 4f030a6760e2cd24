"""A new spot machine takes from the store what the node's last one had under way.

That is the folders of its jobs and, on the first node, the queue with its code and inputs. The node is then as it
would be after a power cut, and the queue's own rules decide what goes on. Any step can be repeated.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from ..files.blobs import Blobs
from ..jobs import batches, uploads
from ..jobs.changes import changes_of
from ..jobs.job_folder import JobFolder
from ..protocol import damage, store_keys
from ..protocol.batches import Batch
from ..protocol.errors import HerdError, StoreError
from ..protocol.records import FINAL, Attempt, JobRequest, JobState, Outcome, decode
from ..protocol.store_records import MirrorRecord, StoredFile, state_of
from ..queue import rules
from ..queue.journal import Event, Journal, as_lines
from ..store import file_set, objects, restore, stored_batches
from ..store.objects import Store
from ..store.stored_batches import StoredBatch
from ..system import disk
from ..telemetry import saved_work

_FIRST = "node0"
_DONE = "taken-over"


def is_done(root: Path) -> bool:
    return (root / _DONE).exists()


def note_done(root: Path) -> None:
    (root / _DONE).touch()


def _under_way(journal: Journal) -> list[str]:
    return [*journal.running, *journal.lost, *journal.waiting]


def _nodes_of(journal: Journal, job: str) -> list[str]:
    """Those that have a job's files, or that it has to go back to."""
    if job in journal.lost:
        return journal.lost[job].nodes
    booking = journal.running.get(job) or journal.began.get(job)
    return booking.nodes if booking else journal.about["nodes"]


def _with_events(batch: StoredBatch, *events: Event) -> StoredBatch:
    lines = as_lines(events)
    batch.journal.replay(lines)
    return batch._replace(log=batch.log + lines)


class Takeover:
    def __init__(self, store: Store, root: Path, node: str) -> None:
        self.store, self.root, self.node = store, disk.open_root(str(root)), node
        self.blobs = Blobs(root)
        self.batches = {each.key: each for each in stored_batches.read_all(store)}
        """By key, oldest first."""
        self._latest = {job: key for key, each in self.batches.items() for job in each.journal.members}
        """For each job, the key of the batch in which it was last queued."""
        self._file_sets: dict[str, dict[str, StoredFile]] = {}
        self._mirrored: dict[str, dict[str, float]] = {}
        """By job and by node, when its record was last written."""
        for key, item in store.listing(store_keys.RECORDS).items():
            job, _, name = key[len(store_keys.RECORDS) :].partition("/")
            self._mirrored.setdefault(job, {})[name[: -len(".json")]] = item.modified

    def run(self) -> str:
        """Returns the cluster's name if any job was under way."""
        self._note_missed_starts()
        unfinished = [key for key in self.batches if self._jobs_of(key)]
        with uploads.in_use(self.root):
            for key in unfinished:
                batch = self.batches[key].journal.batch
                batch["is_taken_over"], batch["lacks"] = True, ""
                try:
                    self._bring(key)
                except HerdError as error:
                    batch["lacks"] = error.cause
                    self._leave_in_store(key)
            if self.node == _FIRST:
                self._enqueue({*unfinished, *self._related(set(unfinished))})
        return self.batches[unfinished[-1]].journal.about["cluster"] if unfinished else ""

    def _jobs_of(self, key: str) -> list[str]:
        """Those that are under way in this batch, and have not been queued again since."""
        return [job for job in _under_way(self.batches[key].journal) if self._latest[job] == key]

    def _record(self, job: str, node: str) -> MirrorRecord:
        return decode(MirrorRecord, objects.read_intact(self.store, store_keys.record(job, node), damage.MIRRORED_JOB))

    def _records(self, job: str) -> dict[str, MirrorRecord]:
        """By node, those that are not damaged."""
        found = {}
        for node in self._mirrored.get(job, ()):
            with contextlib.suppress(damage.Damaged):
                found[node] = self._record(job, node)
        return found

    def _note_missed_starts(self) -> None:
        """The store has the record of each job that has started anything, but may lack its booking."""
        for key in self.batches:
            for job in self.batches[key].journal.not_begun:
                for record in self._records(job).values():
                    if record and (events := rules.missed_start(self.batches[key].journal, record["request"])):
                        self.batches[key] = _with_events(self.batches[key], *events)

    def _bring(self, key: str) -> None:
        """Bring all that a batch's jobs need of this node. Raises HerdError if the store does not have it."""
        journal = self.batches[key].journal
        if self.node == _FIRST:
            self._fetch_uploads(self.batches[key])
        for name, source in journal.job_inputs.items():
            parent = source["job"]
            if name not in journal.gathered and parent in self._latest and not self._is_under_way(parent):
                theirs = self.batches[self._latest[parent]].journal
                if _nodes_of(theirs, parent)[:1] == [self.node]:
                    self._restore(theirs, parent)
        for job in self._jobs_of(key):
            if self.node in _nodes_of(journal, job):
                self._restore(journal, job)

    def _is_under_way(self, job: str) -> bool:
        journal = self.batches[self._latest[job]].journal
        return job not in journal.ended or job in journal.lost

    def _fetch_uploads(self, batch: StoredBatch) -> None:
        request = batch.journal.request(next(iter(batch.journal.members)))
        self._fetch_tree(batch.code, request["code"], "its code")
        for name, source in request["inputs"].items():
            if source["kind"] == "upload" or (source["kind"] == "job" and "member" in source):
                self._fetch_tree(store_keys.INPUTS, source["key"], f"its input {name}")

    def _fetch_tree(self, prefix: str, top: str, what: str) -> None:
        """Fetch a manifest and its files."""
        if prefix not in self._file_sets:
            self._file_sets[prefix] = file_set.contents(self.store, prefix)
        stored = self._file_sets[prefix]

        def fetch(digests: set[str]) -> None:
            if not digests <= stored.keys():
                raise StoreError(f"The store does not have all of {what}.")
            lacking = (each for each in digests if not self.blobs.has(each, stored[each]["stamp"][0]))
            files = {Path(self.blobs.path(each)): stored[each] for each in lacking}
            restore.copy_files(self.root, files, self.store, prefix)

        fetch({top})
        entries = self.blobs.entries(top)
        fetch(entries.keepable())
        if secret := next((entry.path for entry in entries if entry.is_secret), None):
            raise HerdError(f"The file {secret} in {what} is a secret, which no store keeps.", code="secrets")

    def _has_saves(self, journal: Journal, job: str, record: MirrorRecord) -> bool:
        """Whether the store has what the job's earlier turns saved on this node."""
        if record.get("state", {}).get("unmirrored"):
            return False
        leads = _nodes_of(journal, job)[0] == self.node
        return "bytes" in record or not (leads and journal.batch.get("attempts"))

    def _restore(self, journal: Journal, name: str) -> None:
        job, record, nodes = JobFolder(self.root, name), self._record(name, self.node), _nodes_of(journal, name)
        if not self._has_saves(journal, name, record):
            raise StoreError("The store does not have what it had saved.")
        if "code" in record:
            with contextlib.suppress(HerdError):  # Or the mirror would have to do without it.
                self._fetch_tree(record["code"], record["request"]["code"], "its code")
        prefix = store_keys.file_set(name, self.node)
        with batches.starting(self.root):
            if job.queued is not None:
                return
            job.folder.mkdir(parents=True, exist_ok=True)
            files = file_set.contents(self.store, prefix)
            paths = {job.folder / path: entry for path, entry in files.items()}
            restore.copy_files(self.root, paths, self.store, prefix)
            request = record.get("request") or _before_any_turn(journal, name, nodes, self.node)
            restore.complete(job, request, self._state(name, record, files), paths)

    def _state(self, job: str, record: MirrorRecord, files: dict[str, StoredFile]) -> JobState:
        """That of a restored job. If it had not ended, it has now, at the time of its last mirror."""
        state = state_of(record, self._records(job)) if record else JobState(attempts=[])
        state["saved_at"] = saved_work.newest({path: entry["stamp"] for path, entry in files.items() if entry["whole"]})
        lacks_results = state.get("state") == "succeeded" and not (record["complete"] or record.get("has_last_files"))
        if state.get("state") in FINAL and not lacks_results:
            return state
        return _as_lost(self.node, state, self._mirrored.get(job, {}).get(self.node, time.time()))

    def _leave_in_store(self, key: str) -> None:
        """Give the jobs that could not be restored the folders of cleaned ones, from which a client can resume them.

        With no folder, the queue would not learn of their attempts, and would start them afresh over their saves.
        """
        journal = self.batches[key].journal
        for name in self._jobs_of(key):
            job = JobFolder(self.root, name)
            with contextlib.suppress(damage.Damaged), batches.starting(self.root):
                if self.node not in _nodes_of(journal, name) or job.queued is not None:
                    continue
                if record := self._record(name, self.node):
                    state = self._state(
                        name, record, file_set.contents(self.store, store_keys.file_set(name, self.node))
                    )
                    state["unmirrored"] = not self._has_saves(journal, name, record)
                    disk.remove(job.folder)
                    job.folder.mkdir(parents=True)
                    disk.write_json(job.folder / "state.json", {**state, "cleaned": True})
                    disk.write_json(job.folder / "request.json", record["request"])

    def _related(self, taken: set[str]) -> set[str]:
        """The finished batches without which the queue would be wrong about these: later turns, parents and sweeps."""
        found, news = set(taken), set(taken)
        while news:
            journals = [self.batches[key].journal for key in news]
            jobs = {job for journal in journals for job in journal.members}
            jobs.update(source["job"] for journal in journals for source in journal.job_inputs.values())
            sweeps = {journal.about["sweep"] for journal in journals if "sweep" in journal.about}
            news = {self._latest[job] for job in jobs & self._latest.keys()}
            news.update(key for key, each in self.batches.items() if each.journal.about.get("sweep") in sweeps)
            news -= found
            found |= news
        for key in found - taken:
            journal = self.batches[key].journal
            with contextlib.suppress(HerdError):
                if journal.members.keys() - journal.began.keys():  # A resume expects their files where the queue is.
                    self._fetch_uploads(self.batches[key])
        return found - taken

    def _enqueue(self, keys: set[str]) -> None:
        """Put these batches in the node's queue, in the order that they had."""
        chosen = [each for key, each in self.batches.items() if key in keys]
        queue: list[tuple[Batch, bytes]] = [(each.journal.batch, each.log) for each in chosen]
        for each in chosen:
            for job, event in each.journal.lost.items():
                if self._latest[job] == each.key:
                    # Dated now, it would be added again by a second takeover, and would outrank a client's resume.
                    queue.append((rules.next_turn(each.journal, job, event.state["ended"] or 0), b""))
        places = {place: rank for rank, place in enumerate(sorted({batch.get("place", 0) for batch, _ in queue}), 1)}
        with batches.locked(self.root):
            names = batches.listed(self.root)
            here = {_identity(disk.read_json(batches.folder(self.root) / f"{name}.json")) for name in names}
            number = int(names[-1]) if names else 0
            for batch, log in queue:
                if _identity(batch) not in here:
                    number += 1
                    batches.create(self.root, f"{number:09}", {**batch, "place": places[batch.get("place", 0)]}, log)
        changes_of(self.root).note()


def _identity(batch: Batch | dict[str, object]) -> object:
    with contextlib.suppress(KeyError):
        known = decode(Batch, batch)
        return known["jobs"][0]["id"], known["request"]["about"]["queued"]
    return None


def _as_lost(node: str, state: JobState, at: float) -> JobState:
    outcome = Outcome("interrupted", reason=f"{node} went down before the job had ended.", node=node, cause="lost")
    attempts: list[Attempt] = [
        {**each, "ended": each["ended"] or max(at, each["began"])} for each in state.get("attempts", [])
    ]
    return {**state, **outcome.as_state(at), "phase": "ended", "hung_since": None, "attempts": attempts}


def _before_any_turn(journal: Journal, job: str, nodes: list[str], node: str) -> JobRequest:
    """The request for the empty folder of a node that was lost before it had mirrored anything of a job."""
    request = journal.request(job)
    return {**request, "about": {**request["about"], "nodes": nodes, "queued": 0}, "rank": nodes.index(node)}
