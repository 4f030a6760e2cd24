"""What the batch script runs: a supervisor on each of the job's nodes, and afterwards any requeue.

The first node's supervisor is the batch script's own process. srun starts the others, and hands them all that they
need on their standard input. A user's own batch script has only the first, and starts its tasks itself.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import TypedDict

from ..files.blobs import Blobs
from ..jobs import results
from ..jobs.job_folder import JobFolder
from ..protocol.advice import fab
from ..protocol.errors import GpuError, HerdError, explain
from ..protocol.records import FINAL, GRACE, Allocation, Attempt, JobRequest, Outcome, Secrets, attempts_of, folder_name
from ..runner import hangs
from ..runner.peers import Follower, Leader, Peers
from ..runner.repeats import RepeatWatch
from ..runner.supervisor import Supervisor, leader_for
from ..sbatch import steps
from ..sbatch.batch_script import pass_on
from ..system import disk, gpus, leases, process_runner, processes
from . import batch_script, commands, explanations, requests, requeues, site, slots, turns
from .allowance import USED_UP, Allowance
from .referee import Referee
from .submissions import OPENING, RECORDED, Submission, appears, names_in

_SIGNALLED = Outcome("interrupted", None, "Slurm sent it SIGTERM.", cause="signalled")
_SIGNAL_SPREAD = 5.0
"""Seconds that Slurm's SIGTERM is given to reach all of a job's processes, once it has reached one."""
# With these, Lightning and others would wait for srun to start a process for each GPU.
_TASK_VARIABLES = ("NTASKS", "NPROCS", "NTASKS_PER_NODE", "PROCID", "LOCALID", "GTIDS")
_OF_THIS_NODE = ("SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE", "SLURM_TOPOLOGY_", "SLURM_TASK_PID", "SLURM_CONF")
"""How the names start of the variables that each node has of its own. Slurm's others are the same in all of a job."""
_LEFT_JOBS = HerdError(
    "The script submitted jobs with sbatch and ended before them. They were cancelled, since their folder is reused.",
    f"Deploy each batch script itself: {fab('deploy', 'SCRIPT')}\n"
    "To go on past a time limit, have a script run `scontrol requeue $SLURM_JOB_ID`.",
    "launcher",
)


class Briefing(TypedDict):
    request: JobRequest
    private: Secrets
    attempts: list[Attempt]
    time_left: float
    variables: dict[str, str]
    """What Slurm has told the first node of the whole job."""
    has_gres: bool
    """Whether Slurm was asked for GPUs."""


