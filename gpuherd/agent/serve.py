"""The client's counterpart: it answers requests on standard input and output until the connection ends."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Callable, Mapping

from .files.blobs import Blobs
from .jobs import batches, job_folder, log_tail, queue, results
from .jobs.job_folder import Job
from .protocol import frames, manifest
from .protocol.batches import STALLED, Batch, KnownJobs, request_of
from .protocol.booking import NodeSize
from .protocol.errors import HerdError, UsageError, explain
from .protocol.frames import Message
from .protocol.records import (
    FINAL,
    BuildRequest,
    Contact,
    GpuShare,
    JobRecord,
    JobRequest,
    JobState,
    LaunchPlan,
    Outcome,
    Secrets,
    decode,
)
from .protocol.replies import CleanReport, FileFrame, LogFrame, NodeFacts, ServiceRecord, Snapshot, Stamps
from .protocol.store_records import StoredFile
from .system import disk

if TYPE_CHECKING:
    from .dispatch.worker import Place


def main(work_dir: str, server: Callable[[Path, IO[bytes], IO[bytes]], Server] | None = None) -> None:
    # Nothing that is printed by accident may get among the frames.
    outgoing = os.fdopen(os.dup(1), "wb", buffering=1 << 16)
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError), outgoing:
        outgoing.write(b"\n" + frames.GREETING)
        try:
            (server or Server)(disk.open_root(work_dir), sys.stdin.buffer, outgoing).run()
        except (HerdError, OSError) as error:
            refusal = explain(error)
            frames.send(outgoing, {"error": refusal.cause, "remedy": refusal.remedy, "code": refusal.code})


REQUESTS = (
    *("offer", "submit", "follow", "cancel", "records", "request", "glance", "ledgers"),
    *("fetch", "holds", "restore", "has_workspace", "clean", "leave"),
    *("command", "build", "service", "start_service", "stop_services", "facts"),
    *("code", "tail", "shell", "stage", "take_inputs"),
    *("size", "enqueue", "waiting", "go_on", "attend", "pause", "withdraw", "await_start", "jobs", "queued_request"),
)


class Server:
    """Answers the `REQUESTS`, named in `do`. What a method returns comes back under `reply`, after other frames."""

    def __init__(self, root: Path, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self.root, self.incoming, self.outgoing = root, incoming, outgoing
        self.blobs = Blobs(root)
        self.payload, self._busy_until = b"", 0.0
        self.node = "node0"
        """Which of a job's nodes the request is about, where one agent answers for all."""

    def run(self) -> None:
        then: Any = None  # A request can carry the next one, which saves a round trip.
        while True:
            request, self.payload = frames.receive(self.incoming) if then is None else (then, b"")
            name, then = request.pop("do"), request.pop("then", None)
            self.node = request.pop("on", "node0")
            if name == "put":  # Unanswered, so that an upload never waits for a round trip.
                self.blobs.receive(self.incoming, request, self.payload)
                disk.mark_busy(self.root)
            elif name == "expect_job":  # Unanswered too. It loads while the client reads the workload's folder.
                from .runner import supervisor  # noqa: F401
            elif name in REQUESTS:
                self.blobs.sync()
                self._put({"reply": getattr(self, name)(*request.pop("arguments", ()), **request)})
                self.outgoing.flush()
            else:
                raise UsageError(f"The agent has no request {name!r}.")

    def _put(self, message: Mapping[str, object], payload: bytes = b"") -> None:
        frames.send(self.outgoing, message, payload)

    def _job(self, job: str) -> Job:
        return Job(self.root, job)

    def _nap(self, seconds: float) -> None:
        """Wait, unless the client goes.

        The client sends nothing while it waits, so anything to read means that it has gone.
        """
        self.outgoing.flush()
        if select.select([self.incoming], [], [], seconds)[0]:
            raise EOFError

    def offer(self) -> dict[str, int]:
        """Keep the manifest in the payload, and say which of its files are missing."""
        disk.mark_busy(self.root)
        self.blobs.add(self.payload)
        return self.blobs.missing(manifest.Manifest(self.payload))

    def submit(self, request: JobRequest, private: Secrets, limits: Message | None = None) -> Contact:
        """Queue a job, and start its supervisor.

        `limits` come with it where the node has no store to read them from.
        """
        from .runner.supervisor import submit

        disk.mark_busy(self.root)
        contact = submit(self.root, request, private)
        if limits:
            from .guard import on_host

            on_host.start(self.root, request["about"]["nodes"][request["rank"]], limits)
        return contact

    def size(self, machine: str, with_cards: bool) -> NodeSize | None:
        """What concurrent jobs can book here. None where that is not ours to decide."""
        from .dispatch.worker import measure
        from .system import gpus

        return measure(machine, gpus.available() if with_cards else [])

    def enqueue(self, batch: Batch, private: Secrets, nodes: list[str]) -> Contact:
        """Queue concurrent jobs. Returns what the workers of `nodes` need in order to `attend`, if they have to."""
        from .dispatch.daemons import wake_scheduler

        disk.mark_busy(self.root)
        name = batches.add(self.root, batch, list(queue.exclusive(self.root)))
        return wake_scheduler(self.root, batch["request"]["address"], nodes, {name: private})

    def waiting(self) -> dict[str, JobRequest]:
        """By name, the request of each batch that has unfinished jobs."""
        found = batches.every(self.root)
        return {each.name: each.batch["request"] for each in found if each.journal.waiting or each.journal.running}

    def go_on(self, address: str, nodes: list[str], private: dict[str, Secrets], release: list[str]) -> Contact:
        """As `enqueue`, for batches that are there. Those named in `release` are held no longer."""
        from .dispatch.daemons import wake_scheduler

        for name in release:
            with batches.locked(self.root):
                batches.BatchFile(self.root, name).note({"released": True})
        return wake_scheduler(self.root, address, nodes, private)

    def attend(self, place: Place, scheduler: Contact, limits: Message | None) -> None:
        from .dispatch.daemons import attend

        attend(self.root, place, scheduler, limits)

    def pause(self) -> None:
        batches.pause(self.root)

    def withdraw(self, ids: list[str], state: str, reason: str) -> list[str]:
        """End those that wait in the queue, and return them. The others then have a folder, for `cancel` to find."""
        outcome = Outcome(state, reason=reason, cause="requested")
        ended = batches.withdraw(self.root, set(ids), outcome, time.time())
        patience = time.monotonic() + 5
        while time.monotonic() < patience and any(
            job["state"] == "queued" for job in batches.records(self.root, set(ids))
        ):
            self._nap(0.05)
            ended += batches.withdraw(self.root, set(ids), outcome, time.time())
        return ended

    def await_start(self, job: str, to_start: bool) -> JobRecord | None:
        """The queue's record of a job; with `to_start`, once it has started, ended or stalled."""
        began, told = time.monotonic(), False
        while True:
            found = next(iter(batches.records(self.root, {job})), None)
            if not (found and to_start and found["state"] == "queued") or found["cause"] in STALLED:
                return found
            if not told and time.monotonic() > began + 1:
                told = True
                self._put(LogFrame(record=found))
            self._nap(min(0.5, 0.01 + (time.monotonic() - began) / 5))

    def queued_request(self, job: str) -> JobRequest | None:
        """The request with which a job was last put in the queue."""
        found = [each for each in batches.every(self.root) if job in each.journal.members]
        return request_of(found[-1].batch, found[-1].journal.members[job]) if found else None

    def jobs(self, ids: list[str] | None = None) -> KnownJobs:
        """All, or those with these ids."""
        wanted = None if ids is None else set(ids)
        queued = batches.records(self.root, wanted)  # First, so that no job slips between the two.
        records = [job.record() for job in job_folder.every(self.root, wanted)]
        here = {(job["id"], job.get("queued")) for job in records if job["nodes"][:1] == ["node0"]}
        return {"records": records, "queued": [job for job in queued if (job["id"], job["queued"]) not in here]}

    def ledgers(self) -> list[tuple[Message, float]]:
        from .guard.on_host import ledgers

        return ledgers(self.root)

    def holds(self, job: str) -> bool:
        from .store.restore import holds

        return holds(self._job(job))

    def restore(
        self, job: str, request: JobRequest, state: JobState, files: dict[str, StoredFile], addresses: dict[str, str]
    ) -> None:
        from .store.restore import restore

        restore(Job(self.root, job), request, state, files, addresses)

    def records(self) -> list[JobRecord]:
        return [job.record() for job in job_folder.every(self.root)]

    def glance(self, job: str) -> Snapshot:
        from .telemetry.snapshot import take

        return take(self._job(job))

    def request(self, job: str) -> JobRequest:
        return Job(self.root, job).request

    def follow(self, job: str, offsets: dict[str, int], to_end: bool, news_only: bool) -> JobRecord:
        """Send the logs named in `offsets` from there on, and the record whenever it changes.

        With `news_only`, what was logged before the job was last resumed is left out.
        """
        found = self._job(job)
        earlier = found.state().get("logged", {}) if news_only else {}
        offsets = {name: max(offset, earlier.get(name, 0)) for name, offset in offsets.items()}
        last, began = None, time.monotonic()
        quiet_since = began
        found.record()  # Refuses a job that is not here.
        while True:
            state = found.state()  # Read first: once it is final, the logs are complete.
            for name in offsets:
                with contextlib.suppress(FileNotFoundError), (found.folder / name).open("rb") as log:
                    left = os.fstat(log.fileno()).st_size - log.seek(offsets[name])
                    while left > 0:
                        data = log.read(frames.CHUNK)
                        offsets[name] += len(data)
                        self._put(LogFrame(log=name, to=offsets[name]), data)
                        left, quiet_since = (left - len(data) if data else 0), time.monotonic()
            if state["state"] in FINAL or not to_end:
                return decode(JobRecord, {**found.record(), **state})
            if state != last:
                self._put(LogFrame(record=found.record()))
                last, quiet_since = state, time.monotonic()
            now = time.monotonic()
            self._nap(min(0.25, 0.01 + (now - quiet_since) / 5, 0.002 + (now - began) / 30))

    def cancel(self, ids: list[str], state: str, reason: str) -> list[int]:
        """Stop the jobs, wait for their end, and return the ids of any processes that outlived it."""
        found = job_folder.every(self.root, set(ids))
        for job in reversed(found):  # The last first, so that none moves up the queue and starts.
            if job.state()["state"] not in FINAL:
                job.ask_to_stop(state, reason)
        while any(job.state()["state"] not in FINAL for job in found):
            self._nap(0.05)
        return [process.pid for job in found for process in job.kill()]

    def _show(self, log: str, data: bytes) -> None:
        self._put(LogFrame(log=log), data)
        self.outgoing.flush()

    def command(self, script: str, variables: dict[str, str]) -> int:
        from .runner import foreground

        return foreground.command(self.root, script, variables, self.incoming, self._show)

    def build(self, request: BuildRequest, private: Secrets, share: GpuShare | None = None) -> LaunchPlan:
        from .runner import foreground

        return foreground.build(self.root, request, private, self.incoming, self._show, share)

    def service(self, name: str) -> ServiceRecord:
        from .runner.services import Service

        return Service(self.root, name).record()

    def start_service(
        self, name: str, request: BuildRequest, private: Secrets, share: GpuShare | None = None, workload: str = ""
    ) -> ServiceRecord:
        from .runner import services

        plan = self.build(request, private, share)
        if name != "tensorboard":
            for path in services.seed_workspace(self.root, Path(plan["folder"]), workload):
                self._show(
                    "setup.txt", os.fsencode(f"Warning: {path} was edited on the node, so yours is not copied.\n")
                )
        variables = {**private.get("vars", {}), **plan["inputs"], **private["secrets"]}
        return services.Service(self.root, name).start(plan, variables)

    def stop_services(self, kind: str) -> int:
        from .runner import services

        found = [service for service in services.running(self.root) if service.name.startswith(kind)]
        for service in found:
            service.stop()
        return len(found)

    def facts(self) -> NodeFacts:
        from .facts import gather

        return gather(self.root)

    def clean(self, fetched: dict[str, Stamps], cache: bool, unfetched: bool) -> CleanReport:
        from .cleanup import clean

        return clean(self.root, fetched, cache, unfetched)

    def leave(self) -> list[str]:
        from .cleanup import leave

        return leave(self.root)

    def code(self, job: str) -> JobRequest:
        """Send the blobs of a job's code, each frame with its `digest`."""
        request = Job(self.root, job).request
        for digest in {
            request["code"],
            *(each.content for each in self.blobs.entries(request["code"]) if each.is_file),
        }:
            with open(self.blobs.path(digest), "rb") as file:
                for _ in range(0, os.fstat(file.fileno()).st_size or 1, frames.CHUNK):
                    self._put({"digest": digest}, file.read(frames.CHUNK))
        return request

    def tail(self, job: str, lines: int) -> int:
        """The offset of the last lines of a job's log."""
        with contextlib.suppress(FileNotFoundError), (self._job(job).folder / "log.txt").open("rb") as log:
            size = os.fstat(log.fileno()).st_size
            return log_tail.offset(size, lines, lambda start, length: os.pread(log.fileno(), length, start))
        return 0

    def shell(self, job: str, plan: LaunchPlan | None) -> str:
        from .runner.job_shell import prepare

        return prepare(Job(self.root, job), plan)

    def stage(self, job: str, files: dict[str, StoredFile], addresses: dict[str, str]) -> None:
        """Download a job's results from the store, for a `job:` input."""
        from .runner.handover import staged
        from .store.restore import download_files

        disk.remove(top := staged(self.root, job))
        download_files(self.root, {top / path: entry for path, entry in files.items()}, addresses)

    def take_inputs(self, files: dict[str, StoredFile], addresses: dict[str, str]) -> None:
        from .store.kept_inputs import take

        take(self.root, files, addresses)

    def has_workspace(self) -> bool:
        return (self.root / "workspace").exists()

    def fetch(self, job: str, have: Stamps, begun: Stamps) -> None:
        """A job's results; with no job, the notebook workspace."""

        def put(message: FileFrame, payload: bytes) -> None:
            self._put(message, payload)
            if payload and time.monotonic() > self._busy_until:
                disk.mark_busy(self.root)
                self._busy_until = time.monotonic() + 0.1

        left: results.Left = {}
        if not job:
            results.send(put, results.workspace(self.root, left), have, begun, left)
            return
        found = self._job(job)
        state = found.state()
        known = state.get("state") in FINAL and state["state"] != "unknown"
        if known and not found.mended(len(state["attempts"])).exists():
            from .store.restore import mend

            for warning in mend(found, len(state["attempts"])):
                put({"warning": warning}, b"")
        results.send(put, results.listing(found, left), have, begun, left)
