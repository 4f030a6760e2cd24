"""Our own dispatcher as an `Executor`, for the nodes of every backend but Slurm."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Collection, ContextManager

from ..jobs import batches, job_folder
from ..jobs.executor import Executor, Nap
from ..jobs.job_folder import JobFolder
from ..protocol.batches import Admission, Enqueuing, KnownJobs, Seat, is_stalled
from ..protocol.records import FINAL, JobRecord, JobRequest, Outcome
from ..queue.booking import NodeSize
from .ended_records import every_record

if TYPE_CHECKING:
    from .lasting_queue import LastingQueue

_MANY = 500
"""Jobs, of which it is quicker to go through all."""
_DELIVERY_SECONDS = 35
"""For which a job that has been given nodes may be on its way to them."""


class Dispatch(Executor):
    def __init__(self, root: Path, nap: Nap) -> None:
        self.root, self.nap = root, nap
        self._queue: LastingQueue | None = None

    @property
    def queue(self) -> LastingQueue:
        from .lasting_queue import LastingQueue  # Only the first node pays for loading it.

        if self._queue is None:
            self._queue = LastingQueue(self.root)
        else:
            self._queue.catch_up()
        return self._queue

    def size(self, machine: str, with_cards: bool) -> NodeSize:
        from .cards import measure

        return measure(machine, with_cards)

    def expecting_jobs(self, seat: Seat) -> ContextManager[object]:
        from . import daemons

        if batches.is_paused(self.root) or self.queue.unfinished():  # A scheduler would set other jobs going.
            return super().expecting_jobs(seat)
        return daemons.started_early(self.root, seat)

    def enqueue(self, order: Enqueuing) -> Admission:
        from ..guard import on_host
        from . import daemons, older_release
        from .messages import Wake

        queue, seat, secrets = self.queue, order["seat"], dict(order["secrets"])
        admission = Admission(refused=[], wanted=[], scheduler={})
        if not order["batches"] and not queue.unfinished():
            return admission
        older_release.check(self.root)
        if seat["limits"]:
            on_host.set_limits(self.root, seat["limits"])
            on_host.check_budget(self.root)
        for batch, private in order["batches"]:
            name, refused = queue.add(batch)
            admission["refused"] += refused
            if name:
                secrets[name] = private
        wake = Wake(secrets, order["nodes"], order["running"], is_public=bool(seat["address"]))
        admission["scheduler"], wanted = daemons.wake_scheduler(self.root, seat, wake)
        admission["wanted"] = [node for node in wanted if node != seat["node"]]
        return admission

    def unfinished(self) -> dict[str, JobRequest]:
        return {each.name: each.batch["request"] for each in self.queue.unfinished()}

    def jobs(self, ids: Collection[str] | None) -> KnownJobs:
        if not (batches.folder(self.root) / "lock").exists():  # The queue is on another node.
            return {"records": self._records(ids), "queued": []}
        queue = self.queue
        turns = {job: queue.turns[job] for job in queue.turns.keys() & ids} if ids is not None else dict(queue.turns)
        under_way = [job for job, turn in turns.items() if not queue.has_finished(turn.batch)]
        queued = queue.records(under_way)  # Before the folders, so that no job slips between the two.
        records = self._records(ids)
        led_here = {job["id"]: job.get("queued") for job in records if job["nodes"][:1] == ["node0"]}
        elsewhere = {job for job, turn in turns.items() if led_here.get(job) != turn.queued}
        queued += queue.records(elsewhere.difference(under_way))
        return {"records": records, "queued": [job for job in queued if job["id"] in elsewhere]}

    def _records(self, ids: Collection[str] | None) -> list[JobRecord]:
        if ids is not None and len(ids) < _MANY:
            return job_folder.records(self.root, ids)
        return [job for job in every_record(self.root) if ids is None or job["id"] in ids]

    def request(self, job: str) -> JobRequest | None:
        batch = self.queue.latest(job)
        if batch is None or batch.batch.get("lacks"):  # A client would take the files of the request to be here.
            return None
        return batch.journal.request_to_resume(job)

    def await_start(self, job: str, wait: bool, tell: Callable[[JobRecord], None]) -> JobRecord | None:
        began, told = time.monotonic(), None
        while True:
            found = next(iter(self.queue.records([job])), None)
            if not (found and wait and found["state"] == "queued") or is_stalled(found):
                return found
            waited, news = time.monotonic() - began, (found["reason"], found.get("behind"))
            if any(news) and news != told:
                told = news
                tell(found)
            self.nap(min(0.5, 0.002 + waited / 20))

    def withdraw(self, ids: Collection[str], outcome: Outcome) -> None:
        patience = time.monotonic() + _DELIVERY_SECONDS
        while self.queue.withdraw(ids, outcome, time.time()):
            if time.monotonic() > patience or not self.queue.has_scheduler():
                return
            self.nap(0.02)

    def cancel(self, ids: Collection[str], outcome: Outcome) -> list[int]:
        found = job_folder.every(self.root, ids)
        for job in found:
            if job.state()["state"] not in FINAL:
                job.ask_to_stop(outcome.state, outcome.reason)
        while any(job.state()["state"] not in FINAL for job in found):
            self.nap(0.05)
        with batches.starting(self.root):  # Another client may have resumed one, and those processes are not leftovers.
            ended = [job for job in found if job.state()["state"] in FINAL]
            return [process.pid for job in ended for process in job.kill()]

    def folder(self, job: str, node: str) -> JobFolder:
        return JobFolder(self.root, job)
