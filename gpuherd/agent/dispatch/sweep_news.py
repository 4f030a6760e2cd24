"""Leave word of a sweep's end for the guard, which tells the `notify` hook once for all of its jobs."""

from __future__ import annotations

import collections
import contextlib
import os
import time

from ..guard import on_host
from ..jobs import batches
from ..jobs.changes import changes_of
from ..protocol.batches import shown_state
from ..protocol.records import JobDescription, time_and_cost
from ..system import disk, process_runner
from .lasting_queue import LastingQueue


def announce(queue: LastingQueue, about: JobDescription) -> None:
    from ..guard.notifications import SweepNews

    root, stem = queue.root, about["sweep"].rpartition("-")[0]  # The ids of a sweep's jobs differ only after that.
    jobs = queue.records(job for job in queue.turns if job.startswith(stem))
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
            disk.write_json(path, news)
            changes_of(root).note()
            if on_host.has_hook(root):  # A host's guard has left with its last job.
                process_runner.detach(lambda: on_host.notify(root), [], os.devnull)