class SlurmSupervisor(Supervisor):
    def __init__(self, job: JobFolder, team: Peers, briefing: Briefing) -> None:
        super().__init__(job, team, briefing["private"])
        self.time_left = briefing["time_left"]
        self.signalled: tuple[Outcome, float] | None = None
        self.referee: Referee | None = None
        self.allowance: Allowance | None = None
        self.repeats: RepeatWatch | None = None
        self._told_of_budget = False
        self._listed = time.monotonic()
        process_runner.sigterm_spread = _SIGNAL_SPREAD
        signal.signal(signal.SIGTERM, lambda *_: self.heed(_SIGNALLED, GRACE))

    def heed(self, outcome: Outcome, grace: float) -> None:
        if not self.signalled or outcome is _SIGNALLED:
            self.signalled = outcome, grace

    def _reason_to_stop(self) -> tuple[Outcome, float] | None:
        if time.monotonic() > self._listed + 5:
            self._listed = time.monotonic()
            names_in(self.job.folder)
        behind = self.referee.verdict() if self.referee and self.output else None
        at_cap = self._cap_reached()
        return self.job.stop_request() or at_cap or self.signalled or (behind and (behind, GRACE))

    def _await_guard(self) -> None:
        """There is none. The first node keeps the books."""

    def _cap_reached(self) -> tuple[Outcome, float] | None:
        if not self.allowance:
            return None
        verdict, limits, spent = self.allowance.verdict(), self.allowance.limits, self.allowance.spent
        if limits.nearly_spent(spent) and not self._told_of_budget:
            self._told_of_budget = True
            process_runner.detach(lambda: turns.tell_of_budget(self.job, limits, spent), [], os.devnull)
        return verdict

    def _watch_for_hang(self, output: hangs.HangWatch) -> None:
        was_hung = self.hung
        super()._watch_for_hang(output)
        if self.hung and not was_hung:
            process_runner.detach(lambda: turns.tell_hook(self.job), [], os.devnull)

    def _stop(self, step: process_runner.ProcessRunner) -> None:
        """If Slurm's SIGTERM came after one of ours, it could cut a save short."""
        trouble, patience = self.peers.trouble, time.monotonic() + _SIGNAL_SPREAD
        by_slurm = trouble and (trouble.cause == _SIGNALLED.cause or trouble.exit_code == 128 + signal.SIGTERM)
        if by_slurm and commands.signals_every_process():
            self._wait(lambda: step.has_ended or time.monotonic() > patience, step)
        if sruns := steps.running(self.job.marker):
            self._stop_tasks(sruns, step)
        super()._stop(step)

    def _stop_tasks(self, sruns: list[processes.Process], step: process_runner.ProcessRunner) -> None:
        """Have Slurm signal the tasks of the script's own srun, unless it has, and wait while they save."""
        deadline = time.monotonic() + self.grace
        self.job.update(phase="stopping")
        with steps.callers_held(self.job.marker, sruns):
            if not (self.signalled and self.signalled[0] is _SIGNALLED):
                with contextlib.suppress(HerdError):
                    commands.run("scancel", "--signal=TERM", commands.own_id())
            self._wait(lambda: not any(map(processes.is_alive, sruns)) or time.monotonic() > deadline, step)
        step.stop(max(deadline - time.monotonic(), process_runner.LEFTOVER_GRACE))

    def _run_script(self) -> None:
        if self.repeats:
            self.repeats.script_starts()
        super()._run_script()
        may_have_submitted = "sbatch" in self.request["about"].get("slurm_calls", ())
        if may_have_submitted or b"Submitted batch job" in results.tail(self.job.folder / "log.txt"):
            left = commands.working_in(self.checkout.folder)
            commands.cancel(left, "")
            if left and not self.peers.trouble:
                self._fail(1, _LEFT_JOBS)

    def pass_signals_on(self, warning: str) -> None:
        """Slurm takes this process for a batch script's shell. `warning` is the header's `--signal`."""
        number = steps.signal_for_shell(warning)
        for each in {signal.SIGUSR1, signal.SIGUSR2, number or signal.SIGUSR1} - {signal.SIGTERM}:
            signal.signal(each, lambda received, _: pass_on(self.job, received))
        if number == signal.SIGTERM:
            signal.signal(number, lambda *_: self._on_warning_or_end())

    def _on_warning_or_end(self) -> None:
        if commands.own_job().get("JobState") == "RUNNING":
            pass_on(self.job, signal.SIGTERM)
        else:
            self.heed(_SIGNALLED, GRACE)

    def supervise(self, srun: subprocess.Popen[bytes] | None = None) -> Outcome:
        """Returns when the job is over on every node."""
        for name in () if "batch_script" in self.request["about"] else _TASK_VARIABLES:
            os.environ.pop(f"SLURM_{name}", None)
        if srun and isinstance(leader := self.peers, Leader):
            self._wait(lambda: not leader.expected or leader.trouble or srun.poll() is not None)
        outcome = self._work()
        with contextlib.suppress(OSError):
            slots.release(self.job)
        if srun:
            with contextlib.suppress(subprocess.TimeoutExpired):
                srun.wait(30)
        return outcome


def _own_cards(briefing: Briefing) -> list[gpus.Gpu]:
    return site.own_cards(site.gpus_wanted(briefing["request"]), briefing["has_gres"])


