"""A cheaper instance type that a job would fit."""

import numpy as np

from gpuherd.core.aws_catalog import LIST_PRICES, TYPES
from gpuherd.core.units import format_usd

from .run import peak
from .usage import Usage


def cheaper_type(now: str, usage: Usage, gpus: int, part: float = 1, booked_mib: float = 0) -> str:
    """Advice to try the cheapest type with `gpus` GPUs in all, and a fifth to spare in both memories and in cores.

    A concurrent job pays for a `part` of each node. It needs the memory that it booked, or else all that was in use.
    """
    if usage.shared_card:  # How much of the GPU's memory it needs is not known.
        return ""
    memory = peak(np.array([gpu.memory_mib for gpu in usage.gpus if gpu.in_job]))
    host_memory = booked_mib or peak(np.array([node.memory_mib for node in usage.nodes]))
    used = [node.job_cores if usage.shared_host else node.cores * node.cpu / 100 for node in usage.nodes]
    cores = peak(np.array(used))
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
        f"{memory / 1024:.1f} GiB fit its {TYPES[name].gpu_name}. Compare the two with: fab report --job A --job B"
    )
