"""Refuse a command that cannot span several nodes, before it hangs or trains on each alone."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from gpuherd.agent.protocol.errors import WorkloadError

from ..progress import QUIET, Sink
from .definition import Workload
from .yaml_file import MAX_BYTES

_LAUNCH = re.compile(
    r"(?m)(?:^|[;&|(]|\b(?:then|do|exec|time|run))\s*(?:\w+=\S*\s+)*"
    r"(?:\S*/)?(torchrun|deepspeed|python[\d.]* (?:-u )?-m torch\.distributed\.(?:run|launch))[ \t]([^;&|\n]*)"
)
_SWITCHES = ("standalone", "module", "m", "no-python", "run-path", "use-env", "no-ssh", "no-local-rank")
_ONE_NODE = "or put `nodes: 1` in workload.yaml."


def check(workload: Workload, nodes: int, sink: Sink = QUIET) -> None:
    """A script that looks at its place in the cluster is left to it. One with branches may never get there."""
    for where, script in _scripts(workload) if nodes > 1 else ():
        if re.search("NUM_NODES|NODE_RANK", script):
            return
        for launcher, rest in _LAUNCH.findall(script):
            if fault := _fault(launcher, _options(rest), nodes):
                error = WorkloadError(f"{where}: {fault[0]}, and the job has {nodes}.", fault[1], "launcher")
                if not re.search(r"(?m)^\s*(if|case)\s", script):
                    raise error
                sink.warn(str(error))


def _scripts(workload: Workload) -> Iterator[tuple[str, str]]:
    """`run`, and the shell scripts that it leads to, without comments."""
    pending, seen = [("run", workload.run)], set[Path]()
    while pending:
        where, text = pending.pop(0)
        text = re.sub(r"(?m)(^|\s)#.*", "", text).replace("\r", "").replace("\\\n", " ")
        yield where, text
        for name in re.findall(r"(?<![\w./-])[\w./-]{1,200}\.(?:ba)?sh\b", text):
            file = workload.folder / name
            if file not in seen and file.is_file() and file.stat().st_size < MAX_BYTES:
                seen.add(file)
                pending.append((name, file.read_text(errors="replace")))


def _options(rest: str) -> dict[str, str]:
    """The launcher's own, which end at the script's name."""
    try:
        words, found = shlex.split(rest), {}
    except ValueError:
        return {}
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        name = name.replace("_", "-")
        found[name] = value if equals or name in _SWITCHES or not words else words.pop(0)
    return found


def _fault(launcher: str, options: dict[str, str], nodes: int) -> tuple[str, str] | None:
    if launcher == "deepspeed":
        if {"hostfile", "H", "no-ssh"} & options.keys():
            return None
        return "`deepspeed` trains on one node", f"Write `torchrun` in its place, with no options, {_ONE_NODE}"
    count = options.get("nnodes", "")
    if "standalone" in options:
        wrong = [] if count == "1" else ["--standalone"]  # With both, each node runs alone, as was asked.
    else:
        wrong = [f"--nnodes={count}"] if count.isdecimal() and int(count) != nodes else []
        wrong += [f"--node_rank={options['node-rank']}"] if options.get("node-rank", "").isdecimal() else []
    remedy = f"Take {' and '.join(wrong)} out, since gpuherd tells torchrun where it is, {_ONE_NODE}"
    return (f"`torchrun {' '.join(wrong)}` is for another number of nodes", remedy) if wrong else None