def _move_in(job: JobFolder, briefing: Briefing, cards: list[gpus.Gpu], again: bool) -> None:
    """Make the job's folder for this node. `again` is for an allocation after a requeue."""
    request, given = briefing["request"], os.environ.get("CUDA_VISIBLE_DEVICES", "")
    (job.folder / "outputs").mkdir(parents=True, exist_ok=True)
    slots.release(job)
    request["checkout"] = slots.take(job, request["checkout"])
    request["cards"] = list(cards)
    request["allotted_cores"] = int(os.environ.get("SLURM_CPUS_ON_NODE") or len(os.sched_getaffinity(0)))
    visible = given if site.gpu_count() else gpus.as_visible(cards)
    request["defaults"] = {**request["defaults"], "CUDA_VISIBLE_DEVICES": visible}
    if site.is_offline(job.root):  # What the login node has downloaded may then do.
        os.environ["UV_OFFLINE"] = "1"
    if again and (job.folder / "state.json").exists():
        disk.write_json(job.folder / "request.json", request)
        if _restarts() > 1:  # Each attempt starts by copying the last one's files. One such copy is enough.
            disk.remove(job.folder / "earlier" / f"attempt{len(briefing['attempts']) - 1}")
    else:
        job.reopen(request)
    job.update(state="queued", reason="", remedy="", cause="", ended=None, attempts=briefing["attempts"])


def follow(root: str) -> None:
    """On each node but the first."""
    leases.in_use = True
    briefing: Briefing = json.loads(sys.stdin.buffer.readline())
    request, rank = briefing["request"], int(os.environ["SLURM_PROCID"]) + 1
    request["rank"], node = rank, request["about"]["nodes"][rank]
    job = JobFolder(Path(root), folder_name(request["about"]["id"], node))
    _take_job_variables(briefing["variables"], rank)
    team = Follower(node, briefing["private"]["contact"])
    try:
        _move_in(job, briefing, _own_cards(briefing), _restarts() > 0)
    except (HerdError, OSError) as error:
        team.alarm(_failure(error)._replace(node=node))
        team.arrive()
        sys.exit(1)
    job.finish(SlurmSupervisor(job, team, briefing).supervise(), time.time())


def _job_variables() -> dict[str, str]:
    names = (name for name in os.environ if name.startswith("SLURM_") and not name.startswith(_OF_THIS_NODE))
    return {name: os.environ[name] for name in names}


def _take_job_variables(of_first_node: dict[str, str], rank: int) -> None:
    """srun has described its step, which lacks the first node. The script is to see the job."""
    own = {"SLURM_NODEID": str(rank), "SLURM_JOB_GPUS": os.environ.get("SLURM_STEP_GPUS", "")}
    for name in _job_variables():
        del os.environ[name]
    os.environ.update({name: value for name, value in {**of_first_node, **own}.items() if value})


def _restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", "0"))


def _failure(error: HerdError | OSError) -> Outcome:
    why = explain(error)
    return Outcome("failed", 1, why.cause, why.remedy, cause=why.code)


def main(folder: str, first: str) -> None:
    """On the first node. `folder` is the submission's, and `first` the place in it of this array's first job."""
    leases.in_use = True
    print(OPENING, commands.own_id(), "on", os.environ.get("SLURM_JOB_NODELIST"), flush=True)
    if not appears(Path(folder, "submission.json")):
        sys.exit(explanations.PURGED.reason)
    submission = Submission(Path(folder).parents[1], Path(folder).name)
    member = submission.batch["jobs"][submission.place_of(int(os.environ.get("SLURM_ARRAY_TASK_ID", "0")), int(first))]
    job = JobFolder(submission.root, member["id"])
    names_in(submission.folder), names_in(job.folder)
    over = submission.has_started(job) and (
        job.saved_state().get("state") in FINAL or job.request["about"]["queued"] != submission.about["queued"]
    )
    if over or job.id in submission.journal.ended or turns.goes_on_hold(submission, job.id):
        sys.exit(RECORDED)
    try:
        outcome = turns.gather(submission)
        if outcome is None:
            if not turns.begin(submission, job.id):
                sys.exit(RECORDED)
            outcome = _lead(submission, job, submission.journal.request(job.id), int(first))
    except (HerdError, OSError) as error:
        outcome = _failure(error)
    if outcome is None:
        sys.exit(1)
    if submission.has_started(job):
        job.finish(outcome, time.time())
        turns.end(submission, job)
    else:
        submission.decide([job.id], outcome)
    if outcome.cause == USED_UP.cause:
        turns.end_waiting(submission, USED_UP)
    submission.forget_secrets()
    submission.send_more()
    turns.tell_hook(job, ended_in=submission)
    sys.exit(0 if outcome.state == "succeeded" else RECORDED)


