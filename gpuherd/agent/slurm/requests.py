"""What to ask of Slurm for a job. Pure functions.

What the user wrote is passed on, and sbatch judges it. A look at the site only fills in what the user left open.
"""

from __future__ import annotations

import math
import os
import re
from typing import Mapping, Sequence

from ..protocol.errors import JobError
from ..protocol.records import JobDescription
from .commands import Shape, minutes

SET_UP_MINUTES = 10
"""Asked for on top of `timeout`, which counts only the script's time."""
WARNING_SECONDS = 90
"""Before the time limit: a job's time to save, and to be requeued."""
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
# An option replaces those of its kind, which Slurm would refuse beside it.
_KINDS = (
    ("gres", *_GPU_OPTIONS),
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("cpus-per-task", "cpus-per-gpu"),
    ("requeue", "no-requeue"),
)
_ABOUT_GPUS = re.compile(r"(gres[:/])?(gpu|shard|mps|none)(:|$)", re.I)
"""Matches an item of `gres` that says which cards, or which share of one, a job is to have."""
_MIG_SLICE = re.compile(r"\dg[._]\d+gb", re.I)


def overlaid(*layers: Mapping[str, str]) -> dict[str, str]:
    """Later layers win. An empty `gres` only displaces others."""
    found: dict[str, str] = {}
    for layer in layers:
        displaced = {name for kind in _KINDS if layer.keys() & {*kind} for name in kind}
        found = {**{name: value for name, value in found.items() if name not in displaced}, **layer}
    return {name: value for name, value in found.items() if value or name != "gres"}


def cluster_of(options: Mapping[str, str]) -> str:
    """The cluster that the options name. Empty for the one that this machine belongs to."""
    return options.get("clusters") or os.environ.get("SBATCH_CLUSTERS", "")


def partition_of(options: Mapping[str, str]) -> str:
    return options.get("partition") or os.environ.get("SBATCH_PARTITION", "")


def chosen(shapes: Sequence[Shape], options: Mapping[str, str]) -> list[Shape]:
    """Those of the partitions that the options name, or of the default one."""
    names = partition_of(options).split(",")
    return [each for each in shapes if (each.partition in names if any(names) else each.is_default)]


def asks_for_gpus(options: Mapping[str, str]) -> bool:
    return any(not re.fullmatch(r"none|(.*:)?0", value, re.I) for value in _gpu_options(options).values())


def choices(about: JobDescription, stack: Mapping[str, str], shapes: Sequence[Shape]) -> list[dict[str, str]]:
    """The options for sbatch: the stack's, then the workload's needs, then its own `slurm`.

    Where it is not sure how many GPUs can be had, there are several, and each is for when sbatch finds no node for
    the one before. `shapes` is empty at a site that keeps its nodes private.
    """
    needs, own = about["needs"], about.get("slurm_options", {})
    if "batch_script" in about:
        return [of_batch_script(about, stack)]
    asked = {}
    if needs["cpus"] > 1:
        asked["cpus-per-task"] = str(math.ceil(needs["cpus"]))
    if needs["memory"]:
        asked["mem"] = f"{math.ceil(needs['memory'] / 2**20)}M"
    usual = {"job-name": " ".join((about.get("name") or about["workload"]).split()), "requeue": ""}
    written = overlaid(usual, stack, asked, own)
    other_gres = [item for item in _gres(own if "gres" in own else stack) if not _ABOUT_GPUS.match(item)]
    found = []
    for gpus in _gpu_choices(about, stack, shapes):
        gres = ",".join([*other_gres, *_gres(gpus)])
        options = overlaid(written, {**_for_each_node(gpus, needs["nodes"]), "gres": gres})
        options.update(_time_options(about["timeout"], options, _likely(shapes, options)))
        found.append({**options, "nodes": str(needs["nodes"]), "ntasks-per-node": "1"})
    return found


def of_batch_script(about: JobDescription, stack: Mapping[str, str]) -> dict[str, str]:
    """The header as it is written, over the stack's and the workload's options."""
    script = about["batch_script"]
    options = overlaid({"job-name": script["file"]}, stack, about.get("slurm_options", {}), script["options"])
    if about["timeout"] and "time" not in options:
        options["time"] = str(math.ceil(about["timeout"] / 60) + SET_UP_MINUTES)
    # These two mean paths among the workload's files, so they are followed when the script starts.
    return {name: value for name, value in options.items() if name not in ("chdir", "input")}


def _gres(options: Mapping[str, str]) -> list[str]:
    return [item for item in options.get("gres", "").split(",") if item]


def _gpu_options(options: Mapping[str, str]) -> dict[str, str]:
    """The part of these options that is about GPUs."""
    found = {name: options[name] for name in _GPU_OPTIONS if name in options}
    if items := [item for item in _gres(options) if _ABOUT_GPUS.match(item)]:
        found["gres"] = ",".join(items)
    return found


