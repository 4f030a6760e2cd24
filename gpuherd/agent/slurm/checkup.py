"""`fab doctor` on a login node: the partitions, the stack's options, and a short job that tries a compute node."""

from __future__ import annotations

import os
import re
import shutil
import time
from pathlib import Path
from typing import Callable, Iterator, Literal, Mapping, Tuple

from ..environments import login
from ..protocol import damage
from ..protocol.errors import HerdError
from . import batch_script, commands, explanations, requests, site
from .commands import ENDED
from .submissions import LAG_SECONDS, first_taken, names_in
from .tracker import FASTEST

Finding = Tuple[str, Literal["ok", "warn", "fail"], str, str]
_PATIENCE = 60
"""Seconds for which the probe is waited for."""


def examine(root: Path, stack: Mapping[str, str], nap: Callable[[float], None]) -> Iterator[Finding]:
    try:
        commands.find(root)
        yield "Slurm", "ok", commands.run("sbatch", "--version").strip(), ""
        shapes = commands.shapes(requests.cluster_of(stack))
        yield from (("partition", "ok", explanations.describe(shape), "") for shape in shapes)
        if not shapes:
            yield "partition", "ok", "the site does not list them", ""
        about = damage.unknown_description("")
        about.update({"workload": "gpuherd-doctor", "needs": {"nodes": 1, "gpus": "one", "cpus": 1, "memory": 0}})
        options, said = first_taken(requests.choices(about, stack, shapes), shapes, _try_out)
        start = "".join(f"; a job would start at {each}" for each in re.findall(r"to start at (\S+)", said))
        yield "options", "ok", f"sbatch --test-only takes {' '.join(batch_script.as_words(stack)) or 'them'}{start}", ""
        yield from (("options", "warn", doubt, "") for doubt in requests.doubts(about, options, shapes))
        free = shutil.disk_usage(root).free
        yield "workDir", "ok", f"{root}, with {free / 1e9:,.0f} GB free on its disk; your quota may be less", ""
        about["timeout"] = 1
        short = requests.choices(about, stack, shapes)
        yield from _probe(root, next(each for each in short if each.get("gres") == options.get("gres")), nap)
    except commands.Refused as error:
        why = explanations.refusal(error.cause, stack, [])
        yield "options", "fail", why.cause, why.remedy
    except HerdError as error:
        yield "options" if error.code == commands.Refused.code else "Slurm", "fail", error.cause, error.remedy


def _try_out(options: Mapping[str, str]) -> str:
    return commands.run("sbatch", "--test-only", *batch_script.as_words(options), "--wrap=true", both=True)


def _submit(root: Path, options: Mapping[str, str]) -> Path:
    folder = root / "slurm" / "probes" / f"{time.time_ns():x}"
    folder.mkdir(parents=True)
    words = [str(root), str(folder), "booked" if requests.asks_for_gpus(options) else ""]
    script = batch_script.script(options, "Written by `fab doctor`, to try a compute node.", "site", *words)
    (folder / "probe.sbatch").write_bytes(script)
    words = batch_script.as_words({**options, "chdir": str(folder), "output": "slurm.out"})
    commands.submit([*words, str(folder / "probe.sbatch")])
    return folder


def _probe(root: Path, options: Mapping[str, str], nap: Callable[[float], None]) -> Iterator[Finding]:
    """One that is still in the queue from last time is waited for instead."""
    probes, cluster = root / "slurm" / "probes", requests.cluster_of(options)
    earlier = [Path(entry.folder) for entry in commands.queue(probes, cluster).values() if entry.state not in ENDED]
    folder, began, entry = earlier[0] if earlier else _submit(root, options), time.monotonic(), None
    due = began + FASTEST
    while "site.json" not in names_in(root) or site.read(root).get("probe") != str(folder):
        if time.monotonic() > due:
            entry, waited = commands.queue(probes, cluster).get((str(folder), 0)), time.monotonic() - began
            due += max(FASTEST, waited / 2)
            if entry and entry.state not in ENDED and waited > _PATIENCE:
                why = explanations.waiting(entry.reason, (entry.start or 0) - time.time())
                detail = f"A short job, {entry.id}, is to try one, and has not yet. {why.reason}"
                yield "compute node", "warn", detail, "It stays in the queue, and what it finds counts from then on."
                return
            if not entry or (entry.state in ENDED and (entry.state != "COMPLETED" or waited > _PATIENCE + LAG_SECONDS)):
                output = (folder / "slurm.out").read_text(errors="replace") if "slurm.out" in names_in(folder) else None
                why = explanations.ending(entry, output, began=False)
                yield "compute node", "fail", why.reason, why.remedy if why.cause == "not-shared" else "Try again."
                return
        nap(0.2)
    yield from _findings(root, site.read(root))


def _findings(root: Path, found: site.SlurmSite) -> Iterator[Finding]:
    cards = ", ".join(f"{card[2]} (driver {card[3]})" for card in found["cards"]) or "no GPU that nvidia-smi lists"
    yield "compute node", "ok", f"{found['node']} shares workDir, and has {cards}", ""
    if fault := found.get("fault"):
        yield "GPU", "fail", fault[0], fault[1]
    if found["online"]:
        yield "environments", "ok", "built inside each job's allocation, which reaches the package index", ""
        return
    os.environ.update(login.variables(root))
    if site.reaches_index(root):
        yield "environments", "ok", "built on the login node, since the compute nodes reach no package index", ""
    else:
        remedy = "Set the site's proxy or mirror in your profile there, or use its modules with `environment: host`."
        yield "environments", "warn", "neither the compute nodes nor the login node reach a package index", remedy
