"""What a site's compute nodes have and can reach. A short job finds out, and leaves it in site.json."""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Sequence, TypedDict

from ..environments import login
from ..jobs import results
from ..jobs.job_folder import JobFolder
from ..protocol.advice import fab
from ..protocol.errors import GpuError, HerdError
from ..protocol.records import JobRequest, Outcome
from ..system import disk, gpus, leases
from . import commands

_AMD_DEVICE = "/dev/kfd"
_NO_GPU_REMEDY = (
    "Leave that node out with `slurm: exclude=NODE`, and tell the site. To run on the CPU, put `gpus: 0` in "
    "workload.yaml. For a GPU of another make, write `slurm: gres=gpu:1` beside that."
)


class SlurmSite(TypedDict, total=False):
    version: int
    probe: str
    """The folder of the job that found out."""
    node: str
    online: bool
    cards: list[Sequence[Any]]
    fault: list[str]
    """The cause and the remedy, if the node did not have the GPU that Slurm gave."""


def read(root: Path) -> SlurmSite:
    return disk.read_record(root / "site.json", SlurmSite)


def is_offline(root: Path) -> bool:
    return read(root).get("online") is False


def gpu_count() -> int:
    """How many Slurm has given this process."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return 0 if given in ("", "NoDevFiles") else len(given.split(","))


def gpus_wanted(request: JobRequest) -> float | str | list[int]:
    """The job's `gpus`, but none where the site's own software is to use cards of AMD's, which gpuherd cannot see."""
    if request["environment"]["kind"] == "host" and os.path.exists(_AMD_DEVICE) and not gpus.program():
        return 0
    return request["about"]["needs"]["gpus"]


def own_cards(asked: float | str | list[int], booked: bool) -> list[gpus.Gpu]:
    """The cards of a job on this node. `asked` is the workload's `gpus`, and `booked` whether Slurm was asked for any.

    Raises if the job was given a GPU, or demands one, and none is found.
    """
    if not gpu_count():
        return [] if asked == 0 else _unnamed_cards(asked, booked)
    stock = gpus.Stock()
    if stock.usable or asked == 0:
        return stock.usable
    why = "nvidia-smi does not list it." if gpus.program() else "The node has no nvidia-smi."
    given = f"Slurm gave the job GPU {os.environ['CUDA_VISIBLE_DEVICES']} on {os.environ['SLURMD_NODENAME']}"
    raise GpuError(f"{given}, but it cannot be found. {stock.fault[0] if stock.fault else why}", _NO_GPU_REMEDY)


def _unnamed_cards(asked: float | str | list[int], booked: bool) -> list[gpus.Gpu]:
    """Where Slurm names no card. Some sites hand out whole nodes, and know nothing of the GPUs in them."""
    node, stock = os.environ["SLURMD_NODENAME"], gpus.Stock()
    # Many sites have nvidia-smi on every node, and it fails on those that have no GPU.
    cards, is_broken = stock.usable, bool(stock.fault) and gpus.has_device()
    if (cards or is_broken) and not booked and "gpu" in commands.own_node().get("Gres", ""):
        cards, is_broken = [], False  # They are other jobs', which not every site hides.
    if isinstance(asked, str):
        least = int(booked or is_broken)
        count = len(cards) if asked == "all" else 1
    else:
        least = count = len(asked) if isinstance(asked, list) else math.ceil(asked)
    if len(cards) < least:
        cause = f"The job needs {least} GPU{'s' * (least > 1)}, and finds {len(cards)} on {node}."
        remedy = f"Name a `partition` whose nodes have them, or lower `gpus` in workload.yaml. See: {fab('doctor')}"
        raise GpuError(" ".join([cause, *stock.fault[:1]]), remedy)
    busy = {each.card for each in gpus.occupying(cards)} if count < len(cards) else set()
    return sorted(sorted(cards, key=lambda card: card.number in busy)[:count])


def reaches_index(root: Path) -> bool:
    """Whether an environment could be built from here. Nothing is installed but uv."""
    from ..environments.installers import Failed, Installers

    with contextlib.suppress(Failed, HerdError, OSError, subprocess.TimeoutExpired):
        tools = Installers(root)
        command = [tools.uv(), "pip", "compile", "--no-cache", "--no-deps", "--python", sys.executable, "-"]
        quick = {**tools.variables, "UV_HTTP_TIMEOUT": "10", "UV_HTTP_RETRIES": "1"}
        return not subprocess.run(command, input=b"pip", env=quick, capture_output=True, timeout=40).returncode
    return False


def main(root: str, probe: str, booked: str) -> None:
    """The probe, on a compute node."""
    leases.in_use = True
    try:
        cards, fault = own_cards("all", bool(booked)), []
    except GpuError as error:
        cards, fault = [], [error.cause, error.remedy]
    os.environ.update(login.variables(Path(root)))
    found = SlurmSite(version=1, probe=probe, node=os.environ["SLURMD_NODENAME"], online=reaches_index(Path(root)))
    disk.write_json(Path(root, "site.json"), {**found, "cards": cards, "fault": fault})


def with_advice(job: JobFolder, outcome: Outcome) -> Outcome:
    """For a set-up that failed on a compute node for want of a network."""
    if outcome.cause != "setup":
        return outcome
    said = results.tail(job.folder / "setup.txt").decode(errors="replace").lower() + outcome.reason.lower()
    if is_offline(job.root) or not any(
        words in said for words in ("network", "failed to fetch", "dns", "resolve host", "dial tcp")
    ):
        return outcome
    remedy = f"The compute nodes seem to be offline. To build on the login node: {fab('doctor')} && {fab('resume')}"
    return outcome._replace(remedy=remedy)
