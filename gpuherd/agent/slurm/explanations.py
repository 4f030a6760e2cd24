"""Slurm's refusals, reasons and endings in plain words, each with a remedy. Pure functions."""

from __future__ import annotations

import math
import re
from typing import Mapping, Sequence

from ..protocol.advice import fab, pulumi, reconfigure
from ..protocol.batches import SCHEDULER
from ..protocol.errors import HerdError, JobError
from ..protocol.records import Outcome
from .commands import ENDED, FULL, WAITING, Shape, SqueueLine

_CHANGE = f"in `slurmOptions` (then run {pulumi('up')}), under `slurm` in workload.yaml, or in a batch script's header."
_RESUME = f"Go on with: {fab('resume')}"
_TOO_MANY = re.compile(f"MaxSubmit|GrpSubmit|{FULL}|temporarily unavailable")
_UNITS = ((1440, "day"), (60, "hour"), (1, "minute"))
_NO_SUCH_NODE = "configuration is not available"
_TOO_LARGE = "Change `nodes`, `gpus`, `cpus`, `memory` or the partition."
_ANY_POLICY = r"Job violates accounting/QOS policy \(.*?\)"
_REFUSALS = {
    _TOO_MANY.pattern: "You have as many jobs there as the site allows. Deploy again when some have ended.",
    "account": f"Set `account` {_CHANGE} To list yours: "
    f"{fab('run', 'sacctmgr -n show assoc user=$USER format=account')}",
    "MaxWall|time limit": f"Set `time` to what the site allows {_CHANGE} The job is requeued as often as it needs.",
    "qos": f"Set `qos` {_CHANGE} The site's manual says what each allows.",
    f"{_NO_SUCH_NODE}|gres|memory|processors|count": _TOO_LARGE,
}
_NEVER = f"It will wait for ever. Cancel it, and ask for less or name another partition from: {fab('doctor')}"
_WAITS = {
    "Priority": ("Jobs with a higher priority go first.", ""),
    "Resources": ("It is next, once enough nodes are free.", ""),
    "None": ("Slurm has yet to look at it.", ""),
    "BeginTime": ("Its start time has not come. A requeued job pauses for two minutes or so.", ""),
    "DependencyNeverSatisfied": ("A job that it depends on has not succeeded.", "Cancel it."),
    "Dependency": ("It waits for the job whose outputs it takes.", ""),
    "JobHeldUser": ("It is on hold.", "Release it with `scontrol release` on the login node."),
    "JobHeldAdmin": ("An administrator has put it on hold.", "Ask the site why."),
    "launch.failed": ("A node failed to start it, so Slurm holds it.", f"Cancel it, and run: {fab('resume')}"),
    "PartitionDown|PartitionInactive": ("Its partition is closed.", "Wait, or cancel it and name another."),
    "ReqNodeNotAvail|Nodes.required|NodeDown": (
        "The nodes that it needs are down, or reserved for maintenance or others.",
        "With a shorter `time` it may fit in before that.",
    ),
    "PartitionTimeLimit|.*MaxWall": ("It asks for more time than the site allows.", f"{_NEVER} Or lower `time`."),
    "Partition(Node|Config)|BadConstraints|.*Per(Job|Node)(Limit)?$": ("It asks for more than a job may have.", _NEVER),
    "MaxMemPerLimit": ("It asks for more memory than the site allows for its cores.", _NEVER),
    "QOSMin": (
        "It asks for less than its QOS demands, such as a GPU.",
        "It will wait for ever. Cancel it, and raise `gpus`, `cpus` or `memory`, or name another partition.",
    ),
    "InvalidAccount|AccountNotAllowed": ("Its account may not run here.", f"Cancel it, and set `account` {_CHANGE}"),
    "InvalidQOS|QOSNotAllowed": ("Its QOS may not run here.", f"Cancel it, and set `qos` {_CHANGE}"),
    ".*Grp(?!.*Run).*Minutes": ("Your group has used up its allowance.", "Ask the site for more."),
    "QOS|Assoc|Max|JobArrayTaskLimit": ("You or your group have as much running as the site allows.", ""),
    "Reservation": ("Its reservation has not begun.", ""),
}
OUT_OF_MEMORY = Outcome(
    "failed",
    137,
    "The job used more memory than it had asked Slurm for.",
    "Raise `memory` in workload.yaml, like `memory: 32G`, or --mem in a batch script, and deploy again.",
    cause="memory",
)
SCANCEL = Outcome("cancelled", None, "Someone cancelled it with scancel.", _RESUME, cause="scancel")
PREEMPTED = Outcome("interrupted", None, "Slurm preempted it for another job.", _RESUME, cause="preempted")
TIME_LIMIT = Outcome("interrupted", None, "It reached Slurm's time limit.", _RESUME, cause="time-limit")
NODE_FAILED = Outcome("interrupted", None, "One of its nodes failed.", _RESUME, cause="node-failed")
REQUEUED = Outcome("interrupted", None, "Slurm put it back in the queue.", _RESUME, cause="requeued")
PURGED = Outcome(
    "failed",
    1,
    "Its files have been deleted from `workDir`, as sites do with old files in scratch.",
    "Deploy again; what is missing is sent and built anew.",
    cause="purged",
)
NOT_SHARED = Outcome(
    "failed",
    1,
    "Slurm could not start it in `workDir`, so the compute nodes probably do not share that folder.",
    f"Choose one that they do: {reconfigure('workDir', '/scratch/NAME')}",
    cause="not-shared",
)
NEVER_ARRIVED = Outcome(
    "failed",
    1,
    "sbatch got no answer, and Slurm does not have the job.",
    f"Submit it with: {fab('resume')}",
    cause="slurm",
)
UNANSWERED = Outcome(
    "queued",
    None,
    "sbatch got no answer. It is not submitted again unless Slurm turns out not to have it.",
    cause=SCHEDULER,
)
UNSENT = Outcome(
    "queued", None, "Slurm takes no more of your jobs for now, so it is submitted as earlier ones end.", cause=SCHEDULER
)
_BY_OUTPUT = {
    "oom.kill|[Ee]xceeded (job |step |virtual )?memory limit|Out Of Memory": OUT_OF_MEMORY,
    "DUE TO TIME LIMIT": TIME_LIMIT,
    "DUE TO PREEMPTION": PREEMPTED,
    "DUE TO NODE FAILURE|Node failure on": NODE_FAILED,
    "DUE TO JOB REQUEUE": REQUEUED,
    r"\*\*\* JOB .* CANCELLED AT": SCANCEL,
    f"No module named 'gpuherd_agent|{PURGED.reason}": PURGED,
}
_BY_STATE = {
    "OUT_OF_MEMORY": OUT_OF_MEMORY,
    "TIMEOUT": TIME_LIMIT,
    "DEADLINE": TIME_LIMIT,
    "PREEMPTED": PREEMPTED,
    "NODE_FAIL": NODE_FAILED,
    "BOOT_FAIL": NODE_FAILED,
    "CANCELLED": SCANCEL,
}


