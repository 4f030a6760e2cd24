"""What a site's compute nodes have and can reach. A short job finds out, and leaves it in site.json."""

from __future__ import annotations

import contextlib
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
from ..protocol.records import Outcome
from ..system import disk, gpus, leases


class SlurmSite(TypedDict, total=False):
    version: int
    probe: str
    """The folder of the job that found out."""
    node: str
    online: bool
    cards: list[Sequence[Any]]


def read(root: Path) -> SlurmSite:
    return disk.read_record(root / "site.json", SlurmSite)


def is_offline(root: Path) -> bool:
    return read(root).get("online") is False


def gpu_count() -> int:
    """How many Slurm has given this process."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return 0 if given in ("", "NoDevFiles") else len(given.split(","))


def own_cards() -> list[gpus.Gpu]:
    """Not every site hides the others, so with no word from Slurm there are none."""
    if not gpu_count():
        return []
    stock = gpus.Stock()
    if stock.fault:
        raise GpuError(*stock.fault)
    return stock.usable


def reaches_index(root: Path) -> bool:
    """Whether an environment could be built from here. Nothing is installed but uv."""
    from ..environments.installers import Failed, Installers

    with contextlib.suppress(Failed, HerdError, OSError, subprocess.TimeoutExpired):
        tools = Installers(root)
        command = [tools.uv(), "pip", "compile", "--no-cache", "--no-deps", "--python", sys.executable, "-"]
        quick = {**tools.variables, "UV_HTTP_TIMEOUT": "10", "UV_HTTP_RETRIES": "1"}
        return not subprocess.run(command, input=b"pip", env=quick, capture_output=True, timeout=40).returncode
    return False


def main(root: str, probe: str) -> None:
    """The probe, on a compute node."""
    leases.in_use = True
    cards = own_cards()
    os.environ.update(login.variables(Path(root)))
    found = SlurmSite(version=1, probe=probe, node=os.environ["SLURMD_NODENAME"], online=reaches_index(Path(root)))
    disk.write_json(Path(root, "site.json"), {**found, "cards": cards})


def with_advice(job: JobFolder, outcome: Outcome) -> Outcome:
    """For a set-up that failed on a compute node for want of a network."""
    if outcome.cause != "setup":
        return outcome
    said = results.tail(job.folder / "setup.txt").decode(errors="replace").lower() + outcome.reason.lower()
    if is_offline(job.root) or not any(
        words in said for words in ("network", "failed to fetch", "dns", "resolve host")
    ):
        return outcome
    remedy = f"The compute nodes seem to be offline. To build on the login node: {fab('doctor')} && {fab('resume')}"
    return outcome._replace(remedy=remedy)
