"""What to ask of Slurm for a job, and the batch script that asks it. Pure functions."""

from __future__ import annotations

import math
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Mapping, Sequence

from ..protocol.errors import JobError
from ..protocol.records import JobDescription, Needs
from .commands import Shape, minutes

SET_UP_MINUTES = 10
"""Asked for on top of `timeout`, which counts only the script's time."""
WARNING_SECONDS = 90
"""Before the time limit: a job's time to save, and to be requeued."""
_UNITS = ((1440, "day"), (60, "hour"), (1, "minute"))
# An option replaces those of its kind, which Slurm would refuse beside it.
_KINDS = (
    ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"),
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("cpus-per-task", "cpus-per-gpu"),
    ("requeue", "no-requeue"),
)


def overlaid(*layers: Mapping[str, str]) -> dict[str, str]:
    """Later layers win. An empty `gres` only displaces others."""
    found: dict[str, str] = {}
    for layer in layers:
        displaced = {name for kind in _KINDS if layer.keys() & {*kind} for name in kind}
        found = {**{name: value for name, value in found.items() if name not in displaced}, **layer}
    return {name: value for name, value in found.items() if value or name != "gres"}


def chosen(shapes: Sequence[Shape], options: Mapping[str, str]) -> list[Shape]:
    """Those of the partitions that the options name, or of the default one."""
    names = partition_of(options).split(",")
    return [each for each in shapes if (each.partition in names if any(names) else each.is_default)]


def partition_of(options: Mapping[str, str]) -> str:
    return options.get("partition") or os.environ.get("SBATCH_PARTITION", "")


def options_for(about: JobDescription, stack: Mapping[str, str], shapes: Sequence[Shape]) -> dict[str, str]:
    """The stack's options, then the workload's needs, then its own `slurm`. Refuses what can never run."""
    needs, own = about["needs"], about.get("slurm_options", {})
    there = chosen(shapes, {**stack, **own})
    asked = gpu_options(needs["gpus"], stack, there)
    if needs["cpus"] > 1:
        asked["cpus-per-task"] = str(math.ceil(needs["cpus"]))
    if needs["memory"]:
        asked["mem"] = f"{math.ceil(needs['memory'] / 2**20)}M"
    usual = {"job-name": " ".join((about.get("name") or about["workload"]).split()), "requeue": ""}
    options = overlaid(usual, stack, asked, own)
    _check_fit(needs, options, there if partition_of(options) else shapes)
    length = _length(about["timeout"], options, there)
    if length and minutes(options.get("time", "")) != length:
        options["time"] = str(length)
    limit = length or min((each.default_minutes or each.most_minutes or 1 << 30 for each in there), default=1 << 30)
    signal = f"B:USR1@{min(WARNING_SECONDS, limit * 20)}"
    return {**options, "nodes": str(needs["nodes"]), "ntasks-per-node": "1", "signal": signal}


def gpu_options(asked: float | str | list[int], stack: Mapping[str, str], there: Sequence[Shape]) -> dict[str, str]:
    """Slurm gives whole cards of its own choosing. The type and other resources that the stack names are kept."""
    items = [item for item in stack.get("gres", "").split(",") if item]
    named = [item[4:] for item in items if item.split(":")[0] == "gpu"] + [
        stack[key] for key in _KINDS[0][1:] if key in stack
    ]
    if isinstance(asked, str) and named:
        return {}
    most = max((sum(each.gpus.values()) for each in there), default=0)
    if isinstance(asked, str):
        count = most if asked == "all" else min(1, most)
    else:
        count = len(asked) if isinstance(asked, list) else math.ceil(asked)
    kind = re.sub(r"(^|:)\d+$", "", named[0]) if named else ""
    gres = [item for item in items if item.split(":")[0] != "gpu"]
    gres += [":".join(filter(None, ("gpu", kind, str(count))))] if count else []
    return {"gres": ",".join(gres)}


def _length(timeout: float | None, options: Mapping[str, str], there: Sequence[Shape]) -> int | None:
    """The minutes of one allocation. None leaves that to the site."""
    given, most = minutes(options.get("time", "")), max((each.most_minutes or math.inf for each in there), default=0)
    wanted = [given or math.inf, math.ceil(timeout / 60) + SET_UP_MINUTES if timeout else math.inf]
    return None if min(wanted) == math.inf else int(min(*wanted, most or math.inf))


def _check_fit(needs: Needs, options: Mapping[str, str], shapes: Sequence[Shape]) -> None:
    """Slurm takes some such jobs, and lets them wait for ever."""
    counted = re.search(r"(?:^|,)gpu(?::[^:,]+)?:(\d+)", options.get("gres", ""))
    gpus, cpus = int(counted[1]) if counted else 0, int(re.sub(r"\D", "", options.get("cpus-per-task", "")) or 1)
    memory = int(options["mem"][:-1]) if re.fullmatch(r"\d+M", options.get("mem", "")) else 0
    room = {each.partition: 0 for each in shapes}
    for each in shapes:
        fits = gpus <= sum(each.gpus.values()) and cpus <= each.cpus and memory <= each.memory_mib
        room[each.partition] = min(room[each.partition] + each.nodes * fits, each.most_nodes)
    if room and max(room.values()) < needs["nodes"]:
        size = f"{gpus} GPUs, {cpus} cores" + (f" and {memory / 1024:.1f} GiB" if memory else "")
        raise JobError(
            f"The job can never run: it asks for {needs['nodes']} x ({size}).",
            "\n".join(
                ["Lower `nodes`, `gpus`, `cpus` or `memory` to fit:", *(f"  {describe(s)}" for s in shapes[:12])]
            ),
            "never-fits",
        )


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


def warning_seconds(options: Mapping[str, str]) -> int:
    return int(options["signal"].rpartition("@")[2])


def as_words(options: Mapping[str, str]) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]


def agent_command(module: str, function: str = "main") -> list[str]:
    """For Python, to run a function of a module of this folder with the words that follow."""
    call = f"from {__package__}.{module} import {function}; {function}(*sys.argv[2:])"
    code = f"import sys; sys.path.insert(0, sys.argv[1]); {call}"
    return ["-Xutf8", "-ISc", code, str(Path(__file__).parents[2])]


def script(options: Mapping[str, str], notes: str, module: str, *words: str) -> bytes:
    """The options are given to sbatch as arguments too, since SBATCH_* variables would win over these lines."""
    directives = [f"#SBATCH {_quoted(word)}" for word in as_words(options)]
    comments = [f"#  {line}".rstrip() for line in notes.splitlines()]
    *python, agent = agent_command(module)
    body = [
        "trap '' USR1",
        f"agent={shlex.quote(agent)} python={shlex.quote(sys.executable)}",
        '[ -x "$python" ] || python=python3',
        "# A new folder can take a minute to show on this node.",
        'for _ in {1..90}; do ls "${agent%/*}" >/dev/null 2>&1; [ -d "$agent" ] && break; sleep 1; done',
        f'exec "$python" {shlex.join(python)} "$agent" {shlex.join(words)} "$@"',
    ]
    return os.fsencode("\n".join(["#!/bin/bash", *directives, "", *comments, "", *body, ""]))


def _quoted(word: str) -> str:
    """As sbatch reads a directive."""
    name, equals, value = word.partition("=")
    escaped = re.sub(r'(["\\])', r"\\\1", value)
    return word if re.fullmatch(r"[\w@%+=:,./-]*", value) else f'{name}{equals}"{escaped}"'
