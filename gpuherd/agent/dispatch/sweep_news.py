"""Leave word of a sweep's end for the guard, which tells the `notify` hook once for all of its jobs."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from pathlib import Path
from typing import Sequence

from ..guard import on_host
from ..jobs import batches
from ..jobs.changes import changes_of
from ..protocol.batches import shown_state
from ..protocol.records import JobDescription, JobRecord, time_and_cost
from ..system import disk, process_runner
from .lasting_queue import LastingQueue


def is_of_sweep(job: str, about: JobDescription) -> bool:
    return job.startswith(about["sweep"].rpartition("-")[0])  # The ids of a sweep's jobs differ only after that.


def announce(queue: LastingQueue, about: JobDescription) -> None:
    root, jobs = queue.root, queue.records(job for job in queue.turns if is_of_sweep(job, about))
    if write(root, about, jobs) and on_host.has_hook(root):  # A host's guard has left with its last job.
        with contextlib.suppress(OSError):
            process_runner.detach(lambda: on_host.notify(root), [], os.devnull)


def write(root: Path, about: JobDescription, jobs: Sequence[JobRecord]) -> Path | None:
    """Returns the file of the news. None if that is no news, or cannot be written."""
    from ..guard.notifications import SweepNews

    news = SweepNews(
        id=about["sweep"],
        name=about.get("name") or about["workload"],
        states=dict(collections.Counter(map(shown_state, jobs))),
        seconds=time.time() - about["submitted"],
        usd=sum(time_and_cost(job["attempts"], time.time())[1] for job in jobs),
    )
    last = max((job["ended"] or 0 for job in jobs), default=0)
    path = batches.folder(root) / f"sweep-{about['sweep']}-{last:.3f}.news"
    with contextlib.suppress(OSError):
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            disk.write_json(path, news)
            changes_of(root).note()
            return path
    return None
