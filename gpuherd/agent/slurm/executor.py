"""Slurm as an `Executor`: it is handed each batch at once, and is asked about the jobs that have not ended."""

from __future__ import annotations

import shlex
import time
from pathlib import Path
from typing import Callable, Collection

from ..jobs.executor import Executor, Nap
from ..jobs.job_folder import JobFolder
from ..protocol.batches import Admission, Batch, Enqueuing, KnownJobs, is_stalled
from ..protocol.errors import HerdError, JobError
from ..protocol.records import FINAL, JobRecord, JobRequest, JobState, Outcome, Secrets, decode, folder_name
from ..queue import rules
from ..queue.journal import Journal
from ..runner import handover
from . import batch_script, commands, requests, site, submissions
from .submissions import Submission
from .tracker import Tracker

_USUAL = ("job-name", "requeue", "ntasks-per-node", "signal")
BuildAhead = Callable[[JobRequest, Secrets, bool], object]
"""Builds on the login node what a job will need; for GPUs, if so asked."""


class _TrackedJob(JobFolder):
    """A job's folder for one node, with the state of the whole job."""

    def __init__(self, tracker: Tracker, job: str, node: str) -> None:
        super().__init__(tracker.root, folder_name(job, node))
        self._tracker, self._first = tracker, JobFolder(tracker.root, job)
        self._seen: tuple[JobState, float] = {}, 0.0
        self._records: list[JobRecord] = []

    def _known(self) -> list[JobRecord]:
        saved = self._first.saved_state()
        if saved != self._seen[0] or time.monotonic() > self._seen[1]:
            self._records, self._seen = self._tracker.records([self._first.id]), (saved, time.monotonic() + 1)
        return self._records

    def record(self) -> JobRecord:
        return self._known()[0] if self._known() else super().record()

    def state(self) -> JobState:
        own = self.saved_state()
        return decode(JobState, {**own, **self.record(), "logged": own.get("logged", {})}) if self._known() else own


