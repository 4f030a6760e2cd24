"""The agent on a login node. It answers for every node of every job, and leaves no process behind."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import shutil
import time
from pathlib import Path
from typing import IO

from .. import serve
from ..guard import on_host
from ..jobs import results
from ..jobs.job_folder import JobFolder
from ..protocol.advice import fab
from ..protocol.batches import Admission, Enqueuing, UnderWay
from ..protocol.errors import HerdError, JobError, SetupError, UsageError
from ..protocol.frames import Message
from ..protocol.records import FINAL, BuildRequest, GpuShare, JobRecord, LaunchPlan, Outcome, Secrets
from ..protocol.replies import CleanReport, NodeFacts, ServiceRecord, Stamps
from ..protocol.store_records import Remains
from ..selection import Selection
from ..system import disk, leases
from . import allowance, commands, site, slots
from .executor import Slurm
from .tracker import FASTEST

_ENTER = """#!/bin/sh
{setting}[ -t 0 ] && terminal=--pty
exec {srun} --jobid={job} --overlap --nodes=1 --ntasks=1 --export=ALL --mpi=none $terminal {shell}
"""


def main(work_dir: str, options: dict[str, str] | None = None, limits: Message | None = None) -> None:
    """`options` are the stack's, for sbatch, and `limits` has its budget."""
    leases.in_use = True
    serve.main(work_dir, functools.partial(LoginServer, options or {}, limits))


class LoginServer(serve.Server):
    """What differs on a login node, apart from the queue: builds, shells, notebooks and clearing up."""

    def __init__(
        self, options: dict[str, str], limits: Message | None, root: Path, incoming: IO[bytes], outgoing: IO[bytes]
    ) -> None:
        if limits:  # With every command, so that a new budget reaches the jobs that are running.
            with contextlib.suppress(OSError, HerdError):  # On a full disk, the command may be the one that frees it.
                on_host.keep_limits(root, limits)
        self.options = options
        self.slurm = Slurm(root, options, self._nap, self._say, self._build_ahead)
        self.tracker = self.slurm.tracker
        super().__init__(root, incoming, outgoing)

    def _executor(self) -> Slurm:
        return self.slurm

    def _say(self, text: str) -> None:
        self._show("setup.txt", os.fsencode(f"{text}\n"))

    def enqueue(self, order: Enqueuing) -> Admission:
        if limits := order["seat"]["limits"]:
            on_host.set_limits(self.root, limits)
        for batch, _ in order["batches"]:
            allowance.check_submission(self.root, batch["request"]["about"]["needs"])
        return super().enqueue(order)

    def _unfinished(self) -> list[JobRecord]:
        return [record for record in self.tracker.records() if record["state"] not in FINAL]

    def _build_ahead(self, request: BuildRequest, private: Secrets, with_cards: bool) -> LaunchPlan:
        """Build and download here what a compute node will need, in a checkout that no job is running in."""
        holder = JobFolder(self.root, f"build-{os.getpid()}")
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
                "What to build depends on the compute nodes' GPUs, which are not known yet.", f"Run: {fab('doctor')}"
            )
        return self._build_ahead(request, private, with_cards=GpuShare(*share or ["all"]).asked != 0)

    def fetch(self, job: str, have: Stamps, begun: Stamps, wanted: Selection | None = None) -> None:
        if job and self.node == "node0" and (state := JobFolder(self.root, job).saved_state()).get("state") in FINAL:
            gone = state.get("allocation", {}).get("files", 0) - len(results.saved(JobFolder(self.root, job)))
            if gone > 0 and not state.get("cleaned"):
                warning = f"{gone} of the files that job {job} saved are no longer in `workDir`. Was it purged?"
                self._put({"warning": warning})
        super().fetch(job, have, begun, wanted)

    def shell(self, job: str, plan: LaunchPlan | None) -> str:
        """In the allocation of a running job. For any other, here."""
        opener = Path(super().shell(job, plan))
        if plan:
            return str(opener)
        commands.find(self.root)
        setting = f"export SLURM_CONF={shlex.quote(os.environ['SLURM_CONF'])}\n" if "SLURM_CONF" in os.environ else ""
        submission = self.tracker.latest([job]).get(job)
        srun = [str(shutil.which("srun")), *commands.on(submission.cluster if submission else "")]
        number = JobFolder(self.root, job).saved_state()["allocation"]["number"]
        script = _ENTER.format(
            setting=setting, srun=shlex.join(srun), job=shlex.quote(number), shell=shlex.quote(str(opener))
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

        if not name.startswith(notebooks.WORKLOAD):
            raise UsageError(
                "TensorBoard would have to stay on the login node, or hold an allocation.",
                f"Run it on this machine: {fab('fetch')} && tensorboard --logdir runs",
            )
        if not self._servers(name):
            notebooks.seed(self.root, request, workload)
            request["login"] = request.get("login", True)
            allowance.check_submission(self.root, request["asks"]["needs"])
            self.slurm.submit(notebooks.as_batch(self.root, name, request, private), private)
        job, submission = self.tracker.latest(self._servers(name)).popitem()
        self._say(
            f"JupyterLab is job {job}. It holds its allocation for up to {notebooks.HOURS} hours, or until --stop."
        )
        last = self.slurm.await_record(
            job, lambda now: now["state"] in FINAL or notebooks.record(submission), lambda now: self._say(now["reason"])
        )
        if last and last["state"] in FINAL:
            raise SetupError(f"JupyterLab did not start. {last['reason']}", f"See: {fab('logs', job=job)}")
        return notebooks.record(submission)

    def stop_services(self, kind: str) -> int:
        self.cancel(found := self._servers(kind), Outcome("cancelled", cause="requested"))
        return len(found)

    def ledgers(self) -> list[tuple[Message, float]]:
        return [(allowance.ledger(self.root)._asdict(), 0)]

    def facts(self) -> NodeFacts:
        from .checkup import examine

        return {"checks": list(examine(self.root, self.options, self._nap))}

    def clean(self, fetched: dict[str, Stamps], under_way: UnderWay, cache: bool, unfetched: bool) -> CleanReport:
        if busy := self._unfinished():
            cause = f"Job {busy[0]['id']} is {busy[0]['state']}, and may need anything in the shared folder."
            raise JobError(cause, f"Clean once all jobs have ended. See: {fab('jobs')}")
        return super().clean(fetched, under_way, cache, unfetched)

    def leave(self) -> Remains:
        """This stack's jobs are those that work below its folder, whether or not their files are still there."""
        with contextlib.suppress(commands.Silent):
            destroyed = Outcome("interrupted", reason="The cluster was destroyed.", cause="requested")
            self.cancel([job["id"] for job in self._unfinished()], destroyed)
        patience = time.monotonic() + 60
        while left := [entry for entry in self.tracker.ask().values() if entry.state not in commands.ENDED]:
            commands.cancel_lines(left)
            if time.monotonic() > patience:
                break
            self._nap(FASTEST)
        if self.tracker.silence and (self.root / "slurm").exists():
            raise self.tracker.silence
        disk.remove(self.root / "slurm")
        spent: list[Message] = []
        with contextlib.suppress(HerdError):
            spent = [ledger for ledger, _ in self.ledgers() if ledger["usd"]]
        return {**super().leave(), "ledgers": spent}
