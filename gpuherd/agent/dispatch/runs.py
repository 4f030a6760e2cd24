"""The jobs that the scheduler has given nodes: start them there, and note when they have begun and how they end."""

from __future__ import annotations

import time
from typing import Iterator

from ..jobs.batches import BatchFile
from ..jobs.job_folder import LOST
from ..protocol.early_stopping import Reports
from ..protocol.records import Contact, Outcome, Secrets
from ..queue import rules
from ..queue.booking import Claim
from ..queue.journal import Began, Booked, Ended, Unbooked
from .crew import Crew
from .messages import Beside, JobReport, Missing, Over, Progress, Start, Stop, Storing, Taken, Watch


class Run:
    """A booked job, with what its nodes have said of it since this scheduler started."""

    def __init__(self, batch: BatchFile, booking: Booked, crew: Crew) -> None:
        self.batch, self.booking, self.crew = batch, booking, crew
        self.job = booking.job
        self.first, *self.others = booking.nodes
        self.curve: Reports | None = None
        self._leader: Contact = {}
        self._taken: set[str] = set()
        """The nodes that have, or had, a supervisor for it."""
        self._at_work: set[str] = set()
        """Those that have been given an order, and have not said that they are done with it."""
        self._ends: dict[str, Over] = {}
        self._is_storing = False

    @property
    def has_begun(self) -> bool:
        return self.job in self.batch.journal.began

    @property
    def takes_room(self) -> bool:
        """False once it only waits for the store to have its last files."""
        return not (self._is_storing and self._at_work.intersection(self.crew.connections) <= {self.first})

    def start(self, node: str, private: Secrets) -> None:
        """A worker starts a job only once, however often it is told to."""
        request, rank = self.batch.journal.booked_request(self.booking), self.booking.nodes.index(node)
        request["rank"] = rank
        request["address"] = self._leader["addresses"][0] if rank else ""
        addresses = self.batch.journal.open_addresses
        given: Secrets = {"secrets": {}, "addresses": addresses, **private, "contact": self._leader if rank else {}}
        cards = list(self.booking.claims[rank].cards)
        if self.crew.tell(node, Start(request, given, cards, bool(self.batch.batch.get("attempts")))):
            self._at_work.add(node)

    def ask(self, node: str) -> None:
        """Ask a worker that has just joined what has become of the job."""
        self.crew.tell(node, Watch(self.job, self.batch.journal.queued))
        self._at_work.add(node)

    def hear(self, node: str, report: JobReport, private: Secrets | None) -> None:
        """`private` is None if the job's secrets have been lost. The caller holds the queue's lock."""
        if isinstance(report, Progress):
            self.curve = report.curve
            return
        if isinstance(report, Storing):
            self._is_storing = True
        elif isinstance(report, Taken):
            self._taken.add(node)
            self._at_work.add(node)
            if node == self.first:
                self._leader = report.contact
        elif isinstance(report, Missing):
            self._at_work.discard(node)
            if self.has_begun or node in self._taken:
                self._ends[node] = Over(self.job, report.queued, LOST.as_state(time.time()))
            elif node == self.first:
                self.batch.note(Unbooked(self.job))
                return
        else:
            self._at_work.discard(node)
            self._ends[node] = report
            if node not in self._taken and node != self.first:
                self._stop_for(node, report)
        if self._leader and private is not None and not self.has_begun and self.first not in self._ends:
            for other in set(self.others) - self._taken - self._at_work - self._ends.keys():
                self.start(other, private)
        self.settle()

    def _stop_for(self, node: str, refusal: Over) -> None:
        """One of its other nodes cannot take the job, so the first need not wait for that."""
        state = refusal.state
        why = Outcome("interrupted", None, f"{node}: {state['reason']}", state["remedy"], node, cause=state["cause"])
        self.crew.tell(self.first, Stop(self.job, why))

    def settle(self) -> None:
        """Note what follows from the nodes' reports."""
        end = self._ends.get(self.first)
        all_answered = self._taken | self._ends.keys() >= set(self.others)
        if self.first in self._taken and not self.has_begun and (all_answered or end):
            self.batch.note(Began(self.job))
        if end and self.job in self.batch.journal.running and self._at_work.isdisjoint(self.crew.connections):
            curve = rules.last_curve(end.curve, end.state["state"])
            self.batch.note(rules.ending(self.batch.journal, Ended(self.job, end.state, end.last_line, curve)))


class Runs:
    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self._runs: dict[tuple[str, float], Run] = {}
        """By job, and the time at which it was queued."""

    def __iter__(self) -> Iterator[Run]:
        return iter(list(self._runs.values()))

    def find(self, job: str, queued: float) -> Run | None:
        return self._runs.get((job, queued))

    def catch_up(self, unfinished: list[BatchFile]) -> None:
        """Have a run for each booking in these journals, and no other."""
        before, self._runs = self._runs, {}
        for batch in unfinished:
            for job, booking in batch.journal.running.items():
                run = before.get((job, batch.journal.queued))
                self._runs[job, batch.journal.queued] = (
                    run if run and run.booking is booking else Run(batch, booking, self.crew)
                )

    def heard(self) -> list[Run]:
        """Those on nodes that are in touch."""
        return [run for run in self if any(map(self.crew.is_heard, run.booking.nodes))]

    def taking_room(self) -> list[Run]:
        return [run for run in self.heard() if run.takes_room]

    def begin(self, batch: BatchFile, job: str, claims: list[Claim], shares: list[float], private: Secrets) -> None:
        """Note a booking, and only then tell the job's first node. `shares` are what the claims take of their nodes."""
        others = self.taking_room()
        paid: dict[str, float] = {}
        for run in others:
            for node, share in zip(run.booking.nodes, run.booking.shares):
                paid[node] = paid.get(node, 0) + share
        # The jobs on a node never pay for more than the node.
        shares = [max(0.0, min(share, 1 - paid.get(claim.node, 0))) for claim, share in zip(claims, shares)]
        lanes = {run.booking.lane for run in self}
        batch.note(Booked(job, claims, shares, lane=min(set(range(len(lanes) + 1)) - lanes)))
        run = self._runs[job, batch.journal.queued] = Run(batch, batch.journal.running[job], self.crew)
        run.start(run.first, private)

    def introduce(self, run: Run, node: str) -> None:
        """Tell a job that a node has just taken, and those that share its cards, of each other."""
        own = run.booking.claims[run.booking.nodes.index(node)]
        for other in (each for each in self if each.takes_room):
            for claim in other.booking.claims:
                if other is not run and claim.machine == own.machine and {*claim.cards} & {*own.cards}:
                    self.crew.tell(node, Beside(run.job, other.job))
                    self.crew.tell(claim.node, Beside(other.job, run.job))

    def stop_laggards(self, batch: BatchFile) -> None:
        runs = {run.job: run for run in self if run.batch is batch}
        curves = {job: run.curve for job, run in runs.items() if run.curve}
        for job, outcome in rules.stop_early(batch.journal, curves).items():
            self.crew.tell(runs[job].first, Stop(job, outcome))
