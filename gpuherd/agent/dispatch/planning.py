"""One look at the queue: what each waiting batch wishes for, or what it has to wait for instead."""

from __future__ import annotations

import itertools
import time

from ..jobs.batches import BatchFile
from ..protocol.advice import fab
from ..protocol.batches import SCHEDULER, cancelling, is_stalled
from ..protocol.records import JobDescription, JobRecord, Outcome
from ..queue import booking, rules
from ..queue.booking import Wish
from ..queue.journal import Ended
from .crew import Crew
from .gathering import Gatherer

_LOOK_AHEAD = 256
"""Of each batch, so many waiting jobs are considered at a time."""


class Plan:
    """The caller holds the queue's lock. A batch whose parent has failed is cancelled on the way."""

    def __init__(self, gatherer: Gatherer, crew: Crew, with_secrets: set[str], nodes: list[str]) -> None:
        """`with_secrets` names the batches whose secrets are at hand, and `nodes` the cluster's, if they are known."""
        self.gatherer, self.crew, self.with_secrets, self.nodes = gatherer, crew, with_secrets, nodes
        self.wishes: dict[str, list[Wish]] = {}
        """By batch, for those that wait for room, or for outputs that are on their way."""
        self.obstacles: dict[str, Outcome | None] = {}
        """For each batch that has been looked at, what else it waits for."""

    def look_at(self, batch: BatchFile) -> Outcome | None:
        if batch.name not in self.obstacles:
            self.obstacles[batch.name] = None
            self.obstacles[batch.name] = self._obstacle(batch)
        return self.obstacles[batch.name]

    def _obstacle(self, batch: BatchFile) -> Outcome | None:
        journal = batch.journal
        if held := rules.hold(journal):
            return held
        parents, holders = {}, {}
        for name, source in journal.job_inputs.items():
            parents[name], holders[name] = self._parent(source["job"])
        elsewhere = self.gatherer.tend(batch, parents, holders)
        lacking = rules.to_gather(journal, parents)
        unmet = rules.dependency(journal, parents)
        if unmet and unmet.state != "queued":
            batch.note(*[Ended(job, unmet.as_state(time.time())) for job in journal.waiting])
            return None
        if unmet and is_stalled(unmet.as_state()):
            return unmet
        if journal.needs_secrets and batch.name not in self.with_secrets:
            return rules.lacking_secrets(journal.about)
        if elsewhere or unmet:
            return elsewhere or unmet
        needs, pinned = journal.about["needs"], booking.pinned_nodes(journal.about)
        first = itertools.islice(journal.waiting, _LOOK_AHEAD)
        self.wishes[batch.name] = [Wish(job, needs, pinned, ready=not lacking) for job in first]
        return self._lack_of_room(self.wishes[batch.name][0], journal.about)

    def _parent(self, job: str) -> tuple[JobRecord | None, str]:
        """As the gatherer has it, and with what keeps it from ending."""
        record, holder = self.gatherer.parent(job)
        batch = self.gatherer.queue.latest(job)
        if record is None or batch is None:
            return record, holder
        if record["state"] == "queued" and job in batch.journal.waiting:
            obstacle = self.look_at(batch)
            return batch.journal.record(job, obstacle), holder
        if record["state"] == "running" and not self.crew.is_heard(record["nodes"][0]):
            reason = f"{record['nodes'][0]} has not said how it ended."
            return {**record, **rules.PAUSED._replace(reason=reason).as_state()}, holder
        return record, holder

    def _lack_of_room(self, wish: Wish, about: JobDescription) -> Outcome | None:
        """Why a job would not start even if the cluster's other jobs had ended."""
        sizes = self.crew.sizes
        if booking.fits(wish, sizes):
            return None
        if booking.fits(wish, booking.unoccupied(sizes)):
            users = dict.fromkeys(f"{node}: {line}" for node, size in sizes.items() for _, line in size.busy)
            reason = f"It waits for free GPUs. {'; '.join(users)}."
            remedy = "To use a card all the same, name it in workload.yaml, like `gpus: [0]`."
            return Outcome("queued", None, reason, remedy, cause=SCHEDULER)
        if self.crew.expects_any:
            return None
        candidates = wish.pinned if len(wish.pinned) == wish.needs["nodes"] else self.nodes
        absent = [node for node in candidates if node not in sizes and node in (self.nodes or candidates)]
        if absent or not self.nodes:
            which = ", ".join(absent) or "a node that it needs"
            return rules.PAUSED._replace(reason=f"It cannot start while no jobs are taken by {which}.")
        gone = [node for node in wish.pinned if node not in self.nodes]
        lack = f"the cluster has no {', '.join(gone)}" if gone else "no node has the GPUs, cores or memory for it"
        remedy = f"Give the cluster what it had and run: {fab('start')}. To give up: {cancelling(about)}"
        return Outcome("queued", None, f"It no longer fits: {lack}.", remedy, cause="too-large")

    def is_under_way(self, name: str) -> bool:
        """Whether a batch will go on with no word from the user."""
        obstacle = self.obstacles[name]
        return obstacle is None or not is_stalled(obstacle.as_state())