def _gpu_choices(about: JobDescription, stack: Mapping[str, str], shapes: Sequence[Shape]) -> list[dict[str, str]]:
    """Slurm gives whole cards of its own choosing. The type that the stack names is kept."""
    asked, own = about["needs"]["gpus"], about.get("slurm_options", {})
    if of_workload := _gpu_options(own):
        return [of_workload]
    of_stack = _gpu_options(stack)
    named = next(iter(of_stack.values()), "")
    by_share = re.search(r"\b(shard|mps)\b", of_stack.get("gres", ""))
    if of_stack and (isinstance(asked, str) or (by_share and isinstance(asked, float) and 0 < asked < 1)):
        return [of_stack]
    if asked == 0 or named.lower() == "none":
        return [{}]
    kind = "" if by_share else _type_in(named)
    counts = _gpu_counts(asked, about["needs"]["nodes"], {**stack, **own}, shapes)
    return [{"gres": ":".join(filter(None, ("gpu", kind, str(count))))} if count else {} for count in counts]


def _type_in(value: str) -> str:
    """The type of card in a value such as `gpu:a100:2` or `a100:2`. It may be empty."""
    after_name = re.sub(r"^(gres[:/])?gpu(:|$)", "", value.partition(",")[0])
    return re.sub(r"(^|:)\d+$", "", after_name)


def _gpu_counts(
    asked: float | str | list[int], nodes: int, options: Mapping[str, str], shapes: Sequence[Shape]
) -> list[int]:
    """For each node, in the order in which to try them. With 0, a job takes the cards that Slurm does not manage."""
    there, with_gpus = chosen(shapes, options), [each for each in shapes if each.gpus]
    if shapes and not with_gpus:
        return [0]
    listed, is_named = any(each.gpus for each in there), bool(partition_of(options))
    if not isinstance(asked, str):
        count = len(asked) if isinstance(asked, list) else math.ceil(asked)
        return [count] if listed or (shapes and not is_named) else [count, 0]
    if is_named and there and not listed:
        return [0]
    counts = _sizes(there if listed or is_named else with_gpus, nodes) if asked == "all" else []
    return [*(counts or [1]), *([] if listed else [0])]


def _cards(shape: Shape) -> int:
    """How many of a node's GPUs one job can use. Of MIG slices that is one."""
    whole = sum(count for kind, count in shape.gpus.items() if not _MIG_SLICE.search(kind))
    return whole or min(1, len(shape.gpus))


def _sizes(shapes: Sequence[Shape], nodes: int) -> list[int]:
    """The numbers of cards that so many nodes of one partition have, the largest first."""

    def at_least_as_large(shape: Shape) -> int:
        return sum(each.nodes for each in shapes if each.partition == shape.partition and _cards(each) >= _cards(shape))

    return sorted({_cards(each) for each in shapes if each.gpus and at_least_as_large(each) >= nodes}, reverse=True)


def _for_each_node(gpus: Mapping[str, str], nodes: int) -> dict[str, str]:
    """Turn a total into a count for each node. srun would look for the whole of it on the nodes after the first."""
    found = dict(gpus)
    total = re.fullmatch(r"(.*:)?(\d+)", gpus.get("gpus", ""))
    if total and nodes > 1:
        each, rest = divmod(int(total[2]), nodes)
        if rest:
            raise JobError(
                f"The option gpus={gpus['gpus']} is a total, which {nodes} nodes cannot share evenly.",
                "Write the number for each node as `gpus` in workload.yaml, and leave that option out.",
            )
        del found["gpus"]
        found.setdefault("gpus-per-node", f"{total[1] or ''}{each}")
    return found


def _likely(shapes: Sequence[Shape], options: Mapping[str, str]) -> list[Shape]:
    """Where the job will run. If the default partition cannot be the place, a plugin of the site's chooses one."""
    there = chosen(shapes, options)
    if asks_for_gpus(options) and not partition_of(options) and not any(each.gpus for each in there):
        return [each for each in shapes if each.gpus]
    return there


def _time_options(timeout: float | None, options: Mapping[str, str], there: Sequence[Shape]) -> dict[str, str]:
    """The length of one allocation, and the warning before its end. A QOS may allow more than the partition does."""
    found = {}
    needed = math.ceil(timeout / 60) + SET_UP_MINUTES if timeout else math.inf
    if "time" in options:
        length = minutes(options["time"]) or math.inf
        if needed < length:
            length, found["time"] = needed, str(needed)
    elif timeout:
        length = min(needed, max((each.most_minutes or math.inf for each in there), default=math.inf))
        found["time"] = str(length)
    else:
        length = min((each.default_minutes or each.most_minutes or math.inf for each in there), default=math.inf)
    return {**found, "signal": f"B:USR1@{min(WARNING_SECONDS, length * 20)}"}


def warning_seconds(options: Mapping[str, str]) -> int:
    return int(options["signal"].rpartition("@")[2])


def doubts(about: JobDescription, options: Mapping[str, str], shapes: Sequence[Shape]) -> list[str]:
    """What the user should know about a job that Slurm has taken with these options."""
    if "batch_script" in about:
        return []
    asked, found = about["needs"]["gpus"], []
    elsewhere = ", ".join(dict.fromkeys(each.partition for each in shapes if each.gpus))
    if asked != 0 and not _gpu_options(options) and (elsewhere or not shapes):
        otherwise = "runs on the CPU" if isinstance(asked, str) else "fails"
        where = f"Slurm has GPUs in: {elsewhere}." if elsewhere else "Name a `partition` that has GPUs."
        found.append(f"Slurm has no GPU to give there, so the job {otherwise} unless its nodes show one. {where}")
    if asked == "all" and not shapes and options.get("gres", "").endswith("gpu:1"):
        found.append("The site does not tell how many GPUs a node has, so the job gets one on each. Set `gpus`.")
    return found
