"""Refuse a launcher that cannot span a job's nodes, before it hangs or trains on each alone.

It is judged as it runs, by the arguments and variables that it really got, whatever script or program started it.
"""

from __future__ import annotations

import os
import re
import time
from typing import Mapping, Sequence

from ..protocol.errors import WorkloadError
from ..system import processes

_LAUNCHERS = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "deepspeed": "deepspeed",
}
"""By the name of the program or module that Python runs."""
_SWITCHES = ("standalone", "module", "m", "no-python", "run-path", "use-env", "no-ssh", "no-local-rank")
_PYTHON_OPTIONS_WITH_A_VALUE = ("-X", "-W")
_ONE_NODE = "or put `nodes: 1` in workload.yaml."


class LauncherWatch:
    """Looks, ever less often, at the processes of a job that runs on several nodes."""

    def __init__(self, family: processes.NewFamily, rank: int, nodes: int) -> None:
        self.family, self.rank, self.nodes = family, rank, nodes
        self._due: float | None = None
        self._pause = 0.3

    def look(self) -> WorkloadError | None:
        if self._due is None:  # The script has only just been started.
            self._due = time.monotonic() + self._pause
        if self.nodes == 1 or time.monotonic() < self._due:
            return None
        self._pause = min(self._pause * 1.1, 5)
        self._due = time.monotonic() + self._pause
        for process in self.family.members():
            words = os.fsdecode(processes.read(process.pid, "cmdline")).split("\0")[:-1]
            if _launcher(words):
                pairs = (
                    each.partition("=") for each in os.fsdecode(processes.read(process.pid, "environ")).split("\0")
                )
                if found := fault(words, {name: value for name, _, value in pairs}, self.rank, self.nodes):
                    return found
        return None


def fault(words: Sequence[str], variables: Mapping[str, str], rank: int, nodes: int) -> WorkloadError | None:
    """What is wrong with a process, if it is a launcher, on node number `rank` of a job's `nodes`."""
    found = _launcher(words)
    if not found:
        return None
    launcher, options = found[0], _options(found[1])
    if launcher == "deepspeed":
        if not rank or {"hostfile", "H", "no-ssh"} & options.keys():  # On the first node alone it may be meant so.
            return None
        remedy = f"Write `torchrun` in its place, with no options, {_ONE_NODE}"
        return WorkloadError(f"`deepspeed` trains on one node, and the job has {nodes}.", remedy, "launcher")
    wrong = _wrong_options(options, variables, rank, nodes)
    if not wrong:
        return None
    return WorkloadError(
        f"`torchrun {' '.join(wrong)}` is for another number of nodes, and the job has {nodes}.",
        f"Take {' and '.join(wrong)} out, since gpuherd tells torchrun where it is, {_ONE_NODE} "
        "For a step that a node runs alone, give both --standalone and --nnodes=1.",
        "launcher",
    )


def _wrong_options(options: dict[str, str], variables: Mapping[str, str], rank: int, nodes: int) -> list[str]:
    """Those with which torchrun would wait for nodes that never come, or leave this one out."""

    def setting(name: str, default: str) -> str:
        return options.get(name, variables.get(f"PET_{name.upper().replace('-', '_')}", default))

    counts = re.fullmatch(r"([0-9]+)(?::([0-9]+))?", setting("nnodes", "1"))
    if not counts:  # torchrun refuses that itself.
        return []
    least, most = int(counts[1]), int(counts[2] or counts[1])
    if setting("standalone", "0") != "0":
        return ["--standalone"] if least > 1 else []
    wrong = []
    if least > nodes or rank >= most:
        wrong.append(f"--nnodes={counts[0]}")
    given = setting("node-rank", "0")
    if setting("rdzv-backend", "static") == "static" and given.isdecimal() and int(given) != rank:
        wrong.append(f"--node_rank={given}")
    return wrong


def _launcher(words: Sequence[str]) -> tuple[str, Sequence[str]] | None:
    """The launcher that a command line runs, with its arguments."""
    if not words or not os.path.basename(words[0]).startswith("python"):
        return None
    at = 1
    while at < len(words) and words[at].startswith("-") and words[at] != "-c":
        at += 2 if words[at] in _PYTHON_OPTIONS_WITH_A_VALUE else 1
    launcher = _LAUNCHERS.get(os.path.basename(words[at])) if at < len(words) else None
    return (launcher, words[at + 1 :]) if launcher else None


def _options(arguments: Sequence[str]) -> dict[str, str]:
    """The launcher's own, which end at the script's name."""
    words, found = list(arguments), {}
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        name = name.replace("_", "-")
        found[name] = value if equals or name in _SWITCHES or not words else words.pop(0)
    return found