def _lead(submission: Submission, job: JobFolder, request: JobRequest, first: int) -> Outcome | None:
    """How the job has ended. None if it has been requeued, or only Slurm knows."""
    again = submission.has_started(job)
    briefing = _briefing(submission, job, request, again)
    if refusal := _refusal(job, briefing):
        return refusal
    try:
        cards = _own_cards(briefing)
    except GpuError as error:  # It gets its folder all the same, and so ends as any job that has failed.
        cards, refusal = [], _failure(error)
    gpu_count = _gpus_in_all(request, cards)
    allowance = Allowance(job.root, f"{commands.own_id()}.{_restarts()}", gpu_count)
    request["about"]["hourly_usd"] = allowance.hourly_usd
    _move_in(job, briefing, cards, again)
    allocation = Allocation(
        id=commands.own_id(),
        number=os.environ["SLURM_JOB_ID"],
        hosts=os.environ.get("SLURM_JOB_NODELIST", ""),
        gpus=gpu_count,
        restarts=_restarts(),
        fruitless=job.saved_state().get("allocation", {}).get("fruitless", 0) if again else 0,
    )
    job.update(allocation=allocation)
    shutil.copyfile(submission.folder / results.BATCH_SCRIPT, job.folder / results.BATCH_SCRIPT)
    with contextlib.closing(allowance):
        if not (refusal or allowance.open()):
            refusal = USED_UP
        if refusal:
            slots.release(job)
            return refusal
        return _run(submission, job, briefing, allocation, allowance, first)


def _run(
    submission: Submission, job: JobFolder, briefing: Briefing, allocation: Allocation, allowance: Allowance, first: int
) -> Outcome | None:
    """Supervise a job that has moved in, and requeue it if that can help."""
    request, repeats = briefing["request"], RepeatWatch(job)
    team = leader_for(job.root, request)
    supervisor = SlurmSupervisor(job, team, briefing)
    supervisor.allowance, supervisor.repeats = allowance, repeats
    if "stop_early" in request["about"]:
        supervisor.referee = Referee(job, submission)
    is_own, options = "batch_script" in request["about"], submission.options
    if is_own:
        supervisor.pass_signals_on(options.get("signal", ""))
        options = {**options, "no-requeue": ""}  # That is left to Slurm and to the script, as under sbatch.
    else:
        grace = min(GRACE, requests.warning_seconds(options) * 2 / 3)
        signal.signal(signal.SIGUSR1, lambda *_: supervisor.heed(explanations.TIME_LIMIT, grace))
    outcome = supervisor.supervise(_start_others(job, briefing, team) if team.expected else None)
    part = next(each for each in submission.parts() if each.first == first)
    written = explanations.in_output(submission.output(part, job.id) or "")
    allocation["fruitless"] = 0 if repeats.made_progress() else allocation["fruitless"] + 1
    job.update(allocation={**allocation, "files": len(results.saved(job))})
    if outcome.state == "cancelled" or outcome.cause == "requested":
        return outcome
    if is_own and int(commands.own_job().get("Restarts", 0)) > allocation["restarts"]:  # It has requeued itself.
        job.update(state="queued", phase="waiting")
        return None
    if outcome.state == "succeeded":
        return outcome
    if written == explanations.OUT_OF_MEMORY:
        return explanations.OUT_OF_MEMORY._replace(node=outcome.node)
    if outcome.cause == "killed":  # Of a cgroup's limit, Slurm tells only once the allocation is over.
        reason = "The script got SIGKILL, which most often means that it used more memory than it had asked Slurm for."
        outcome = outcome._replace(reason=reason, remedy=explanations.OUT_OF_MEMORY.remedy)
    if _SIGNALLED.cause in (outcome.cause, supervisor.signalled and supervisor.signalled[0].cause):
        return requeues.after_sigterm(job, allocation, options)
    return requeues.after(job, site.with_advice(job, outcome), allocation, options)


