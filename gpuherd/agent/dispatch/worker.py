"""A node's worker: it starts the jobs that the scheduler gives it, each at most once, and says how they end."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import socket
import time
from pathlib import Path
from typing import TypedDict

from ..environments import builds  # noqa: F401  Every job's set-up then finds it loaded.
from ..guard import on_host
from ..jobs import batches, job_folder, neighbours, queue, results
from ..jobs.job_folder import Job
from ..protocol.batches import STOPPED_EARLY
from ..protocol.booking import NodeSize
from ..protocol.early_stopping import Curve
from ..protocol.errors import HerdError, explain
from ..protocol.records import FINAL, Contact, JobRequest, JobState, Outcome, decode
from ..runner import peers, supervisor
from ..system import disk, gpus
from ..telemetry import sweep_curve
from .messages import Order, Report

_TICK, _ROUND = 0.02, 0.25
_PATIENCE = 10.0
"""Seconds for which a scheduler that has gone is tried again."""


class Place(TypedDict):
    node: str
    machine: str
    address: str


def measure(machine: str, cards: list[gpus.Gpu]) -> NodeSize:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return NodeSize(machine, [card.number for card in cards], len(os.sched_getaffinity(0)), memory)


class Worker:
    def __init__(self, root: Path, place: Place, contact: Contact, starts_guard: bool) -> None:
        self.root, self.place, self.contact, self.starts_guard = root, place, contact, starts_guard
        self.latest = batches.contact_file(root)
        self.cards: dict[int, gpus.Gpu] = {}
        with contextlib.suppress(HerdError):  # With a broken driver it still takes jobs that need no card.
            self.cards = {card.number: card for card in gpus.available()}
        self.size, self.began = measure(place["machine"], list(self.cards.values())), time.time()
        self.watched: dict[str, object] = {}
        """The jobs whose end has yet to be reported, each with the curve that last was."""

    def run(self) -> None:
        heard = time.monotonic()
        while time.monotonic() < heard + _PATIENCE and disk.read_json(self.latest) == self.contact:
            try:
                self.scheduler = peers.dial(self.contact, Report(join=self.place["node"], size=self.size))[0]
            except (HerdError, OSError):
                time.sleep(0.2)
                continue
            with self.scheduler:
                if self._serve(self.scheduler):
                    return
            heard = time.monotonic()

    def _serve(self, scheduler: socket.socket) -> bool:
        """Whether its work is over, and not just the connection."""
        self.watched, self.paused, due = {}, False, 0.0
        while True:
            if select.select([scheduler], [], [], _TICK if self.watched else _ROUND)[0]:
                order = peers.listen_to(scheduler, Order)
                if order is None or "quit" in order:
                    return order is not None
                self._obey(order)
            ticketed = {ticket.partition("_")[2] for ticket in job_folder.tickets(self.root)}
            for name in self.watched.keys() - ticketed:
                self._look_at(Job(self.root, name))
            if time.monotonic() > due:
                due = time.monotonic() + _ROUND
                if disk.read_json(self.latest) != self.contact:
                    return True
                self._make_round()

    def _make_round(self) -> None:
        self._say_if_paused()
        for name in list(self.watched):
            self._look_at(Job(self.root, name))
        if self.watched and self.starts_guard and not self.paused:
            on_host.ensure(self.root, self.place["node"])

    def _say_if_paused(self) -> None:
        if self.paused != batches.is_paused(self.root):
            self.paused = not self.paused
            peers.tell(self.scheduler, Report(paused=self.paused))

    def _obey(self, order: Order) -> None:
        if "start" in order:
            self._start(order)
        for name, queued in order.get("watch", {}).items():
            self._acknowledge(Job(self.root, name), queued, {})
        for name, others in order.get("beside", {}).items():
            neighbours.note(Job(self.root, name), others)
        if order.get("stop") in self.watched and not (job := Job(self.root, order["stop"])).stop_request():
            with contextlib.suppress(OSError):
                job.ask_to_stop("cancelled", order["reason"], cause=STOPPED_EARLY)
        if "needed" in order:
            disk.mark_busy(self.root)

    def _has(self, job: Job, queued: float) -> bool:
        try:
            state = job.state()
            if state.get("cause") == "lost" and not (state["attempts"] or (job.folder / "supervisor.log").exists()):
                disk.remove(job.folder)  # A worker was killed while it started the job.
            return job.request["about"].get("queued") == queued
        except HerdError as error:
            return error.code != "not-on-node"  # A damaged job may well have run.

    def _acknowledge(self, job: Job, queued: float, contact: Contact) -> None:
        if self._has(job, queued):
            self.watched[job.id] = None
            peers.tell(self.scheduler, Report(job=job.id, state={"state": "running"}, contact=contact))
        else:
            peers.tell(self.scheduler, Report(job=job.id, state={}))

    def _start(self, order: Order) -> None:
        about, contact = order["start"]["about"], Contact()
        job = Job(self.root, about["id"])
        try:
            with disk.locked(batches.folder(self.root) / "start.lock"):
                self._say_if_paused()
                if not self.paused and not self._has(job, about["queued"]):
                    contact = supervisor.submit(self.root, self._for_here(job, order), order["private"])
        except (HerdError, OSError) as error:
            why = explain(error)
            failure = Outcome("failed", 1, why.cause, why.remedy, self.place["node"], cause=why.code)
            state = decode(JobState, {**failure._asdict(), "ended": time.time()})
            peers.tell(self.scheduler, Report(job=job.id, state=state))
            return
        self._acknowledge(job, about["queued"], contact)

    def _for_here(self, job: Job, order: Order) -> JobRequest:
        """The request with its cards, and a folder that no running job is in."""
        request = order["start"]
        base, taken = request["checkout"].partition(".")[0], {each["checkout"] for each in queue.booked(self.root)}
        choices = itertools.chain([request["checkout"], base], (f"{base}.{slot}" for slot in itertools.count(1)))
        checkout = next(name for name in choices if name not in taken)
        if job.folder.exists() and (left := results.checkout_of(job)) and (lock := disk.try_lock(left.lock)):
            with lock:  # What a killed attempt wrote.
                left.harvest()
        cards = [self.cards[number] for number in order["cards"]]
        address = request["address"] if request["rank"] else self.place["address"]
        return {**request, "checkout": checkout, "cards": list(cards), "address": address}

    def _look_at(self, job: Job) -> None:
        state, report = job.state(), Report(job=job.id)
        if curve := disk.read_record(job.folder / sweep_curve.FILE_NAME, Curve):
            report["curve"] = curve
        if state.get("state", "unknown") in FINAL:
            del self.watched[job.id]
            stopped = state.get("state") == "interrupted" and (job.stop_request() or state["cause"] == "unguarded")
            if stopped and (state["ended"] or 0) > self.began and not self.starts_guard:
                batches.pause(self.root)  # A guard of the first release does not, and would end job after job.
                self._say_if_paused()
            report["state"] = state
            if state.get("state") == "failed":
                report["last_line"] = _last_line(job)
            peers.tell(self.scheduler, report)
        elif curve and self.watched[job.id] != curve["reports"]:
            self.watched[job.id] = curve["reports"]
            peers.tell(self.scheduler, report)


def _last_line(job: Job) -> str:
    for name in reversed(results.LOGS):
        with contextlib.suppress(OSError, IndexError):
            return results.tail(job.folder / name).decode(errors="replace").strip().splitlines()[-1][:200]
    return ""
