"""The agent on a login node. It answers for every node of every job, and leaves no process behind."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import shutil
import time
from pathlib import Path
from typing import IO, Callable

from .. import serve
from ..jobs import results
from ..jobs.job_folder import Job
from ..protocol.batches import Batch, KnownJobs, request_of
from ..protocol.errors import HerdError, JobError, SetupError, UsageError
from ..protocol.frames import Message
from ..protocol.records import (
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
    folder_name,
)
from ..protocol.replies import CleanReport, LogFrame, NodeFacts, ServiceRecord, Stamps
from ..system import disk, leases
from . import batch_script, commands, explanations, site, slots
from .submissions import Submission
from .tracker import FASTEST, Tracker

_USUAL = ("job-name", "requeue", "ntasks-per-node", "signal")
_ENTER = """#!/bin/sh
{setting}[ -t 0 ] && terminal=--pty
exec {srun} --jobid={job} --overlap --nodes=1 --ntasks=1 --export=ALL --mpi=none $terminal {shell}
"""


def main(work_dir: str, options: dict[str, str] | None = None) -> None:
    """`options` are the stack's, for sbatch."""
    leases.in_use = True
    serve.main(work_dir, functools.partial(LoginServer, options or {}))


class _TrackedJob(Job):
    """A job's folder for one node, with the state of the whole job."""

    def __init__(self, tracker: Tracker, job: str, node: str) -> None:
        super().__init__(tracker.root, folder_name(job, node))
        self._tracker, self._first = tracker, Job(tracker.root, job)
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