class Slurm(Executor):
    def __init__(
        self, root: Path, options: dict[str, str], nap: Nap, say: Callable[[str], None], build_ahead: BuildAhead
    ) -> None:
        """`options` are the stack's, for sbatch."""
        self.root, self.options = root, options
        self.nap, self.say, self.build_ahead = nap, say, build_ahead
        self.tracker = Tracker(root, requests.cluster_of(options))

    def size(self, machine: str, with_cards: bool) -> None:
        return None

    def enqueue(self, order: Enqueuing) -> Admission:
        refused = [job for batch, private in order["batches"] for job in self.submit(batch, private)]
        return Admission(refused=refused, wanted=[], scheduler={})

    def submit(self, batch: Batch, private: Secrets) -> list[str]:
        """Returns the ids of the jobs that the queue has not admitted."""
        request, about = batch["request"], batch["request"]["about"]
        if request["environment"]["kind"] == "dockerfile":
            remedy = "Push the image and name it as `environment: {docker: IMAGE}`, or use `{apptainer: FILE}`."
            raise JobError("A Dockerfile cannot be built on a Slurm cluster, where images run under Apptainer.", remedy)
        if request["about"]["needs"].pop("whole", False):  # It comes from another backend.
            request["about"]["needs"]["cpus"] = 1
        commands.find(self.root)
        try:
            header = about["batch_script"]["options"] if "batch_script" in about else {}
            shapes = commands.shapes(requests.cluster_of({**self.options, **about.get("slurm_options", {}), **header}))
            has_gres = any(shape.gpus for shape in shapes)

            def attempt(options: dict[str, str]) -> list[str]:
                if site.is_offline(self.root):
                    unmanaged = not has_gres and site.gpus_wanted(request) != 0
                    self.build_ahead(request, private, requests.asks_for_gpus(options) or unmanaged)
                return self._admit(batch, private, {**options, **self._dependencies(request, options)})

            options, refused = submissions.first_taken(requests.choices(about, self.options, shapes), shapes, attempt)
        except commands.Silent as error:
            raise HerdError(f"{error.cause} Nothing was submitted.", error.remedy, error.code) from None
        self.tracker.put_off()
        if len(refused) < len(batch["jobs"]):
            told = {name: value for name, value in options.items() if name in header or name not in _USUAL}
            self.say(f"Asked Slurm for {shlex.join(batch_script.as_words(told))}")
            for doubt in requests.doubts(about, options, shapes):
                self.say(f"Warning: {doubt}")
        return refused

    def _admit(self, batch: Batch, private: Secrets, options: dict[str, str]) -> list[str]:
        """No allocation begins meanwhile, so a waiting job that is replaced does not run twice."""
        resumed = [member["id"] for member in batch["jobs"] if "follows" in member]
        replaced: dict[Submission, list[str]] = {}
        with submissions.locked(self.root):
            earlier = self.tracker.latest(resumed) if resumed else {}
            for each in set(earlier.values()):
                each.catch_up()

            def latest(job: str) -> Journal | None:
                return earlier[job].journal if job in earlier else None

            batch, refused = rules.admit(batch, latest)
            if batch["jobs"]:
                Submission.create(self.root, batch, private, options)
            for member in batch["jobs"]:
                if member["id"] in earlier and member["follows"]["waiting"]:
                    replaced.setdefault(earlier[member["id"]], []).append(member["id"])
            for each, jobs in replaced.items():
                each.end(jobs, rules.REPLACED)
        for each, jobs in replaced.items():
            commands.cancel(each.tasks(jobs), each.cluster)
            each.forget_secrets()
        return refused

    def _dependencies(self, request: JobRequest, options: dict[str, str]) -> dict[str, str]:
        inputs = request["inputs"].items()
        wanted = {
            source["job"]: name
            for name, source in inputs
            if source["kind"] == "job" and not handover.is_at_hand(self.root, source)
        }
        if not wanted:
            return {}
        chosen = self.tracker.latest(wanted)
        self.tracker.ask(set(chosen.values()))
        entries, after = self.tracker.entries(chosen), []
        for parent in self.tracker.records(wanted):
            if unmet := rules.unmet(wanted[parent["id"]], parent["id"], parent):
                entry = entries.get(parent["id"])
                if parent["state"] in FINAL or not entry or entry.cluster != requests.cluster_of(options):
                    cause = f"{unmet.reason} {parent['reason']}".strip()
                    raise JobError(cause, "Deploy once that has succeeded.", "dependency")
                after.append(f"afterok:{entry.id}")
        own = [options["dependency"]] if "dependency" in options else []
        return {"dependency": ",".join([*own, *after]), "kill-on-invalid-dep": "yes"} if after else {}

    def unfinished(self) -> dict[str, JobRequest]:
        """None: a submission keeps its secrets until its last job has ended."""
        return {}

    def jobs(self, ids: Collection[str] | None) -> KnownJobs:
        return {"records": self.tracker.records(ids), "queued": []}

    def request(self, job: str) -> JobRequest | None:
        found = self.tracker.latest([job]).get(job)
        if found is None:
            return None
        found.catch_up()
        return found.journal.request_to_resume(job)

    def await_start(self, job: str, wait: bool, tell: Callable[[JobRecord], None]) -> JobRecord | None:
        return self.await_record(job, lambda now: not wait or now["state"] != "queued" or is_stalled(now), tell)

    def await_record(
        self, job: str, done: Callable[[JobRecord], object], tell: Callable[[JobRecord], None]
    ) -> JobRecord | None:
        """`tell` is called whenever Slurm has another reason for the job to wait."""
        began, told = time.monotonic(), ("", "")
        while (found := next(iter(self.tracker.records([job])), None)) and not done(found):
            reason = found["reason"].partition(" It is expected")[:2]
            if reason != told and found["reason"]:
                tell(found)
                told = reason
            self.nap(min(1.0, 0.005 + (time.monotonic() - began) / 20))
        return found

    def withdraw(self, ids: Collection[str], outcome: Outcome) -> None:
        self.cancel([record["id"] for record in self.tracker.records(ids) if record["state"] == "queued"], outcome)

    def cancel(self, ids: Collection[str], outcome: Outcome) -> list[int]:
        if ids:
            self.tracker.stop(set(ids), outcome, self.nap)
        return []

    def folder(self, job: str, node: str) -> JobFolder:
        return _TrackedJob(self.tracker, job, node)
