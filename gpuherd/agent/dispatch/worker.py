"""A node's worker: it starts the jobs that the scheduler gives it, each at most once, and says how they end."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import select
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path

from ..environments import builds  # noqa: F401  Every job's set-up then finds it loaded.
from ..guard import on_host
from ..jobs import batches, heartbeat, job_folder, log_tail, neighbours, queue, results
from ..jobs.job_folder import JobFolder
from ..protocol import kinds
from ..protocol.advice import fab
from ..protocol.batches import Seat
from ..protocol.early_stopping import Reports
from ..protocol.errors import HerdError, explain
from ..protocol.records import FINAL, Contact, JobRequest, Outcome, Secrets
from ..protocol.store_records import STORING
from ..runner import handover, peers, supervisor
from ..system import disk, process_runner
from ..system.gpus import Gpu
from . import messages
from .cards import Cards
from .messages import (
    Availability,
    Beside,
    HandedOver,
    HandOver,
    Join,
    Missing,
    Over,
    Progress,
    Quit,
    Recall,
    Recalled,
    Start,
    StayAwake,
    Stop,
    Storing,
    Taken,
    Watch,
)

_ROUND = 0.25
_PATIENCE = 10.0
"""Seconds for which a scheduler that has gone is tried again."""
_MOST_STORING = 32
"""Jobs that have given up their room and wait for the store. Any more keep it, so the queue cannot outrun the store."""
_CURVE = "curve.json"
_CLEANED = Outcome(
    "interrupted",
    reason="What the job had saved was no longer on the node when its turn came.",
    remedy=f"To go on from the store's copy: {fab('resume')}",
    cause="lost",
)


@dataclass
class _Watched:
    """A job whose end has yet to be reported."""

    queued: float
    contact: Contact = field(default_factory=Contact)
    ended: int | None = None
    """A descriptor that turns readable when its supervisor gives up its room, if this worker started that."""
    reports: int = 0
    """Of its curve, when that was last passed on."""
    is_storing: bool = False
    """The scheduler has been told that it only waits for the store."""


class Worker:
    def __init__(self, root: Path, seat: Seat, contact: Contact) -> None:
        self.root, self.seat, self.contact = root, seat, contact
        self.is_first = seat["node"] == "node0"
        self.cards = Cards(root, seat["cluster"], seat["machine"])
        self.watched: dict[str, _Watched] = {}
        self.deferred: list[Start] = []
        """Orders for jobs whose last attempt is still ending here."""
        self.handing: dict[int, tuple[int, HandOver]] = {}
        """The processes that send outputs to the first node, by the pipe that each answers on."""
        self._began = time.time()

    def run(self) -> None:
        heard = time.monotonic()
        while time.monotonic() < heard + _PATIENCE and self._is_current():
            self._told = self._availability()
            join = Join(self.seat["node"], self._told.size, self._told.paused)
            try:
                self.scheduler = peers.dial(self.contact, kinds.encode(join))[0]
            except (HerdError, OSError):
                time.sleep(0.2)
                continue
            with self.scheduler:
                if self._serve(self.scheduler):
                    return
            heard = time.monotonic()

    def _is_current(self) -> bool:
        """False once a client has named another scheduler, whose worker is waiting for this one to make way."""
        return disk.read_json(batches.contact_file(self.root)) == self.contact

    def _serve(self, scheduler: socket.socket) -> bool:
        """Whether its work is over, and not just the connection."""
        self.deferred, next_round = [], time.monotonic() + _ROUND
        while True:
            endings = {each.ended: name for name, each in self.watched.items() if each.ended is not None}
            for source in select.select([scheduler.fileno(), *endings, *self.handing], [], [], _ROUND)[0]:
                if source in endings:
                    self._on_exit(endings[source])
                elif source in self.handing:
                    self._on_handed_over(source)
                else:
                    order = messages.hear(scheduler, messages.Order)
                    if order is None or isinstance(order, Quit):
                        return order is not None
                    self._obey(order)
                    break  # It may have closed one of the others.
            if time.monotonic() > next_round:
                next_round = time.monotonic() + _ROUND
                if not self._is_current():
                    return True
                self._make_round()

    def _tell(self, report: messages.Report) -> None:
        messages.tell(self.scheduler, report)

    def _make_round(self) -> None:
        for name, watched in list(self.watched.items()):
            if watched.ended is None:
                self._look_at(name)
            else:
                self._pass_curve_on(JobFolder(self.root, name), watched)
        deferred, self.deferred = self.deferred, []
        for order in deferred:
            self._start(order)
        self._tell_availability()
        if self.watched and not self._told.paused:
            self._ensure_guard()

    def _ensure_guard(self) -> None:
        """A host's guard is on duty only while there are jobs."""
        if self.seat["limits"]:
            on_host.ensure(self.root, self.seat["node"])

    def _availability(self, fresh: bool = False) -> Availability:
        with self.cards.booking():
            return Availability(self.cards.size(fresh), batches.is_paused(self.root))

    def _tell_availability(self, now: Availability | None = None) -> None:
        now = now or self._availability()
        if now != self._told:
            self._told = now
            self._tell(now)

    def _obey(self, order: messages.Order) -> None:
        if isinstance(order, Start):
            self._start(order)
        elif isinstance(order, Watch):
            self._acknowledge(JobFolder(self.root, order.job), order.queued)
        elif isinstance(order, Recall):
            self._tell(Recalled(self._started(order.turns)))
        elif isinstance(order, Beside):
            neighbours.note(JobFolder(self.root, order.job), [order.other])
        elif isinstance(order, HandOver):
            self._hand_over(order)
        elif isinstance(order, StayAwake):
            disk.mark_busy(self.root)
        elif isinstance(order, Stop):
            job, outcome = JobFolder(self.root, order.job), order.outcome
            if job.id in self.watched and not self.watched[job.id].is_storing and not job.stop_request():
                with contextlib.suppress(OSError):
                    job.ask_to_stop(outcome.state, f"{outcome.reason} {outcome.remedy}".strip(), cause=outcome.cause)

    def _has(self, job: JobFolder, queued: float) -> bool:
        """Whether the job has been started here in this turn, or in a later one."""
        try:
            state = job.state()
            if state.get("cause") == "lost" and not (state["attempts"] or (job.folder / "supervisor.log").exists()):
                disk.remove(job.folder)  # A worker was killed while it started the job.
            return job.request["about"].get("queued", 0) >= queued
        except HerdError as error:
            return error.code != "not-on-node"  # A damaged job may well have run.

    def _started(self, turns: dict[str, float]) -> list[JobRequest]:
        found = []
        for name, queued in turns.items():
            job = JobFolder(self.root, name)
            if job.queued == queued:
                with contextlib.suppress(HerdError):
                    found.append(job.request)
        return found

    def _acknowledge(self, job: JobFolder, queued: float) -> None:
        watched = self.watched.get(job.id)
        if watched and watched.queued == queued:
            self._tell(Taken(job.id, queued, watched.contact))
            if watched.is_storing:
                self._tell(Storing(job.id, queued))
        elif not self._has(job, queued):
            self._tell(Missing(job.id, queued))
        elif (job.queued or queued) > queued:  # It has been resumed since, and that has the folder now.
            self._tell(Over(job.id, queued, job_folder.LOST.as_state(time.time())))
        else:
            self.watched[job.id] = _Watched(queued)
            self._tell(Taken(job.id, queued, {}))
            self._look_at(job.id)

    def _start(self, order: Start) -> None:
        about = order.request["about"]
        job, queued = JobFolder(self.root, about["id"]), about["queued"]
        if job.id in self.watched and self.watched[job.id].queued != queued:
            self._look_at(job.id)
        try:
            with batches.starting(self.root):
                if self._has(job, queued):
                    refusal = None
                elif job.id in self.watched or job.state().get("state", "unknown") not in FINAL:
                    self.deferred.append(order)
                    return
                else:
                    refusal = self._start_supervisor(job, order)
        except (HerdError, OSError) as error:
            why = explain(error)
            refusal = Outcome("failed", 1, why.cause, why.remedy, self.seat["node"], cause=why.code)
        if refusal:
            self._tell(Over(job.id, queued, refusal.as_state(time.time())))
        else:
            self._acknowledge(job, queued)
            self._ensure_guard()

    def _start_supervisor(self, job: JobFolder, order: Start) -> Outcome | None:
        """Returns why the job has to end instead. A first node can also just not take it, and then it waits again."""
        request, about = order.request, order.request["about"]
        if order.is_resumed and not job.has_its_files():
            return _CLEANED
        if not self._can_pay():
            (batches.folder(self.root) / "paused").touch()
        by_number = isinstance(about["needs"]["gpus"], list)
        with self.cards.booking():
            now = Availability(self.cards.size(fresh=bool(order.cards)), batches.is_paused(self.root))
            self._tell_availability(now)
            if now.paused and request["rank"]:
                return Outcome("interrupted", reason="The node is being stopped.", cause="shutdown")
            is_busy = not by_number and any(card in order.cards for card, _ in now.size.busy)
            if now.paused or (is_busy and not request["rank"]):
                return None
            cards, locks = self.cards.take(order.cards, by_number)
        ended, alive = os.pipe()
        with contextlib.ExitStack() as handed_on:
            handed_on.callback(os.close, alive)
            for lock in locks:
                handed_on.enter_context(lock)
            private: Secrets = {**order.private, "head": {} if self.is_first else self.contact}
            try:
                contact = supervisor.start(
                    self.root,
                    self._for_here(job, request, cards),
                    private,
                    keep=[alive, *(lock.fileno() for lock in locks)],
                    warnings=self.cards.warnings(cards, about["needs"]["gpus"]),
                )
            except BaseException:
                os.close(ended)
                raise
        self.watched[job.id] = _Watched(about["queued"], contact, ended)
        return None

    def _can_pay(self) -> bool:
        """Whether a job that starts now gets to do anything before the cap stops it."""
        if self.seat["limits"]:
            return on_host.can_pay(self.root)
        beat = heartbeat.read(self.root)
        return not beat.is_fresh or time.monotonic() < beat.stop_at

    def _for_here(self, job: JobFolder, request: JobRequest, cards: list[Gpu]) -> JobRequest:
        """The request with its cards, and a folder that no running job is in."""
        storing = {name for name, each in self.watched.items() if each.is_storing}
        taken = {each["checkout"] for each in queue.requests(self.root) if each["about"]["id"] not in storing}
        base = request["checkout"].partition(".")[0]
        choices = itertools.chain([request["checkout"], base], (f"{base}.{slot}" for slot in itertools.count(1)))
        checkout = next(name for name in choices if name not in taken)
        if job.queued is not None and (left := results.checkout_of(job)) and (lock := disk.try_lock(left.lock)):
            with lock:  # What a killed attempt wrote.
                left.harvest()
        address = request["address"] if request["rank"] else self.seat["address"] or self.scheduler.getsockname()[0]
        return {**request, "checkout": checkout, "cards": list(cards), "address": address}

    def _on_exit(self, name: str) -> None:
        self._stop_listening(self.watched[name])
        self._look_at(name)

    def _stop_listening(self, watched: _Watched) -> None:
        if watched.ended is not None:
            os.close(watched.ended)
            watched.ended = None

    def _look_at(self, name: str) -> None:
        job, watched = JobFolder(self.root, name), self.watched[name]
        if end := self._end_of(job, watched):
            del self.watched[name]
            self._tell(end)

    def _free_room(self, job: JobFolder, watched: _Watched) -> None:
        if not watched.is_storing and sum(each.is_storing for each in self.watched.values()) < _MOST_STORING:
            watched.is_storing = True
            self.cards.look_again()
            self._tell_availability()
            self._tell(Storing(job.id, watched.queued))

    def _end_of(self, job: JobFolder, watched: _Watched) -> Over | None:
        """None if the job is still under way. Then what is new of its curve is passed on."""
        state = job.state()
        if state.get("state", "unknown") not in FINAL:
            self._pass_curve_on(job, watched)
            if state.get("phase") == STORING:
                self._free_room(job, watched)
            return None
        self._stop_listening(watched)
        state = state or job_folder.LOST.as_state(time.time())
        if state.get("cause") == "unguarded" and (state["ended"] or 0) > self._began:
            batches.pause(self.root)  # Or job after job would end so.
        self.cards.look_again()
        self._tell_availability()
        self._ensure_guard()  # It tells the hook.
        last_line = log_tail.last_line(job.folder) if state["state"] == "failed" else ""
        return Over(job.id, watched.queued, state, last_line, disk.read_record(job.folder / _CURVE, Reports) or None)

    def _pass_curve_on(self, job: JobFolder, watched: _Watched) -> None:
        curve = disk.read_record(job.folder / _CURVE, Reports)
        if curve and curve["reports"] != watched.reports:
            watched.reports = curve["reports"]
            self._tell(Progress(job.id, watched.queued, curve))

    def _hand_over(self, order: HandOver) -> None:
        """In a process of its own, since outputs can be large."""
        answer, pipe = os.pipe()

        def send() -> None:
            report = HandedOver(order.batch, order.name, order.parent_queued)
            try:
                first_node = None if self.is_first else self.contact
                report.source = handover.give(self.root, order.name, order.source, order.parent_queued, first_node)
            except peers.PeerUnreachable:
                return
            except (HerdError, OSError) as error:
                why = explain(error)
                report.failure = Outcome("failed", 1, why.cause, why.remedy, cause=why.code)
            os.write(pipe, json.dumps(kinds.encode(report)).encode())

        self.handing[answer] = process_runner.fork(send, [pipe]), order
        os.close(pipe)

    def _on_handed_over(self, answer: int) -> None:
        pid, order = self.handing.pop(answer)
        with open(answer, "rb") as pipe:
            said = pipe.read()
        os.waitpid(pid, 0)
        report = messages.understood(json.loads(said), messages.Report) if said else None
        self._tell(report or HandedOver(order.batch, order.name, order.parent_queued))
