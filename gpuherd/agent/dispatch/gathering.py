"""Bring the outputs that `job:` inputs name to the first node, as soon as their jobs have succeeded.

From then on they are an upload like any other, whatever becomes of the job that made them or of its node.
"""

from __future__ import annotations

import time

from ..jobs.batches import BatchFile
from ..protocol.records import JobRecord, Outcome
from ..queue import rules
from ..queue.journal import Ended, Gathered
from ..runner import handover
from .crew import Crew
from .lasting_queue import LastingQueue
from .messages import HandedOver, HandOver

_FIRST = "node0"


class Gatherer:
    def __init__(self, queue: LastingQueue, crew: Crew) -> None:
        self.queue, self.crew = queue, crew
        self._asked: dict[tuple[str, str, float], object] = {}
        """For each batch, input and turn of its parent, the connection of the worker that has been asked."""
        self._absent: set[tuple[str, float]] = set()
        """The turns of jobs whose nodes do not have their outputs."""

    def forget_absences(self) -> None:
        """A client may have put those outputs on the first node."""
        self._absent.clear()

    def parent(self, job: str) -> tuple[JobRecord | None, str]:
        """A job's latest record, and the node that has its outputs."""
        batch = self.queue.latest(job)
        queued = batch.journal.record(job) if batch else None
        here = handover.outputs_here(self.queue.root, job)
        if here and (queued is None or here["queued"] >= queued["queued"]):
            return here, _FIRST
        return queued, queued["nodes"][0] if queued and queued["nodes"] else ""

    def tend(self, batch: BatchFile, parents: rules.Parents, holders: dict[str, str]) -> Outcome | None:
        """Ask for what can be had now. Returns why something cannot, if so. The caller holds the queue's lock."""
        obstacle = None
        for name in rules.to_gather(batch.journal, parents):
            source, parent = batch.journal.job_inputs[name], parents[name]
            if name not in batch.journal.gathered and handover.is_at_hand(self.queue.root, source):
                batch.note(Gathered(name, source, None))
            elif parent and parent["state"] == "succeeded":
                holder, key = holders[name], (batch.name, name, parent["queued"])
                if (parent["id"], parent["queued"]) in self._absent or not self.crew.is_heard(holder):
                    obstacle = rules.outputs_elsewhere(name, parent["id"])
                elif self._asked.get(key) is not self.crew.connections.get(holder):
                    self._asked[key] = self.crew.connections.get(holder)
                    self.crew.tell(holder, HandOver(batch.name, name, source, parent["queued"]))
        return obstacle

    def hear(self, report: HandedOver) -> None:
        """The caller holds the queue's lock."""
        self._asked.pop((report.batch, report.name, report.parent_queued), None)
        batch = self.queue.batch(report.batch)
        if batch is None:
            return
        if report.name in batch.journal.gathered and (batch.journal.began or batch.journal.running):
            return
        if report.source:
            batch.note(Gathered(report.name, report.source, report.parent_queued))
        elif report.failure:
            state = report.failure.as_state(time.time())
            batch.note(*[Ended(job, state) for job in batch.journal.waiting])
        else:
            self._absent.add((batch.journal.job_inputs[report.name]["job"], report.parent_queued))
