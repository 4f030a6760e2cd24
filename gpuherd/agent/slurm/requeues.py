"""Whether a job that was cut short goes back in Slurm's queue, and putting it there."""

from __future__ import annotations

import contextlib
import time
from typing import Mapping

from ..jobs.job_folder import JobFolder
from ..protocol.errors import HerdError
from ..protocol.records import Allocation, Outcome
from . import commands, explanations

MOST = 100
MOST_FRUITLESS = 2
TOO_MANY = Outcome("interrupted", None, f"It has been requeued {MOST} times.", "", cause="requeues")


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
        reason = (
            f"{outcome.reason} In {MOST_FRUITLESS} allocations in a row it saved nothing new, or did the same work "
            "again without reading what it had saved, so it was not requeued."
        )
        remedy = (
            "Have the script save a checkpoint in $OUTPUT_DIR on SIGTERM and load it when it starts, "
            "or choose a partition with more time."
        )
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