class LoginServer(serve.Server):
    def __init__(self, options: dict[str, str], root: Path, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        super().__init__(root, incoming, outgoing)
        self.options, self.tracker = options, Tracker(root)

    def _job(self, job: str) -> Job:
        return _TrackedJob(self.tracker, job, self.node)

    def _unfinished(self) -> list[JobRecord]:
        return [record for record in self.tracker.records() if record["state"] not in FINAL]

    def size(self, machine: str, with_cards: bool) -> None:
        return None

    def submit(self, request: JobRequest, private: Secrets, limits: Message | None = None) -> Contact:
        raise UsageError("That job did not run on Slurm, so it cannot go on here.", "Start anew with: fab rerun")

    def enqueue(self, batch: Batch, private: Secrets, nodes: list[str]) -> Contact:
        request, shapes = batch["request"], []
        if request["environment"]["kind"].startswith("docker"):
            remedy = "Use a requirements.txt or environment.yml, or `environment: host` with `apptainer exec` in `run`."
            raise JobError("Slurm cannot hold a Docker container to its allocation.", remedy)
        commands.find(self.root)
        options = self.options
        try:
            shapes = commands.shapes()
            options = batch_script.options_for(request["about"], self.options, shapes)
            if site.is_offline(self.root):
                self._build_ahead(
                    request, private, with_cards="gres" in options or any("gpu" in key for key in options)
                )
            Submission.create(self.root, batch, private, {**options, **self._dependencies(request, options)})
        except commands.Refused as error:
            raise explanations.refusal(error.cause, options, shapes) from None
        except commands.Silent as error:
            raise HerdError(f"{error.cause} Nothing was submitted.", error.remedy, error.code) from None
        self.tracker.put_off()
        told = {name: value for name, value in options.items() if name not in _USUAL}
        self._show("setup.txt", os.fsencode(f"Asked Slurm for {shlex.join(batch_script.as_words(told))}\n"))
        return {}

    def _dependencies(self, request: JobRequest, options: dict[str, str]) -> dict[str, str]:
        wanted = {source["job"]: name for name, source in request["inputs"].items() if "job" in source}
        if not wanted:
            return {}
        chosen = self.tracker.latest(wanted)
        self.tracker.ask(set(chosen.values()))
        entries, after = self.tracker.entries(chosen), []
        for first in (each for each in self.tracker.records(wanted) if each["state"] != "succeeded"):
            if first["state"] in FINAL or first["id"] not in entries:
                cause = explanations.unmet(wanted[first["id"]], first["id"], first["state"]).reason
                raise JobError(f"{cause} {first['reason']}".strip(), "Deploy once that has succeeded.", "dependency")
            after.append(f"afterok:{entries[first['id']].id}")
        own = [options["dependency"]] if "dependency" in options else []
        return {"dependency": ",".join([*own, *after]), "kill-on-invalid-dep": "yes"} if after else {}

    def _build_ahead(self, request: BuildRequest, private: Secrets, with_cards: bool) -> LaunchPlan:
        """Build and download here what a compute node will need, in a checkout that no job is running in."""
        holder = Job(self.root, f"build-{os.getpid()}")
        downloads = {name: source for name, source in request["inputs"].items() if source["kind"] == "download"}
        cards, checkout = site.read(self.root)["cards"] if with_cards else [], slots.take(holder, request["checkout"])
        try:
            ahead: BuildRequest = {**request, "checkout": checkout, "inputs": downloads, "cards": cards}
            return super().build({**ahead, "elsewhere": True}, private)
        finally:
            slots.give_up(holder, checkout)

    def build(self, request: BuildRequest, private: Secrets, share: GpuShare | None = None) -> LaunchPlan:
        if "cards" in request:  # It is a job's, for a shell.
            return super().build({**request, "elsewhere": True}, private)
        if "cards" not in site.read(self.root):
            raise SetupError(
                "What to build depends on the compute nodes' GPUs, which are not known yet.", "Run: fab doctor"
            )
        return self._build_ahead(request, private, with_cards=GpuShare(*share or ["all"]).asked != 0)

    def jobs(self, ids: list[str] | None = None) -> KnownJobs:
        return {"records": self.tracker.records(None if ids is None else set(ids)), "queued": []}

    def records(self) -> list[JobRecord]:
        return self.tracker.records()

    def queued_request(self, job: str) -> JobRequest | None:
        found = self.tracker.latest([job]).get(job)
        return request_of(found.batch, found.batch["jobs"][found.places[job]]) if found else None

    def await_start(self, job: str, to_start: bool) -> JobRecord | None:
        return self._await(job, lambda record: not to_start or record["state"] != "queued", self._tell)

    def _tell(self, record: JobRecord) -> None:
        self._put(LogFrame(record=record))

    def _await(
        self, job: str, done: Callable[[JobRecord], object], tell: Callable[[JobRecord], None]
    ) -> JobRecord | None:
        """`tell` is called whenever Slurm has another reason for the job to wait."""
        began, told = time.monotonic(), ("", "")
        while (found := next(iter(self.tracker.records([job])), None)) and not done(found):
            if (reason := found["reason"].partition(" It is expected")[:2]) != told and found["reason"]:
                tell(found)
                told = reason
            self._nap(min(1.0, 0.02 + (time.monotonic() - began) / 20))
        return found

    def withdraw(self, ids: list[str], state: str, reason: str) -> list[str]:
        waiting = [record["id"] for record in self.tracker.records(set(ids)) if record["state"] == "queued"]
        self.cancel(waiting, state, reason)
        return waiting

    def cancel(self, ids: list[str], state: str, reason: str) -> list[int]:
        if ids:
            self.tracker.stop(set(ids), Outcome(state, reason=reason, cause="requested"), self._nap)
        return []

    def fetch(self, job: str, have: Stamps, begun: Stamps) -> None:
        if job and self.node == "node0" and (state := Job(self.root, job).saved_state()).get("state") in FINAL:
            gone = state.get("allocation", {}).get("files", 0) - len(results.saved(Job(self.root, job)))
            if gone > 0 and not state.get("cleaned"):
                warning = f"{gone} of the files that job {job} saved are no longer in `workDir`. Was it purged?"
                self._put({"warning": warning})
        super().fetch(job, have, begun)

    def shell(self, job: str, plan: LaunchPlan | None) -> str:
        """In the allocation of a running job. For any other, here."""
        opener = Path(super().shell(job, plan))
        if plan:
            return str(opener)
        commands.find(self.root)
        setting = f"export SLURM_CONF={shlex.quote(os.environ['SLURM_CONF'])}\n" if "SLURM_CONF" in os.environ else ""
        words = {"srun": str(shutil.which("srun")), "job": Job(self.root, job).saved_state()["allocation"]["number"]}
        script = _ENTER.format(
            setting=setting, shell=shlex.quote(str(opener)), **{key: shlex.quote(each) for key, each in words.items()}
        )
        opener.with_name("enter").write_bytes(os.fsencode(script))
        opener.with_name("enter").chmod(0o755)
        return str(opener.with_name("enter"))

    def _servers(self, name: str) -> list[str]:
        from .notebooks import WORKLOAD

        jobs = (job for job in self._unfinished() if job["workload"] == WORKLOAD and not job["source"])
        return [job["id"] for job in jobs if (job.get("name") or "").startswith(name)]

    def service(self, name: str) -> ServiceRecord:
        from . import notebooks

        found = self.tracker.latest(self._servers(name)) if name.startswith(notebooks.WORKLOAD) else {}
        return next(map(notebooks.record, found.values()), ServiceRecord())

    def start_service(
        self, name: str, request: BuildRequest, private: Secrets, share: GpuShare | None = None, workload: str = ""
    ) -> ServiceRecord:
        from . import notebooks

        def say(text: str) -> None:
            self._show("setup.txt", os.fsencode(f"{text}\n"))

        if not name.startswith(notebooks.WORKLOAD):
            raise UsageError(
                "TensorBoard would have to stay on the login node, or hold an allocation.",
                "Run it on this machine: fab fetch && tensorboard --logdir runs",
            )
        if not self._servers(name):
            for path in notebooks.seed(self.root, request, workload):
                say(f"Warning: {path} was edited on the cluster, so yours is not copied.")
            request["login"] = request.get("login", True)
            self.enqueue(notebooks.as_batch(self.root, name, request, private), private, [])
        job, submission = self.tracker.latest(self._servers(name)).popitem()
        say(f"JupyterLab is job {job}. It holds its allocation for up to {notebooks.HOURS} hours, or until --stop.")
        last = self._await(
            job, lambda now: now["state"] in FINAL or notebooks.record(submission), lambda now: say(now["reason"])
        )
        if last and last["state"] in FINAL:
            raise SetupError(f"JupyterLab did not start. {last['reason']}", f"See: fab logs --job {job}")
        return notebooks.record(submission)

    def stop_services(self, kind: str) -> int:
        self.cancel(found := self._servers(kind), "cancelled", "")
        return len(found)

    def facts(self) -> NodeFacts:
        from .checkup import examine

        return {"checks": list(examine(self.root, self.options, self._nap))}

    def clean(self, fetched: dict[str, Stamps], cache: bool, unfetched: bool) -> CleanReport:
        if busy := self._unfinished():
            cause = f"Job {busy[0]['id']} is {busy[0]['state']}, and may need anything in the shared folder."
            raise JobError(cause, "Clean once all jobs have ended. See: fab jobs")
        return super().clean(fetched, cache, unfetched)

    def leave(self) -> list[str]:
        """This stack's jobs are those that work below its folder, whether or not their files are still there."""
        with contextlib.suppress(commands.Silent):
            self.cancel([job["id"] for job in self._unfinished()], "interrupted", "The cluster was destroyed.")
        patience = time.monotonic() + 60
        while left := [entry.id for entry in self.tracker.ask().values() if entry.state not in commands.ENDED]:
            commands.cancel(left)
            if time.monotonic() > patience:
                break
            self._nap(FASTEST)
        if self.tracker.silence and (self.root / "slurm").exists():
            raise self.tracker.silence
        disk.remove(self.root / "slurm")
        return super().leave()
