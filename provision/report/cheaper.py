"""Something cheaper that a job would fit: another instance type, or a share of its card."""

import math
from dataclasses import dataclass

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.records import JobSummary
from gpuherd.core.aws_catalog import LIST_PRICES, TYPES
from gpuherd.core.units import format_usd

from .finding import booked
from .run import peak
from .usage import Usage

SHARES = (0.25, 0.5)
_MEMORY_TO_SPARE = 0.8
_IN_USE = 2
"""Per cent utilisation. A job below it needs no card at all."""


def cheaper_type(now: str, usage: Usage, gpus: int, part: float = 1, booked_mib: float = 0) -> str:
    """Advice to try the cheapest type with `gpus` GPUs in all, and a fifth to spare in both memories and in cores.

    A concurrent job pays for a `part` of each node. It needs the memory that it booked, or else all that was in use.
    """
    if usage.shared_card:  # How much of the GPU's memory it needs is not known.
        return ""
    memory = peak([gpu.memory_mib for gpu in usage.gpus if gpu.in_job])
    host_memory = booked_mib or peak([node.memory_mib for node in usage.nodes])
    cores = peak([node.job_cores if usage.shared_host else node.cores * node.cpu / 100 for node in usage.nodes])
    fitting = [
        (LIST_PRICES[name], name)
        for name, kind in TYPES.items()
        if kind.gpus * len(usage.nodes) >= gpus
        and 0.8 * kind.gpu_memory_mib >= memory
        and 0.8 * kind.memory_gib * 1024 >= host_memory
        and 0.8 * kind.vcpus >= cores
    ]
    if now not in LIST_PRICES or not fitting or min(fitting)[0] > 0.8 * part * LIST_PRICES[now]:
        return ""
    price, name = min(fitting)
    paid = format_usd(part * LIST_PRICES[now]) + (f" for {part:.0%} of this node" if part < 1 else "")
    return (
        f"Try {name}, at {format_usd(price)} an hour instead of {paid}: the job's "
        f"{memory / 1024:.1f} GiB fit its {TYPES[name].gpu_name}. "
        f"Compare the two with: {fab('report', '--job', 'A', '--job', 'B')}"
    )


@dataclass(frozen=True)
class Share:
    gpus: float
    advice: str


def smaller_share(job: JobSummary, usage: Usage) -> Share | None:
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
    return Share(
        share,
        f"{who} kept its GPU {load:.0f}% busy and used {memory:.0%} of its memory. "
        f"With {keys} in workload.yaml, {1 / share:.0f} such jobs run on one card.",
    )