def _length_in_words(length: int) -> str:
    count, unit = next((length // size, unit) for size, unit in _UNITS if not length % size)
    return f"{count} {unit}{'s' * (count > 1)}"


def describe(shape: Shape) -> str:
    gpus = ", ".join(f"{count} {kind or 'GPUs'}" for kind, count in shape.gpus.items()) or "no GPU"
    limits = [f"up to {_length_in_words(shape.most_minutes)}" if shape.most_minutes else "no time limit"]
    limits += [f"{_length_in_words(shape.default_minutes)} unless asked"] if shape.default_minutes else []
    limits += [f"up to {shape.most_nodes} nodes a job"] * (shape.most_nodes < shape.nodes) + ["down"] * (
        not shape.is_up
    )
    name = shape.partition + " (default)" * shape.is_default
    return (
        f"{name}: {shape.nodes} x ({gpus}, {shape.cpus} cores, {shape.memory_mib / 1024:.1f} GiB); {', '.join(limits)}"
    )


def lacks_such_gpus(refusal: HerdError) -> bool:
    """Whether the job might be taken with fewer GPUs, or with none."""
    return bool(re.search(f"Invalid generic resource|{_NO_SUCH_NODE}", refusal.cause))


def is_too_many(refusal: HerdError) -> bool:
    """Whether fewer jobs, or the same later, would be taken."""
    return bool(_TOO_MANY.search(refusal.cause))


def refusal(said: str, options: Mapping[str, str], shapes: Sequence[Shape]) -> HerdError:
    """`said` is what sbatch printed."""
    telling = re.sub(_ANY_POLICY, "qos", said)
    known = (text for words, text in _REFUSALS.items() if re.search(words, telling, re.I))
    remedy = next(known, f"Correct it {_CHANGE}")
    if re.search("invalid partition|No partition|not permitted to use this partition", said, re.I):
        names = ", ".join(dict.fromkeys(shape.partition for shape in shapes))
        if "account" not in said.lower():
            remedy = f"Set `partition` {_CHANGE}" + (f" There are: {names}." if names else "")
    elif remedy == _TOO_LARGE and shapes:
        remedy = "\n".join([f"{remedy} The site has:", *(f"  {describe(shape)}" for shape in shapes[:12])])
    asked = " ".join(f"{name}={options[name]}" for name in ("partition", "account", "qos", "gres") if name in options)
    return JobError(f"Slurm refuses the job{f' ({asked})' * bool(asked)}: {said.rstrip('.')}.", remedy, "slurm-refused")


def waiting(reason: str, seconds: float = 0) -> Outcome:
    """`reason` is Slurm's, and `seconds` how long it expects the job to wait."""
    words, remedy = next((pair for start, pair in _WAITS.items() if re.match(start, reason)), ("It waits.", ""))
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    start = f" It is expected to start in {f'{hours} h ' * bool(hours)}{minutes} min." * (seconds > 0)
    return Outcome("queued", None, words + f" (Slurm: {reason})" * (reason != "None") + start, remedy, cause=SCHEDULER)


def dropped(name: str, job: str) -> Outcome:
    """For a job whose parent was interrupted, or has been resumed since it failed."""
    reason = f"Its input {name} comes from job {job}, which did not succeed at first, so Slurm has dropped it."
    return Outcome("queued", None, reason, f"Go on with: {fab('resume', all=True)}", cause="dependency")


def purged(entries: Sequence[SqueueLine]) -> Outcome:
    """For a job of which nothing is left but these."""
    states = {entry.state for entry in entries}
    if alive := states.difference(ENDED):
        state = "running" if alive.difference(WAITING) else "queued"
        return Outcome(state, None, PURGED.reason, "Cancel it, and deploy again.", cause=SCHEDULER)
    return (
        PURGED._replace(state="succeeded", exit_code=0)
        if states == {"COMPLETED"}
        else PURGED._replace(state="unknown", exit_code=None)
    )


def in_output(text: str) -> Outcome | None:
    """What Slurm wrote in a job's output when it ended it. That outlasts Slurm's own memory of the job."""
    return next((outcome for words, outcome in _BY_OUTPUT.items() if re.search(words, text)), None)


def ending(entry: SqueueLine | None, output: str | None, began: bool) -> Outcome:
    """Of a job that Slurm has ended, or forgotten, and that has not said how. `output` is None if it has none."""
    written, known = in_output(output or ""), _BY_STATE.get(entry.state if entry else "")
    found = OUT_OF_MEMORY if written == OUT_OF_MEMORY else known or written
    if found:
        return found._replace(reason=f"{found.reason} It ran on {entry.nodes}.") if entry and entry.nodes else found
    if output is None and not began and entry:
        if not entry.nodes:
            return waiting(entry.reason)._replace(state="failed", exit_code=1, cause="slurm")
        return NOT_SHARED
    if output is None and not began:
        reason = "Slurm no longer knows it, and it left no trace: it was cancelled with scancel or could not start."
        remedy = (
            f"To check that the compute nodes share `workDir`: {fab('doctor')}. To submit it again: {fab('resume')}"
        )
        return Outcome("interrupted", None, reason, remedy, cause="lost")
    last = "".join(f" Slurm's output ends: {line.strip()[:300]}" for line in (output or "").strip().splitlines()[-1:])
    return Outcome("interrupted", None, f"Its allocation ended without a word from it.{last}", _RESUME, cause="lost")
