"""The scheduler: it gives waiting jobs to the workers that have joined it, and notes how they end.

All that must last is in the journals, so it can be killed at any moment. Only secrets are lost with it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import socket
import time
from pathlib import Path
from typing import Collection, Iterator

from ..jobs import batches, job_folder, queue
from ..jobs.batches import BatchFile, Status
from ..protocol import booking, damage, early_stopping
from ..protocol.batches import request_of
from ..protocol.booking import Claim, NodeSize, Wish
from ..protocol.journal import Event
from ..protocol.records import Contact, JobState, Secrets, decode
from ..runner import handover, inputs, peers
from ..system import disk, process_runner
from . import dependencies, sweep_news
from .messages import Order, Report

_TICK = 0.05
_JOIN_SECONDS = 5.0
"""For which a worker that is expected, or has dropped out, is waited for."""
_LOOK_AHEAD = 256
"""Of each batch, so many waiting jobs are considered at a time."""


class Scheduler:
    def __init__(self, root: Path, listener: socket.socket, contact: Contact) -> None:
        self.root, self.listener, self.contact = root, listener, contact
        self.open: dict[str, BatchFile] = {}
        """The batches that have jobs waiting or running, oldest first."""
        self.private: dict[str, Secrets] = {}
        self.workers: dict[str, socket.socket] = {}
        self.joined: dict[str, NodeSize] = {}
        self.sizes: dict[str, NodeSize] = {}
        """Of the nodes that take jobs."""
        self.awaited: dict[str, float] = {"": time.monotonic() + _JOIN_SECONDS}
        """Until when. With no name, anyone: a scheduler that has been started again does not know who will come."""
        self.ends: dict[str, dict[str, Report]] = {}
        """What nodes have said of the end of a job that others are still running."""
        self.pins: dict[str, list[str]] = {}
        self._loaded: set[str] = set()
        self._status: Status | None = None
        self._load()

    def run(self) -> None:
        due, tickets = 0.0, job_folder.tickets(self.root)
        while True:
            ready = select.select([self.listener, *self.workers.values()], [], [], _TICK)[0]
            for source in ready:
                with contextlib.suppress(OSError):  # The worker says it again when it next joins.
                    self._accept() if source is self.listener else self._hear(source)
            before, tickets = tickets, job_folder.tickets(self.root)
            if ready or tickets != before or time.monotonic() > due:
                due = time.monotonic() + 0.5
                if not self._schedule():
                    break
        for worker in self.workers.values():
            peers.tell(worker, Order(quit=True))

    def _load(self) -> None:
        for name in sorted(set(batches.names(self.root)) - self._loaded):
            self._loaded.add(name)
            with contextlib.suppress(damage.Damaged):
                batch = BatchFile(self.root, name)
                if batch.journal.waiting or batch.journal.running:
                    self.open[name] = batch

    def _accept(self) -> None:
        connection = self.listener.accept()[0]
        report = peers.purpose_of(connection, self.contact, Report)
        if "join" in report:
            self._join(report["join"], connection, NodeSize(*report["size"]))
            return
        with connection:
            if "expected" in report:
                self.private.update(report["private"])
                self.awaited = dict.fromkeys({*report["expected"]} - {*self.sizes}, time.monotonic() + _JOIN_SECONDS)
                self._load()
                self._schedule()
                peers.tell(connection, {})
            elif "files" in report or "question" in report:
                serve = inputs.share if "files" in report else handover.answer
                process_runner.detach(lambda: serve(self.root, connection), [connection.fileno()], os.devnull)

    def _join(self, node: str, connection: socket.socket, size: NodeSize) -> None:
        if node in self.workers:
            self.workers[node].close()
        self.workers[node], self.sizes[node] = connection, size
        self.awaited.pop(node, None)
        self.joined[node] = size
        given = {
            job: batch.journal.about["queued"]
            for batch, job, claims in self._running()
            if any(claim.node == node for claim in claims)
        }
        peers.tell(connection, Order(watch=given))

    def _hear(self, source: socket.socket) -> None:
        node = next((name for name, worker in self.workers.items() if worker is source), None)
        if node is None:
            return
        report = peers.listen_to(source, Report)
        if report is None:
            self.workers.pop(node).close()
            self.sizes.pop(node, None)
            self.awaited[node] = time.monotonic() + _JOIN_SECONDS
        elif report.get("paused"):
            self.sizes.pop(node, None)
        elif "paused" in report:
            self.sizes[node] = self.joined[node]
        for batch in self.open.values() if report and "job" in report else ():
            if report and report["job"] in batch.journal.running:
                with batches.locked(self.root):
                    self._follow_up(batch, node, report)

    def _follow_up(self, batch: BatchFile, node: str, report: Report) -> None:
        job, known = report["job"], batch.journal.known[report["job"]]
        nodes = [claim.node for claim in known["claims"]]
        if node not in nodes:
            return
        if "state" not in report:
            known["curve"] = report["curve"]
        elif report["state"].get("state") == "running":
            if node == nodes[0] and "began" not in known:
                batch.note(Event(job=job, began=time.time()))
                for rank in range(1, len(nodes)) if report["contact"] else ():
                    self._send(batch, job, rank, report["contact"])
        elif not report["state"] and node == nodes[0] and "began" not in known:
            batch.note(Event(job=job, claims=[]))
        else:
            ends = self.ends.setdefault(job, {})
            ends[node] = report
            if nodes[0] in ends and ("began" not in known or {*nodes} & {*self.workers} <= {*ends}):
                batch.note(_ending(self.ends.pop(job)[nodes[0]]))
        if "curve" in report:
            self._judge(batch)

    def _judge(self, batch: BatchFile) -> None:
        curves = {job: known["curve"] for job, known in batch.journal.known.items() if "curve" in known}
        for job in batch.journal.running.keys() & curves.keys():
            worker = self.workers.get(batch.journal.known[job]["claims"][0].node)
            if worker and early_stopping.is_behind(curves[job], [each for key, each in curves.items() if key != job]):
                metric = batch.journal.about["stop_early"]["metric"]
                reason = f"Its {metric} was clearly behind after {curves[job]['reports']} reports."
                peers.tell(worker, Order(stop=job, reason=reason))

    def _running(self) -> Iterator[tuple[BatchFile, str, list[Claim]]]:
        for batch in self.open.values():
            yield from ((batch, job, batch.journal.known[job]["claims"]) for job in batch.journal.running)

    def _schedule(self) -> bool:
        """Start what can be. Returns whether there is reason to go on."""
        self.awaited = {node: until for node, until in self.awaited.items() if until > time.monotonic()}
        exclusive = queue.exclusive(self.root)
        with batches.locked(self.root):
            self._close_finished()
            due = {} if batches.is_paused(self.root) else self._due(exclusive)
            free = [each for each in due if not exclusive.keys() & {*self.open[each].journal.after}]
            if "running" not in exclusive.values() and not self.awaited.keys() - self.joined.keys() - {""}:
                self._place({name: due[name] for name in free})
        # A node that has gone silent is asked about its jobs when it is back. Until then they hold up nothing.
        heard = {*self.workers, *self.awaited}
        running = [(batch, job, each) for batch, job, claims in self._running() for each in claims]
        running = [each for each in running if each[2].node in heard or "" in heard]
        possible = {name: wishes for name, wishes in due.items() if self.awaited or booking.fits(wishes[0], self.sizes)}
        ahead = {wishes[0].job: self.open[name].journal.after for name, wishes in possible.items()}
        self._publish({**ahead, **{job: [] for _, job, _ in running}})
        if possible:
            self._keep_awake({claim.node for _, _, claim in running} | {"node0" for _ in exclusive})
        return bool(running or possible or (self.open and exclusive) or "" in self.awaited)

    def _close_finished(self) -> None:
        for name, batch in list(self.open.items()):
            batch.catch_up()
            if not batch.journal.running and (not batch.journal.waiting or batch.journal.held_for):
                del self.open[name]
                self._loaded -= {name} if batch.journal.waiting else set()
                self.private.pop(name, None)
                sweep = batch.journal.about.get("sweep")
                if sweep and all(each.journal.about.get("sweep") != sweep for each in self.open.values()):
                    sweep_news.announce(self.root, batch.journal.about)

    def _due(self, exclusive: Collection[str]) -> dict[str, list[Wish]]:
        """By batch, the first of the jobs that wait for nothing but room."""
        found = {}
        for name, batch in self.open.items():
            journal = batch.journal
            if not journal.waiting or journal.held_for or (journal.needs_secrets and name not in self.private):
                continue
            if name not in self.pins and not any(ticket in exclusive for ticket in journal.after):
                pinned = dependencies.settle(self.root, batch, self.open.values())
                if pinned is None:
                    continue
                self.pins[name] = pinned
            nodes = journal.about["nodes"] or self.pins.get(name, [])
            first = itertools.islice(journal.waiting, _LOOK_AHEAD)
            found[name] = [Wish(job, journal.about["needs"], nodes) for job in first]
        return found

    def _place(self, due: dict[str, list[Wish]]) -> None:
        booked = [claim for _, _, claims in self._running() for claim in claims]
        sizes = dict(sorted(self.sizes.items(), key=lambda item: (len(item[0]), item[0])))
        started = booking.decide(sizes, booked, itertools.chain.from_iterable(due.values()))
        for name, wishes in due.items():
            for job in (wish.job for wish in wishes if wish.job in started):
                self.open[name].note(self._booked(job, started[job]))
                self._send(self.open[name], job, 0, {})

    def _booked(self, job: str, claims: list[Claim]) -> Event:
        """The jobs on a node never pay for more than the node."""
        others = [batch.journal.known[other] for batch, other, _ in self._running()]
        paid = [pair for known in others for pair in zip(known["claims"], known["shares"])]
        left = [1 - sum(share for other, share in paid if other.node == claim.node) for claim in claims]
        shares = [max(0.0, min(booking.share_of_node(claim, self.sizes), rest)) for claim, rest in zip(claims, left)]
        lanes = {known["lane"] for known in others}
        return Event(job=job, claims=claims, shares=shares, lane=next(n for n in itertools.count() if n not in lanes))

    def _send(self, batch: BatchFile, job: str, rank: int, leader: Contact) -> None:
        known, request = batch.journal.known[job], request_of(batch.batch, batch.journal.members[job])
        claims, about = known["claims"], request["about"]
        about["nodes"], about["node_share"] = [claim.node for claim in claims], sum(known["shares"])
        about["hourly_usd"] *= about["node_share"]
        request.update({"rank": rank, "lane": known["lane"], "machines": [claim.machine for claim in claims]})
        request["address"] = leader["addresses"][0] if leader else ""
        private: Secrets = {"secrets": {}, "addresses": {}, **self.private.get(batch.name, {})}
        private.update({"contact": leader, "head": self.contact})
        if not self.pins.get(batch.name):
            private["holder"] = self.contact
        if worker := self.workers.get(claims[rank].node):
            peers.tell(worker, Order(start=request, private=private, cards=list(claims[rank].cards)))
            self._introduce(job, claims[rank])

    def _introduce(self, job: str, own: Claim) -> None:
        """Tell the jobs on a shared card of each other. Nodes on one machine have the same cards."""
        for other, claim in ((other, claim) for _, other, claims in self._running() for claim in claims):
            if other != job and claim.machine == own.machine and {*claim.cards} & {*own.cards}:
                for node, beside in ((own.node, {job: [other]}), (claim.node, {other: [job]})):
                    if node in self.workers:
                        peers.tell(self.workers[node], Order(beside=beside))

    def _publish(self, ahead: dict[str, list[str]]) -> None:
        one_of_each = {tuple(after): job for job, after in reversed(list(ahead.items()))}
        status = Status(with_secrets=list(self.private), ahead={job: ahead[job] for job in one_of_each.values()})
        if status != self._status:
            with contextlib.suppress(OSError):
                disk.write_json(batches.folder(self.root) / "status.json", status)
                self._status = status

    def _keep_awake(self, working: set[str]) -> None:
        """While jobs wait, a node is not idle as long as another is working. Its own job must be able to hang."""
        for node, worker in self.workers.items():
            if node not in working and working:
                peers.tell(worker, Order(needed=True))


def _ending(report: Report) -> Event:
    lost = decode(JobState, {**job_folder.LOST._asdict(), "ended": time.time()})
    event = Event(job=report["job"], ended=report["state"] or lost, last_line=report.get("last_line", ""))
    if "curve" in report:
        whole = report["state"].get("state") == "succeeded"
        event["curve"] = {**report["curve"], "length": report["curve"]["reports"] if whole else None}
    return event
