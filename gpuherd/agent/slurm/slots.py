"""Give each running job a checkout of its own. They are used again, so their number is that of jobs at a time."""

from __future__ import annotations

import itertools
from pathlib import Path

from ..files.checkout import Checkout
from ..jobs.job_folder import JobFolder
from ..system import disk, leases


def _link(root: Path, checkout: str) -> Path:
    return root / "work" / f"{checkout}.slot"


def take(job: JobFolder, wanted: str) -> str:
    """The name of a checkout that is the job's until `release`."""
    (job.root / "work").mkdir(exist_ok=True)
    base = wanted.partition(".")[0]
    choices = itertools.chain([wanted, base], (f"{base}.{slot}" for slot in itertools.count(1)))
    return next(name for name in choices if leases.take(_link(job.root, name), job.id))


def release(job: JobFolder) -> None:
    """Call only when none of the job's processes is left. What a killed one wrote moves to the job's folder."""
    name = disk.read_json(job.folder / "request.json").get("checkout", "")
    if name and leases.holder_of(_link(job.root, name)) == job.id:
        checkout = Checkout(job.root, name)
        checkout.harvest()
        disk.remove(leases.link_of(checkout.lock))
        give_up(job, name)


def give_up(job: JobFolder, checkout: str) -> None:
    leases.release(_link(job.root, checkout), job.id)
