"""The values of a sweep, and what each concurrent job of a workload needs."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpuherd.agent.protocol import early_stopping
from gpuherd.agent.protocol.batches import MOST_JOBS
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.records import Needs, StopEarly

from .definition import Workload, override

Grid = Mapping[str, Iterable[object]] | Sequence[str]
"""Names with their values, or `NAME=a,b,c` words."""


def _values(given: Iterable[object]) -> list[str]:
    if not isinstance(given, str):
        return [str(value) for value in itertools.islice(given, MOST_JOBS + 1)]
    return [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", given)] if given else []


def with_sweep(workload: Workload, given: Grid, fixed: Sequence[str], stop_early: StopEarly | None) -> Workload:
    """`fixed` are the words that give a variable one value."""
    grid: dict[str, list[str]] = {}
    words = [given] if isinstance(given, str) else given
    for name, each in words.items() if isinstance(words, Mapping) else (word.partition("=")[::2] for word in words):
        if not isinstance(each, Iterable) or not (values := _values(each)):
            raise WorkloadError(f"Cannot sweep {name[:80]!r}: it has no values.", "Write: --sweep NAME=a,b,c")
        if name in grid or any(each.partition("=")[0] == name for each in fixed):
            raise WorkloadError(f"{name} is given twice.", f"Put all its values in one: --sweep {name}=a,b,c")
        if name in workload.inputs:
            raise WorkloadError(f"{name} is an input, which a sweep's jobs share.", "Sweep a path within it instead.")
        grid[name] = values
    if (count := math.prod(map(len, grid.values()))) > MOST_JOBS:
        raise WorkloadError(f"That is over {MOST_JOBS:,} jobs, the most that a sweep has.", "Try fewer values.")
    if stop_early and count <= early_stopping.FEWEST_OTHERS:
        fewest = early_stopping.FEWEST_OTHERS + 1
        raise WorkloadError("--stop-early compares the runs of a sweep.", f"Give --sweep {fewest} or more values.")
    for name, values in grid.items():
        for value in dict.fromkeys(reversed(values)):
            workload = override(workload, [f"{name}={value}"], (), any_name=not workload.file, flag="--sweep")
    return replace(workload, sweep=grid, stop_early=stop_early, concurrent=workload.concurrent or bool(grid))


def runs(workload: Workload) -> list[dict[str, str]]:
    """The swept values of each job, in the order in which they start. In a plain grid the last name changes fastest."""
    axes = list(workload.sweep.values())
    combinations = _mixed(axes) if workload.stop_early else itertools.product(*axes)
    return [dict(zip(workload.sweep, each, strict=True)) for each in combinations]


def _mixed(axes: list[list[str]]) -> Iterator[Sequence[str]]:
    """The grid along its diagonals, so that the first few runs try all of each name's range.

    A run is judged by those before it. In a grid that goes from bad values to good ones, none would ever be behind.
    """
    axes = [_from_the_middle(values) for values in axes]
    for digits in itertools.product(*(range(len(values)) for values in reversed(axes))):
        places = itertools.accumulate(reversed(digits))
        yield [values[place % len(values)] for values, place in zip(axes, places, strict=True)]


def _from_the_middle(values: list[str]) -> list[str]:
    """In steps of the golden ratio, which keep each value far from the last few."""
    turns = sorted(range(len(values)), key=lambda turn: (0.5 + turn * 0.618034) % 1)
    return [value for _, value in sorted(zip(turns, values, strict=True))]


def needs(workload: Workload, cluster_size: int) -> Needs:
    """Unless the workload says more, a job takes one node and one GPU. On several nodes it takes all their GPUs."""
    nodes = 1 if "nodes" not in workload.stated else cluster_size if workload.nodes == "all" else workload.nodes
    gpus = "one" if "gpus" not in workload.stated and nodes == 1 else workload.gpus
    return Needs(nodes=nodes, gpus=gpus, cpus=workload.cpus, memory=workload.memory)
