"""The scheduler: it gives waiting jobs to the workers that have joined it.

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

from ..guard import held_jobs
from ..jobs import batches
from ..jobs.batches import BatchFile
from ..jobs.job_folder import LOST
from ..protocol.batches import Vacancy
from ..protocol.records import Contact, Secrets, is_concurrent
from ..queue import booking, rules
from ..queue.journal import Ended
from ..runner import exchange, peers
from ..system import disk, process_runner
from . import messages, sweep_news
from .crew import Crew
from .gathering import Gatherer
from .lasting_queue import LastingQueue, Status
from .messages import (
    Availability,
    HandedOver,
    Join,
    Over,
    Progress,
    Quit,
    Recalled,
    Retired,
    StayAwake,
    Taken,
    Wake,
    Woken,
)
from .planning import Plan
from .recall import Recaller
from .runs import Runs

_ROUND = 0.5


class Scheduler:
    def __init__(self, root: Path, listener: socket.socket, contact: Contact, is_public: bool) -> None:
        self.root, self.listener, self.contact, self.is_public = root, listener, contact, is_public
        self.queue = LastingQueue(root)
        self.crew = Crew()
        self.runs = Runs(self.crew)
        self.gatherer = Gatherer(self.queue, self.crew)
        self.recaller = Recaller(self.crew)
        self.secrets: dict[str, Secrets] = {}
        """By batch."""
        self.nodes: list[str] = []
        """All of the cluster's, once a client has told."""
        self._unfinished: list[BatchFile] = []
        self._held: set[str] = set()
        self._status: Status | None = None
        self._has_vacancy: bool | None = None
        self._has_retired = False
        self._next_reminder = 0.0

    def run(self, early_client: int | None = None) -> None:
        """`early_client` is a pipe from a client that is about to queue jobs. It turns readable if that gives up."""
        with batches.locked(self.root):
            self._catch_up()
        has_work = True
        if early_client is not None and not self._unfinished:
            has_work = self._await_wake(early_client)
        while has_work:
            self._listen()
            has_work = not self._has_retired and self._schedule()
        for node in self.crew.connections:
            self.crew.tell(node, Quit())

    def _await_wake(self, client: int) -> bool:
        """Whether it came. Until then a new batch is left alone, since its secrets and nodes come with that call."""
        while not (self.nodes or self._has_retired or process_runner.readable(client)):
            self._listen(client)
        return bool(self.nodes)

    def _listen(self, *interrupting: int) -> None:
        """Deal with what comes within a round."""
        sources: list[socket.socket | int] = [self.listener, *self.crew.connections.values(), *interrupting]
        for source in select.select(sources, [], [], _ROUND)[0]:
            with contextlib.suppress(OSError):  # The worker says it again when it next joins.
                if source is self.listener:
                    self._accept()
                elif isinstance(source, socket.socket):
                    self._hear(source)

    def _accept(self) -> None:
        connection = self.listener.accept()[0]
        purpose = peers.purpose_of(connection, self.contact, dict)
        call = messages.understood(purpose, messages.Call)
        if isinstance(call, Join):
            self._join(call, connection)
            return
        with connection:
            if isinstance(call, Wake):
                messages.tell(connection, self._wake(call))
            elif "key" in purpose:
                peers.share_key(self.root, connection)
            elif "files" in purpose:
                process_runner.detach(lambda: exchange.serve(self.root, connection), [connection.fileno()], os.devnull)

    def _wake(self, call: Wake) -> messages.Answer:
        if call.is_public and not self.is_public:
            self._has_retired = True
            return Retired(self.secrets)
        self.secrets.update(call.secrets)
        self.nodes = call.nodes
        self.gatherer.forget_absences()
        with batches.locked(self.root):
            self._catch_up()
            for run in self.runs:
                if run.first not in self.nodes:
                    gone = LOST._replace(reason=f"{run.first} was taken out of the cluster before the job had ended.")
                    run.batch.note(Ended(run.job, gone.as_state(time.time())))
            self._catch_up()
        useful = {"node0", *self._useful_nodes()}
        wanted = [node for node in call.running if node in useful and node not in self.crew.sizes]
        self.crew.expect(wanted)
        self._schedule()
        return Woken(wanted)

    def _useful_nodes(self) -> set[str]:
        """Those that run a job, or that a waiting one could use or takes outputs from."""
        useful = {node for run in self.runs for node in run.booking.nodes}
        for batch in self._unfinished:
            journal = batch.journal
            if not journal.waiting or rules.hold(journal):
                continue
            pinned = booking.pinned_nodes(journal.about)
            useful.update(pinned if len(pinned) == journal.about["needs"]["nodes"] else [*self.nodes, *self.crew.sizes])
            useful.update(self.gatherer.parent(source["job"])[1] for source in journal.job_inputs.values())
        return useful

    def _join(self, call: Join, connection: socket.socket) -> None:
        self.crew.join(call.node, connection)
        self.crew.update(call.node, call.size, call.paused)
        for run in self.runs:
            if call.node in run.booking.nodes:
                run.ask(call.node)
        self.recaller.ask(call.node, self._unfinished)

    def _adopt(self, node: str, answer: Recalled) -> None:
        """Follow the jobs that the scheduler of a lost node has started."""
        with batches.locked(self.root):
            self._catch_up()
            adopted = self.recaller.hear(node, answer, self._unfinished)
            self._catch_up()
        for run in self.runs:
            if run.job in adopted:
                for each in self.crew.connections.keys() & run.booking.nodes:
                    run.ask(each)

    def _hear(self, source: socket.socket) -> None:
        node = self.crew.node_of(source)
        if node is None:
            return
        report = messages.hear(source, messages.Report)
        if report is None:
            self.crew.drop(node)
        elif isinstance(report, Availability):
            self.crew.update(node, report.size, report.paused)
        elif isinstance(report, Recalled):
            self._adopt(node, report)
        elif isinstance(report, HandedOver):
            with batches.locked(self.root):
                self.gatherer.hear(report)
        elif (run := self.runs.find(report.job, report.queued)) and node in run.booking.nodes:
            with batches.locked(self.root):
                run.hear(node, report, self._secrets_of(run.batch))
            if isinstance(report, Taken):
                self.runs.introduce(run, node)
            elif isinstance(report, (Progress, Over)) and report.curve:
                self.runs.stop_laggards(run.batch)

    def _secrets_of(self, batch: BatchFile) -> Secrets | None:
        """None if it needs some that are not at hand."""
        return self.secrets.get(batch.name, None if batch.journal.needs_secrets else Secrets())

    def _catch_up(self) -> None:
        """Take in what clients and workers have added to the queue. The caller holds its lock."""
        self.queue.catch_up()
        for name, origin in self.queue.requeue_lost(time.time()).items():
            if origin in self.secrets:
                self.secrets[name] = self.secrets[origin]
        settled = self.queue.tidy(time.time())
        self._unfinished = self.queue.unfinished()
        self.crew.is_spot = any(each.journal.about.get("spot") for each in self._unfinished)
        self.runs.catch_up(self._unfinished)
        held = [each for each in self._unfinished if not each.journal.running and rules.hold(each.journal)]
        settled += [each for each in held if each.name not in self._held]
        self._held = {each.name for each in held}
        sweeps = {each.journal.about.get("sweep") for each in self._unfinished if each.name not in self._held}
        for batch in settled:
            self.secrets.pop(batch.name, None)
            if batch.journal.about.get("sweep") not in {None, *sweeps}:
                sweeps.add(batch.journal.about["sweep"])
                sweep_news.announce(self.queue, batch.journal.about)

    def _schedule(self) -> bool:
        """Start what can be. Returns whether there is reason to go on."""
        plan = Plan(self.gatherer, self.crew, set(self.secrets), self.nodes)
        with contextlib.suppress(OSError), batches.locked(self.root):  # On a full disk, it is tried again.
            for run in self.runs:
                run.settle()
            self._catch_up()
            if not batches.is_paused(self.root):
                for batch in self._unfinished:
                    if batch.journal.waiting:
                        plan.look_at(batch)
                if not (self.crew.is_gathering or self.recaller.is_waiting(self._unfinished) or self._awaits_store()):
                    self._start(plan)
            self._catch_up()
        waiting = [each for each in self._unfinished if each.journal.waiting and each.name in plan.obstacles]
        under_way = [each for each in waiting if plan.is_under_way(each.name)]
        self._publish(plan, waiting)
        if self.crew.is_spot:  # Any node may have to be replaced.
            self._advertise([*under_way, *(run.batch for run in self.runs)])
        else:
            self._advertise(
                [each for each in under_way if each.name in plan.wishes and is_concurrent(each.journal.about)]
            )
        is_at_rest = not (under_way or self.runs.heard())
        held_jobs.report(self.root, ((each.journal, plan.obstacles[each.name]) for each in waiting), is_at_rest)
        self._keep_awake(bool(under_way))
        return bool(under_way or self.runs.heard() or self.crew.is_open)

    def _awaits_store(self) -> bool:
        """Whether the store lacks the new turn of a lost job. The next first node would give the job another."""
        turns = {each.name for each in self._unfinished if each.batch.get("follows_loss") and each.journal.waiting}
        return bool(turns and turns - batches.mirrored_sizes(self.root).keys())

    def _start(self, plan: Plan) -> None:
        sizes, due = self.crew.sizes, [each for each in self._unfinished if each.name in plan.wishes]
        booked = [claim for run in self.runs.taking_room() for claim in run.booking.claims]
        started = booking.decide(sizes, booked, itertools.chain.from_iterable(plan.wishes[each.name] for each in due))
        for batch in due:
            for wish in plan.wishes[batch.name]:
                if claims := started.get(wish.job):
                    shares = [booking.share_of_node(claim, sizes) for claim in claims]
                    self.runs.begin(batch, wish.job, claims, shares, self.secrets.get(batch.name, {}))

    def _publish(self, plan: Plan, waiting: list[BatchFile]) -> None:
        ahead = next((run.job for run in self.runs.taking_room()), None)
        status = Status(obstacles={}, behind={})
        for batch in waiting:
            if obstacle := plan.obstacles[batch.name]:
                status["obstacles"][batch.name] = obstacle
            elif ahead:
                status["behind"][batch.name] = ahead
        if status != self._status:
            with contextlib.suppress(OSError):
                disk.write_json(batches.folder(self.root) / "status.json", status, lasting=False)
                self._status = status

    def _advertise(self, wanting_room: list[BatchFile]) -> None:
        """Leave word for the guard, which tells new nodes through the store."""
        path = batches.vacancy_file(self.root)
        if bool(wanting_room) == self._has_vacancy:
            return
        with contextlib.suppress(OSError):
            if wanting_room:
                cluster = wanting_room[0].journal.about["cluster"]
                vacancy = Vacancy(protocol=messages.PROTOCOL, cluster=cluster, scheduler=self.contact)
                disk.write_json(path, vacancy, lasting=False)
            else:
                disk.remove(path)
            self._has_vacancy = bool(wanting_room)

    def _keep_awake(self, jobs_wait: bool) -> None:
        """While jobs run, the nodes that the rest of the queue needs are not idle. A node's own job can still hang."""
        if time.monotonic() < self._next_reminder:
            return
        self._next_reminder = time.monotonic() + _ROUND / 2
        running = self.runs.heard()
        needed = set()
        if running and jobs_wait:
            needed = {"node0", *self._useful_nodes()}
        if any("stop_early" in run.batch.journal.about for run in running):
            needed.add("node0")
        for node in needed.difference(*(run.booking.nodes for run in running)):
            self.crew.tell(node, StayAwake())
