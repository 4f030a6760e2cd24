"""The first node's batches as one queue: add to it, and find a job in it without reading every batch."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Collection, Iterable, NamedTuple, TypedDict

from ..guard import held_jobs
from ..jobs import batches
from ..jobs.batches import BatchFile
from ..jobs.changes import changes_of
from ..protocol import damage
from ..protocol.batches import Batch, is_stalled
from ..protocol.records import JobRecord, Outcome
from ..queue import rules
from ..queue.journal import Ended, Journal
from ..system import disk

_END = "."
"""The last word of a whole line of the index."""


class Status(TypedDict, total=False):
    """status.json."""

    obstacles: dict[str, Outcome]
    """By batch, what its jobs wait for, if that is not just room."""
    behind: dict[str, str]
    """By batch, a running job that takes the room."""


class Turn(NamedTuple):
    """Where and when a job was last queued."""

    batch: str
    queued: float


class LastingQueue:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.turns: dict[str, Turn] = {}
        """By job."""
        self._index = batches.folder(root) / "index"
        self._read = 0
        self._last = 0
        self._unfinished: dict[str, None] = {}
        self._unindexed: list[str] = []
        """Lines that could not be written. No later one may go ahead of them."""
        self._loaded: dict[str, BatchFile] = {}
        self.catch_up()

    def catch_up(self) -> None:
        """Learn of the batches that have been added."""
        with contextlib.suppress(FileNotFoundError), open(self._index, "rb") as file:
            file.seek(self._read)
            text = file.read().rpartition(b"\n")[0]
            self._read += len(text)
            for line in text.decode(errors="replace").splitlines():
                self._take(line)
        lines = []
        if not self._last:
            for name in batches.listed(self.root):
                lines += self._discover(name)
        while os.path.exists(f"{self.root}/batches/{self._last + 1:09}.json"):
            lines += self._discover(f"{self._last + 1:09}")
        self._write_index(lines)

    def _take(self, line: str) -> None:
        """A line is `NAME QUEUED JOB... .` for a new batch, and `NAME .` for one that has finished."""
        words = line.split()
        if len(words) < 2 or words[-1] != _END or not words[0].isdigit():
            return
        name = words[0]
        if len(words) == 2:
            self._unfinished.pop(name, None)
        elif int(name) > self._last:
            with contextlib.suppress(ValueError):
                turn, jobs = Turn(name, float(words[1])), words[2:-1]
                # A batch that was taken over from the store can be older than one that a client has just added.
                later = {
                    job: self.turns[job] for job in self.turns.keys() & jobs if self.turns[job].queued > turn.queued
                }
                self.turns.update(dict.fromkeys(jobs, turn), **later)
                self._last, self._unfinished[name] = int(name), None

    def _discover(self, name: str) -> list[str]:
        """Take in a batch that the index lacks, and return its lines."""
        found = self.batch(name)
        queued, jobs = (found.journal.queued, list(found.journal.members)) if found else (0, [])
        lines = [" ".join([name, repr(queued), *jobs, _END])]
        if found and found.journal.is_finished:
            lines.append(f"{name} {_END}")
        for line in lines:
            self._take(line)
        return lines

    def _write_index(self, lines: list[str]) -> None:
        """No lock is needed: whoever writes a batch's lines writes the same, and a repeated line is passed over."""
        self._unindexed += lines
        if lines:
            with contextlib.suppress(OSError):
                with open(self._index, "ab") as file:
                    file.write("".join(f"\n{line}" for line in self._unindexed).encode() + b"\n")
                self._unindexed = []

    def batch(self, name: str) -> BatchFile | None:
        """A batch, with all of its events so far. None if it is damaged, which spoils only its own jobs."""
        if name in self._loaded:
            self._loaded[name].catch_up()
        else:
            with contextlib.suppress(damage.Damaged):
                self._loaded[name] = BatchFile(self.root, name)
        return self._loaded.get(name)

    def latest(self, job: str) -> BatchFile | None:
        """The batch in which a job was last queued."""
        return self.batch(self.turns[job].batch) if job in self.turns else None

    def has_finished(self, name: str) -> bool:
        return name not in self._unfinished

    def unfinished(self) -> list[BatchFile]:
        """The batches that have jobs waiting or running, in their order in the queue."""
        found = (self.batch(name) for name in self._unfinished)
        return sorted((each for each in found if each and not each.journal.is_finished), key=lambda each: each.place)

    def add(self, batch: Batch) -> tuple[str, list[str]]:
        """Queue the jobs that are admitted. Returns the batch's name if there are any, and the others' ids."""
        with batches.locked(self.root):
            self.catch_up()
            batch, refused = rules.admit(batch, self._latest_journal)
            if not batch["jobs"]:
                return "", refused
            name, earlier = f"{self._last + 1:09}", self.latest(batch["jobs"][0]["id"])
            batch["place"] = earlier.place if earlier and batch.get("keeps_place") else int(name)
            batches.create(self.root, name, batch)
            held_jobs.forget(self.root)
            self.catch_up()
        disk.sync([batches.folder(self.root), self.root])
        changes_of(self.root).note()
        return name, refused

    def _latest_journal(self, job: str) -> Journal | None:
        found = self.latest(job)
        return found.journal if found else None

    def requeue_lost(self, now: float) -> dict[str, str]:
        """Give another turn to each job that has lost a node. Returns the new batches, each with the one before.

        The caller holds the lock.
        """
        origins = {}
        for found in filter(None, map(self.batch, list(self._unfinished))):
            for job in found.journal.lost:
                if self.turns[job].batch == found.name:
                    name = f"{self._last + 1:09}"
                    batches.create(self.root, name, rules.next_turn(found.journal, job, now))
                    batches.aftermath_file(self.root).touch()
                    changes_of(self.root).note()
                    self.catch_up()
                    origins[name] = found.name
        return origins

    def tidy(self, now: float) -> list[BatchFile]:
        """End the waiting jobs that a later batch has taken over, and return the batches that have since finished.

        The caller holds the lock.
        """
        finished = []
        for name in list(self._unfinished):
            if found := self.batch(name):
                replaced = [job for job in found.journal.waiting if self.turns[job].batch != name]
                found.note(*(Ended(job, rules.REPLACED.as_state(now)) for job in replaced))
                if found.journal.is_finished:
                    finished.append(found)
        for each in finished:
            del self._unfinished[each.name]
            del self._loaded[each.name]
        self._write_index([f"{each.name} {_END}" for each in finished])
        return finished

    def withdraw(self, ids: Collection[str], outcome: Outcome, now: float) -> bool:
        """End those of these jobs that wait. Returns whether one is on its way to its nodes."""
        is_on_its_way = False
        with batches.locked(self.root):
            self.catch_up()
            for each in self.unfinished():
                journal = each.journal
                each.note(*[Ended(job, outcome.as_state(now)) for job in journal.waiting if job in ids])
                is_on_its_way |= any(job in ids and job not in journal.began for job in journal.running)
        return is_on_its_way

    def records(self, ids: Iterable[str]) -> list[JobRecord]:
        """What the journals say of these jobs, and the scheduler of why they wait."""
        by_batch: dict[str, list[str]] = {}
        for job in ids:
            if job in self.turns:
                by_batch.setdefault(self.turns[job].batch, []).append(job)
        is_scheduled = not self._unfinished.keys().isdisjoint(by_batch) and self.has_scheduler()
        status = disk.read_record(batches.folder(self.root) / "status.json", Status)
        found = []
        for name, jobs in by_batch.items():
            if batch := self.batch(name):
                obstacle = self._obstacle(batch, status, is_scheduled) if batch.journal.waiting else None
                for job in jobs:
                    found.append(batch.journal.record(job, obstacle))
                    if job in batch.journal.waiting and not is_stalled(found[-1]):
                        found[-1]["behind"] = status.get("behind", {}).get(name)
        return found

    def _obstacle(self, batch: BatchFile, status: Status, is_scheduled: bool) -> Outcome | None:
        if held := rules.hold(batch.journal):
            return held
        published = status.get("obstacles", {}).get(batch.name)
        obstacle = Outcome(*published) if published else None
        is_paused = batches.is_paused(self.root)
        if is_scheduled and not is_paused:
            return obstacle
        if obstacle and not is_paused and is_stalled(obstacle.as_state()):
            return obstacle
        return rules.without_scheduler(batch.journal)

    def has_scheduler(self) -> bool:
        return disk.is_locked(batches.folder(self.root) / "scheduler.lock")
