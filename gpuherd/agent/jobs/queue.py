"""A node's tickets: which jobs with a folder there have not ended, and when an exclusive one is admitted.

A concurrent job waits in `batches`, and has a ticket only once it has been started.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Iterator

from ..protocol.errors import HerdError
from ..protocol.records import FINAL, GpuShare, JobRequest
from ..system import disk
from . import batches
from .job_folder import Job, tickets


def unfinished(root: Path) -> Iterator[Job]:
    """The running jobs and those behind them, in order."""
    for ticket in tickets(root):
        job = Job(root, ticket.partition("_")[2])
        if job.state().get("state", "failed") not in FINAL:
            yield job
        else:
            with disk.locked(root / "queue.lock"):
                if job.saved_state().get("state", "failed") in FINAL:
                    job.leave_queue()


def booked(root: Path) -> Iterator[JobRequest]:
    """The requests of the concurrent jobs that are running here."""
    for job in unfinished(root):
        with contextlib.suppress(HerdError):
            if "lane" in (request := job.request):
                yield request


def exclusive(root: Path) -> dict[str, str]:
    """The state of each unfinished job that takes the whole cluster, by its ticket."""
    others = {request["about"]["id"] for request in booked(root)}
    jobs = {ticket: Job(root, ticket.partition("_")[2]) for ticket in tickets(root)}
    states = {ticket: job.saved_state().get("state", "failed") for ticket, job in jobs.items() if job.id not in others}
    return {ticket: state for ticket, state in states.items() if state not in FINAL}


def admit(job: Job) -> dict[str, GpuShare] | None:
    """The job's nodes, each with its GPUs, or None while it has to wait. Only the job's first node asks."""
    if not at_front(job):
        return None
    about, machines = job.request["about"], job.request["machines"]
    return {node: GpuShare.of(about["gpus_asked"], machines, rank) for rank, node in enumerate(about["nodes"])}


def at_front(job: Job) -> bool:
    """Whether it is the job's turn. If not, its state says whose it is."""
    first = next(unfinished(job.root), job)
    behind = _concurrent_ahead(job) if first.id == job.id else first.id
    if job.saved_state().get("behind") != behind:
        job.update(behind=behind)
    return behind is None


def _concurrent_ahead(job: Job) -> str | None:
    ahead = (batches.status(job.root) or batches.Status()).get("ahead", {})
    own = {ticket for ticket in tickets(job.root) if ticket.partition("_")[2] == job.id} if ahead else set()
    return next((other for other, after in ahead.items() if not own & {*after}), None)