def _gpus_in_all(request: JobRequest, cards: list[gpus.Gpu]) -> int:
    """A total that a batch script asks for need not be spread evenly."""
    total = os.environ.get("SLURM_GPUS", "").rpartition(":")[2]
    on_this_node = site.gpu_count() or len(cards)
    return int(total) if total.isdecimal() else on_this_node * request["about"]["needs"]["nodes"]


def _briefing(submission: Submission, job: JobFolder, request: JobRequest, again: bool) -> Briefing:
    about, earlier = request["about"], submission.batch.get("attempts", [])
    count = about["needs"]["nodes"]
    if "batch_script" in about:  # Its header may leave the number of nodes to Slurm.
        count, about["needs"] = 1, {**about["needs"], "nodes": int(os.environ["SLURM_JOB_NUM_NODES"])}
    about["nodes"], about["node_share"] = [f"node{rank}" for rank in range(count)], about["needs"]["nodes"]
    if about["needs"]["cpus"] == 1:  # The options may ask for more.
        about["needs"] = {**about["needs"], "cpus": int(os.environ.get("SLURM_CPUS_PER_TASK", "1"))}
    request["address"] = commands.own_address() if count > 1 else "127.0.0.1"
    request["lane"] = int(os.environ["SLURM_JOB_ID"])
    attempts = attempts_of(about, job.saved_state() if again else {"attempts": earlier})
    for attempt in attempts:
        attempt["ended"] = attempt["ended"] or max(job.last_sign_of_life(), attempt["began"])
    ran = sum((each["ended"] or 0) - each["started"] for each in attempts[len(earlier) :] if each["started"])
    private: Secrets = {"secrets": {}, "addresses": {}, "head": {}}
    if about["secrets"] or any(source["kind"] == "download" for source in request["inputs"].values()):
        appears(submission.secrets)
        private.update(disk.read_record(submission.secrets, Secrets))
    time_left = about["timeout"] - ran if about["timeout"] else float("inf")
    has_gres = requests.asks_for_gpus(submission.options)
    return Briefing(
        request=request,
        private=private,
        attempts=attempts,
        time_left=time_left,
        variables=_job_variables(),
        has_gres=has_gres,
    )


def _refusal(job: JobFolder, briefing: Briefing) -> Outcome | None:
    """Why the job cannot start, once all that other machines have written for it has had time to show."""
    request, blobs = briefing["request"], Blobs(job.root)
    if _restarts() > requeues.MOST:
        return requeues.TOO_MANY
    if {*request["about"]["secrets"]} - briefing["private"]["secrets"].keys():
        return explanations.PURGED
    uploads = [each for each in request["inputs"].values() if each["kind"] in ("upload", "job")]
    keys = [request["code"], *(each["key"] for each in uploads)]

    def uploaded() -> bool:
        with contextlib.suppress(HerdError):
            return not any(blobs.missing(blobs.entries(key)) for key in keys)
        return False

    return None if appears(Path(blobs.path(keys[0])), uploaded) else explanations.PURGED


def _start_others(job: JobFolder, briefing: Briefing, leader: Leader) -> subprocess.Popen[bytes]:
    """With no number of cores named, the step has all that the job has on each node."""
    count = len(leader.expected)
    options = [f"--nodes={count}", f"--ntasks={count}", f"--exclude={os.environ['SLURMD_NODENAME']}"]
    options += ["--overlap", "--export=ALL", "--mpi=none", "--kill-on-bad-exit=0", "--wait=0", "--input=all"]
    options += ["--cpu-bind=none"]
    command = ["srun", *options, sys.executable, *batch_script.agent_command("allocation", "follow"), str(job.root)]
    srun = subprocess.Popen(command, stdin=subprocess.PIPE)
    assert srun.stdin
    with contextlib.suppress(BrokenPipeError), srun.stdin:
        private = {**briefing["private"], "contact": leader.contact}
        srun.stdin.write(json.dumps({**briefing, "private": private}).encode() + b"\n")
    return srun
