"""A node's queue: which jobs have not ended, and when one is admitted."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from ..protocol.records import FINAL, GpuShare
from ..system import disk
from .job_folder import Job, tickets


def unfinished(root: Path) -> Iterator[Job]:
    """The running job and those behind it, in order."""
    for ticket in tickets(root):
        job = Job(root, ticket.partition("_")[2])
        if job.state().get("state", "failed") not in FINAL:
            yield job
        else:
            with disk.locked(root / "queue.lock"):
                if job.saved_state().get("state", "failed") in FINAL:
                    job.leave_queue()


def admit(job: Job) -> dict[str, GpuShare] | None:
    """The job's nodes, each with its GPUs, or None while it has to wait. Only the job's first node asks."""
    if not at_front(job):
        return None
    about, machines = job.request["about"], job.request["machines"]
    return {node: GpuShare.of(about["gpus_asked"], machines, rank) for rank, node in enumerate(about["nodes"])}


def at_front(job: Job) -> bool:
    """Whether it is the job's turn. If not, its state says whose it is."""
    first = next(unfinished(job.root), job)
    behind = None if first.id == job.id else first.id
    if job.saved_state().get("behind") != behind:
        job.update(behind=behind)
    return behind is None
