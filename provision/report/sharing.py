"""What a job shared with others, and the share of a card that would have been enough for it."""

import math
from dataclasses import dataclass

from gpuherd.agent.protocol.records import JobSummary

from .states import booked
from .usage import Usage

SHARES = (0.25, 0.5)
_MEMORY_TO_SPARE = 0.8
_IN_USE = 2
"""Per cent utilisation. A job below it needs no card at all."""


@dataclass(frozen=True)
class Suggestion:
    gpus: float
    advice: str


def suggest(job: JobSummary, usage: Usage) -> Suggestion | None:
    """The smallest share that holds the load and the memory of a job with one card, if that is less than it booked.

    A shared card's readings include the neighbours, so they can only make the share too large.
    """
    cards = [gpu for gpu in usage.gpus if gpu.in_job]
    if len(cards) != 1 or len(usage.nodes) != 1 or not cards[0].memory_total_mib > 0:
        return None
    card = cards[0]
    load, memory = card.utilisation, card.memory_mib / card.memory_total_mib
    if not (load >= _IN_USE and load + card.utilisation_error < 100 * max(SHARES)):
        return None
    enough = (share for share in SHARES if load <= 100 * share and memory <= _MEMORY_TO_SPARE * share)
    if (share := next(enough, 1)) >= booked(job):
        return None
    cores = usage.nodes[0].job_cores
    keys = f"`gpus: {share:g}`" + (f" and `cpus: {math.ceil(cores - 0.25)}`" if cores > 1.25 else "")
    who = "With its neighbours the job" if usage.shared_card else "The job"
    return Suggestion(
        share,
        f"{who} kept its GPU {load:.0f}% busy and used {memory:.0%} of its memory. "
        f"With {keys} in workload.yaml, {1 / share:.0f} such jobs run on one card.",
    )


def others(job: JobSummary) -> str:
    """The jobs that were on its card, in words."""
    ids = job.get("neighbours", [])
    return f"{len(ids)} other jobs" if len(ids) > 1 else f"job {ids[0]}" if ids else ""


def note(job: JobSummary) -> str:
    """Which readings are not the job's alone."""
    host = "CPU, memory, disk and network"
    if job.get("neighbours"):
        return (
            f"It shared its GPU with {others(job)}. The readings of that GPU, and of the node's {host}, include them."
        )
    return f"The node's {host} readings include any jobs beside it." if "needs" in job and job["nodes"] else ""
