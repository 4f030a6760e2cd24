"""The client's counterpart: it answers requests on standard input and output until the connection ends."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Callable, Mapping

from .files import trees
from .files.blobs import Blobs
from .files.checkout import Checkout
from .jobs import batches, log_tail, result_frames, results, torn, uploads
from .jobs.changes import changes_of
from .jobs.executor import Executor
from .jobs.job_folder import JobFolder
from .protocol import frames, manifest
from .protocol.batches import Admission, Enqueuing, KnownJobs, Seat, UnderWay
from .protocol.errors import HerdError, JobError, UsageError, explain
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
    attempts_of,
    record_of,
)
from .protocol.replies import CleanReport, FileFrame, LogFrame, NodeFacts, ServiceRecord, Snapshot, Stamps
from .protocol.store_records import Remains, StoredFile
from .queue.booking import NodeSize
from .selection import Selection, choose
from .system import disk

if TYPE_CHECKING:
    from .jobs.workspace import SyncReport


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
    *("size", "offer", "enqueue", "attend", "unfinished", "await_start", "queued_request", "pause", "withdraw"),
    *("jobs", "records", "request", "follow", "tail", "cancel", "shell", "ledgers"),
    *("glance", "metrics", "curves", "stop_early"),
    *("fetch", "code", "holds", "hold", "stamps_at_end", "restore", "has_outputs", "stage", "take_blobs"),
    *("sync_workspace", "has_workspace", "clean", "leave"),
    *("command", "build", "service", "start_service", "stop_services", "facts", "home_file"),
)


_LOOK_SECONDS = 0.5
"""After so long a job that is followed is looked at, though its files seem unchanged. Its supervisor may have died."""


def _stamps(paths: list[str]) -> list[tuple[int, int, int]]:
    """Something that changes whenever one of these files does."""
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            found.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return found


def _chosen(files: results.Listing, have: Stamps, wanted: Selection | None) -> tuple[results.Listing, FileFrame | None]:
    """The files that are `wanted`, and what the last frame is to say of the others."""
    if not wanted:
        return files, None
    paths, last = choose(wanted, {path: results.stamp(status) for path, (_, status) in files.items()}, have)
    return {path: files[path] for path in paths}, last


class Server:
    """Answers the `REQUESTS`, named in `do`. What a method returns comes back under `reply`, after other frames."""

    def __init__(self, root: Path, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self.root, self.incoming, self.outgoing = root, incoming, outgoing
        self.blobs = Blobs(root)
        self.executor = self._executor()
        self.payload, self._busy_until = b"", 0.0
        self.node = "node0"
        """Which of a job's nodes the request is about, where one agent answers for all."""
        self._uploading = contextlib.ExitStack()
        self._just_checked: set[str] = set()
        """The blobs that the next offer need not look at again."""

    def _executor(self) -> Executor:
        from .dispatch.executor import Dispatch

        return Dispatch(self.root, self._nap)

    def run(self) -> None:
        while True:
            request, self.payload = frames.receive(self.incoming)
            self.node = request.pop("on", "node0")
            then = request.pop("then", [])  # A request can carry the next ones, which saves their round trips.
            for each in (request, *then):
                self._answer(each.pop("do"), each)

    def _answer(self, name: str, request: Any) -> None:
        if name == "put":  # Unanswered, so that an upload never waits for a round trip.
            self.blobs.receive(self.incoming, request, self.payload)
            disk.mark_busy(self.root)
        elif name == "put_results":  # Unanswered too. A `restore` follows.
            self._take_results(self._job(request["job"]), request["queued"])
        elif name == "put_outputs":  # As `stage`, with files that the client sends.
            self._take_outputs(request["job"])
        elif name == "expect_deploy":  # Unanswered too.
            with contextlib.suppress(HerdError, OSError):  # The deploy meets the same trouble, and explains it.
                self._expect_deploy(request["seat"], request["checkout"])
        elif name in REQUESTS:
            self.blobs.sync()
            self._put({"reply": getattr(self, name)(*request.pop("arguments", ()), **request)})
            self.outgoing.flush()
        else:
            raise UsageError(f"The agent has no request {name!r}.")

    def _put(self, message: Mapping[str, object], payload: bytes = b"") -> None:
        frames.send(self.outgoing, message, payload)

    def _job(self, job: str) -> JobFolder:
        return self.executor.folder(job, self.node)

    def _nap(self, seconds: float) -> None:
        """Wait, unless the client goes.

        The client sends nothing while it waits, so anything to read means that it has gone.
        """
        self.outgoing.flush()
        if select.select([self.incoming], [], [], seconds)[0]:
            raise EOFError

    def _expect_deploy(self, seat: Seat, checkout: str) -> None:
        """While the client reads a workload's folder, do what does not depend on it."""
        self._uploading.enter_context(self.executor.expecting_jobs(seat))
        self._uploading.enter_context(uploads.in_use(self.root))
        self._just_checked = self.blobs.intact(Checkout(self.root, checkout).placed().values())

    def size(self, machine: str, with_cards: bool) -> NodeSize | None:
        return self.executor.size(machine, with_cards)

    def offer(self) -> dict[str, int]:
        """Keep the manifest in the payload, and say which of its files are missing."""
        disk.mark_busy(self.root)
        self._uploading.enter_context(uploads.in_use(self.root))
        self.blobs.add(self.payload)
        checked, self._just_checked = self._just_checked, set()
        return self.blobs.missing(entry for entry in manifest.Manifest(self.payload) if entry.content not in checked)

    def enqueue(self, order: Enqueuing) -> Admission:
        disk.mark_busy(self.root)
        with self._uploading:
            return self.executor.enqueue(order)

    def attend(self, seat: Seat, scheduler: Contact) -> None:
        """Have this node take jobs from the first node's scheduler. Raises if it cannot reach that."""
        from .dispatch.daemons import attend

        disk.mark_busy(self.root)
        attend(self.root, seat, scheduler)

    def unfinished(self) -> dict[str, JobRequest]:
        return self.executor.unfinished()

    def await_start(self, job: str, wait: bool) -> JobRecord | None:
        return self.executor.await_start(job, wait, lambda record: self._put(LogFrame(record=record)))

    def queued_request(self, job: str) -> JobRequest | None:
        return self.executor.request(job)

    def pause(self) -> None:
        batches.pause(self.root)

    def withdraw(self, ids: list[str], outcome: Outcome) -> None:
        self.executor.withdraw(set(ids), Outcome(*outcome))

    def jobs(self, ids: list[str] | None = None) -> KnownJobs:
        return self.executor.jobs(None if ids is None else set(ids))

    def ledgers(self) -> list[tuple[Message, float]]:
        from .guard.on_host import ledgers

        return ledgers(self.root)

    def holds(self, job: str) -> bool:
        """Whether the node has the job, with what it saved."""
        return self._job(job).has_its_files()

    def hold(self, job: str, queued: float | None = None) -> bool:
        """As `holds`, for a job that is about to be resumed or read, which `fab clean` then leaves.

        With `queued`, only the first rank's files of that turn will do.
        """
        found = self._job(job)
        with batches.starting(self.root):
            if not self.holds(job) or (queued is not None and (found.queued != queued or found.request["rank"])):
                return False
            with contextlib.suppress(OSError):
                found.held.touch()
        return True

    def stamps_at_end(self, job: str) -> Stamps | None:
        return results.stamps_at_end(self._job(job))

    def _take_results(self, job: JobFolder, queued: float) -> None:
        """Those of the job's turn at `queued`. They replace an earlier turn's, if it has been in another stack."""
        if job.has_its_files() and (job.queued or 0) < queued and job.saved_state()["state"] in FINAL:
            with batches.starting(self.root):
                disk.remove(job.folder)
        with disk.locked(job.folder / "restore.lock"):
            is_wanted = not job.has_its_files()  # Or another client has been quicker, and the job may be running.
            self._receive(job.folder if is_wanted else None)

    def _take_outputs(self, job: JobRecord) -> None:
        from .runner.handover import staging

        self._uploading.enter_context(uploads.in_use(self.root))
        with staging(self.root, job) as top:
            self._receive(top)

    def _receive(self, folder: Path | None) -> None:
        """Put the files that the client sends from runs/ in that folder. With none, they are passed over."""
        receiver = result_frames.NodeReceiver(self.root, folder or self.root, lambda path: folder and folder / path)
        left = receiver.receive(self.incoming)
        if folder and left:
            raise JobError(f"{min(left)} did not arrive from runs/: {left[min(left)]}.", "Try again.")
        disk.sync_all(self.root)

    def restore(
        self, job: str, request: JobRequest, state: JobState, files: dict[str, StoredFile], addresses: dict[str, str]
    ) -> None:
        from .store.restore import restore

        found = self._job(job)
        with disk.locked(found.folder / "restore.lock"):
            if not self.holds(job):  # Or another client has been quicker, and the job may be running.
                state = {**state, "attempts": attempts_of(request["about"], state), "unmirrored": False}
                restore(found, request, state, files, addresses)
                found.held.touch()
                changes_of(self.root).note()

    def records(self) -> list[JobRecord]:
        return self.executor.jobs(None)["records"]

    def glance(self, job: str) -> Snapshot:
        from .telemetry.snapshot import take

        return take(self._job(job))

    def metrics(self, job: str) -> dict[str, float]:
        from .telemetry.run_reader import latest_run

        return latest_run(self._job(job)).last_values()

    def curves(self, job: str) -> dict[str, list[tuple[float, float]]]:
        from .telemetry.run_reader import latest_run

        return latest_run(self._job(job)).points()

    def stop_early(self, job: str, outcome: Outcome) -> None:
        """Ask for a running job's end, and do not wait for it."""
        found, wanted = self._job(job), Outcome(*outcome)
        if found.state()["state"] not in FINAL:
            found.ask_to_stop(wanted.state, wanted.reason, cause=wanted.cause)

    def request(self, job: str) -> JobRequest:
        return JobFolder(self.root, job).request

    def follow(self, job: str, offsets: dict[str, int], to_end: bool, news_only: bool) -> JobRecord:
        """Send the logs named in `offsets` from there on, and the record whenever it changes.

        With `news_only`, what was logged before the job was last resumed is left out.
        """
        found = self._job(job)
        earlier = found.state().get("logged", {}) if news_only else {}
        offsets = {name: max(offset, earlier.get(name, 0)) for name, offset in offsets.items()}
        last, began = None, time.monotonic()
        quiet_since = began
        nodes = len(found.record()["nodes"])  # Refuses a job that is not here.
        watched = [f"{found.folder}/{name}" for name in ("state.json", *offsets)]
        while True:
            seen = _stamps(watched)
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
                return record_of(found.record(), state)
            if state != last:
                self._put(LogFrame(record=found.record()))
                last, quiet_since = state, time.monotonic()
            patience = time.monotonic() + _LOOK_SECONDS
            while (now := time.monotonic()) < patience:
                nap = min(0.01 + (now - quiet_since) / 5, 0.001 + (now - began) / 50)
                self._nap(min(0.25, nap * nodes))  # Nodes that have to meet are not done as soon as one is.
                if _stamps(watched) != seen:
                    break

    def cancel(self, ids: list[str], outcome: Outcome) -> list[int]:
        return self.executor.cancel(set(ids), Outcome(*outcome))

    def _show(self, log: str, data: bytes) -> None:
        self._put(LogFrame(log=log), data)
        self.outgoing.flush()

    def command(self, script: str, variables: dict[str, str]) -> int:
        from .runner import foreground

        return foreground.command(self.root, script, variables, self.incoming, self._show)

    def build(self, request: BuildRequest, private: Secrets, share: GpuShare | None = None) -> LaunchPlan:
        from .runner import foreground

        with self._uploading, uploads.in_use(self.root):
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
            services.seed_workspace(self.root, Path(plan["folder"]), workload)
        variables = {**private.get("vars", {}), **plan["inputs"], **private["secrets"]}
        return services.Service(self.root, name).start(plan, variables)

    def stop_services(self, kind: str) -> int:
        from .runner import services

        found = [service for service in services.running(self.root) if service.name.startswith(kind)]
        for service in found:
            service.stop()
        return len(found)

    def home_file(self, since: float) -> str:
        """A file in the home folder that the user has written since then, if there is one."""
        from .guard.home_folder import first_own_file

        return first_own_file(Path.home(), self.root, since)

    def facts(self) -> NodeFacts:
        from .facts import gather

        return gather(self.root)

    def clean(self, fetched: dict[str, Stamps], under_way: UnderWay, cache: bool, unfetched: bool) -> CleanReport:
        from .cleanup import clean

        self._uploading.close()
        return clean(self.root, fetched, under_way, cache, unfetched)

    def leave(self) -> Remains:
        from .cleanup import leave

        return leave(self.root)

    def code(self, job: str) -> JobRequest:
        """Send a job's code without its secret files: the manifest in a frame of its own, and then the blobs."""
        request = JobFolder(self.root, job).request
        entries = self.blobs.entries(request["code"])
        self._put({}, entries.packed)
        wanted = dict.fromkeys(entries.keepable(), 0)
        trees.send(self._put, entries, wanted, lambda entry: self.blobs.path(entry.content))
        return request

    def tail(self, job: str, lines: int) -> int:
        """The offset of the last lines of a job's log."""
        with contextlib.suppress(FileNotFoundError), (self._job(job).folder / "log.txt").open("rb") as log:
            size = os.fstat(log.fileno()).st_size
            return log_tail.offset(size, lines, lambda start, length: os.pread(log.fileno(), length, start))
        return 0

    def shell(self, job: str, plan: LaunchPlan | None) -> str:
        from .runner.job_shell import prepare

        return prepare(JobFolder(self.root, job), plan)

    def has_outputs(self, job: str, queued: float) -> bool:
        """Whether a `job:` input can be made here of that turn of the job."""
        from .runner.handover import outputs_here

        self._uploading.enter_context(uploads.in_use(self.root))
        found = outputs_here(self.root, job)
        return bool(found and found["queued"] == queued)

    def stage(self, job: JobRecord, files: dict[str, StoredFile], addresses: dict[str, str]) -> None:
        """Download a job's results from the store, for a `job:` input."""
        from .runner.handover import staging
        from .store.restore import download_files

        self._uploading.enter_context(uploads.in_use(self.root))
        with staging(self.root, job) as top:
            if top:
                download_files(self.root, {top / path: entry for path, entry in files.items()}, addresses)

    def take_blobs(self, files: dict[str, StoredFile], addresses: dict[str, str], are_inputs: bool) -> None:
        from .store.kept_inputs import take

        self._uploading.enter_context(uploads.in_use(self.root))
        take(self.root, files, addresses, are_inputs)

    def sync_workspace(self, service: str, workload: str, code: str, returned: dict[str, str]) -> SyncReport:
        from .jobs.workspace import workspace_of

        with self._uploading:
            return workspace_of(self.root, service, workload).sync(code, returned)

    def has_workspace(self) -> bool:
        return (self.root / "workspace").exists()

    def fetch(self, job: str, have: Stamps, begun: Stamps, wanted: Selection | None = None) -> None:
        """A job's results; with no job, the notebook workspace."""

        def put(message: FileFrame, payload: bytes) -> None:
            self._put(message, payload)
            if payload and time.monotonic() > self._busy_until:
                disk.mark_busy(self.root)
                self._busy_until = time.monotonic() + 0.1

        left: results.Left = {}
        if not job:
            files, last = _chosen(results.workspace(self.root, left), have, wanted)
            result_frames.send(put, files, have, begun, left, last=last)
            return
        found = self._job(job)
        state = found.state()
        ended = state.get("state") in FINAL
        if ended and state["state"] not in ("succeeded", "unknown") and torn.are_noted(found.folder):
            from .store.restore import mend

            for warning in mend(found):
                put({"warning": warning}, b"")
        files, last = _chosen(results.listing(found, left), have, wanted)
        result_frames.send(put, files, have, begun, left, not ended, last)
