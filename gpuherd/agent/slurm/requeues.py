"""Whether a job that was cut short goes back in Slurm's queue, and putting it there."""

from __future__ import annotations

import contextlib
import time
from typing import Mapping

from ..jobs import results
from ..jobs.job_folder import JobFolder
from ..protocol.errors import HerdError
from ..protocol.records import Allocation, Outcome
from ..telemetry import tensorboard
from . import commands, explanations

MOST = 100
MOST_FRUITLESS = 2
TOO_MANY = Outcome("interrupted", None, f"It has been requeued {MOST} times.", "", cause="requeues")
_LOGS = (".log", ".out", ".err")


def saved_work(job: JobFolder) -> dict[str, list[int]]:
    """The stamps of what the job could go on from. Logs grow even in a job that starts from zero every time."""
    saved = results.saved(job).items()
    work = ((path, item) for path, item in saved if not (path.endswith(_LOGS) or tensorboard.is_event_file(path)))
    return {path: results.stamp(status) for path, (_, status) in work}


def after_sigterm(job: JobFolder, allocation: Allocation, options: Mapping[str, str]) -> Outcome | None:
    """Slurm's signal does not say why it came. Unless that was preemption, the login node finds out."""
    job.update(phase="stopping")
    known = commands.own_job()
    if int(known.get("Restarts", 0)) > allocation["restarts"]:
        job.update(state="queued", phase="waiting")
    elif known.get("PreemptTime", "None") != "None":
        return after(job, explanations.PREEMPTED, {**allocation, "fruitless": 0}, options)
    return None


def after(job: JobFolder, outcome: Outcome, allocation: Allocation, options: Mapping[str, str]) -> Outcome | None:
    """Requeue the job if that can help. Returns how it has ended if not."""
    if outcome.cause not in ("time-limit", "preempted", "lost") or "no-requeue" in options:
        return outcome
    if allocation["fruitless"] >= MOST_FRUITLESS:
        reason = f"{outcome.reason} It saved nothing new in {MOST_FRUITLESS} allocations, so it was not requeued again."
        remedy = "Have the script save a checkpoint on SIGTERM and go on from it, or choose a partition with more time."
        return outcome._replace(reason=reason, remedy=remedy, cause="no-progress")
    if allocation["restarts"] >= MOST:
        return TOO_MANY
    job.update(state="queued", phase="waiting")
    complaint = ""
    for _ in range(3):
        try:
            commands.run("scontrol", "requeue", allocation["id"])
            return None
        except HerdError as error:
            complaint = error.cause
        with contextlib.suppress(ValueError):  # It may have acted without answering.
            if int(commands.own_job().get("Restarts", "")) > allocation["restarts"]:
                return None
        time.sleep(1)
    return outcome._replace(reason=f"{outcome.reason} It could not be requeued: {complaint}")
