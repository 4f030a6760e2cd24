"""A node's tickets: which of the jobs that have been started there have not ended."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Iterator

from ..protocol.errors import HerdError
from ..protocol.records import FINAL, JobRequest
from ..system import disk
from .job_folder import JobFolder, tickets


def unfinished(root: Path) -> Iterator[JobFolder]:
    """In the order in which they were started."""
    for ticket in tickets(root):
        job = JobFolder(root, ticket.partition("_")[2])
        if job.state().get("state", "failed") not in FINAL:
            yield job
        else:
            with disk.locked(root / "queue.lock"):
                if job.saved_state().get("state", "failed") in FINAL:
                    job.leave_queue()


def requests(root: Path) -> Iterator[JobRequest]:
    """Of the unfinished jobs, as far as they can be read."""
    for job in unfinished(root):
        with contextlib.suppress(HerdError):
            yield job.request
