"""Leave word of a sweep's end for the guard, which tells the `notify` hook once for all of its jobs."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from pathlib import Path

from ..guard import on_host
from ..guard.notifications import SweepNews
from ..jobs import batches
from ..protocol.batches import shown_state
from ..protocol.records import JobDescription
from ..system import disk, process_runner


def announce(root: Path, about: JobDescription) -> None:
    jobs = [job for job in batches.records(root) if job.get("sweep") == about["sweep"]]
    spells = [(each["ended"] or each["began"]) - each["began"] for job in jobs for each in job["attempts"]]
    prices = [each["hourly_usd"] for job in jobs for each in job["attempts"]]
    news = SweepNews(
        id=about["sweep"],
        name=about.get("name") or about["workload"],
        states=dict(collections.Counter(map(shown_state, jobs))),
        seconds=time.time() - about["submitted"],
        usd=sum(length * price for length, price in zip(spells, prices)) / 3600,
    )
    last = max((job["ended"] or 0 for job in jobs), default=0)
    path = batches.folder(root) / f"sweep-{about['sweep']}-{last:.3f}.news"
    with contextlib.suppress(OSError):
        if not path.exists():
            disk.write_json(path, news)
            if about["backend"] == "ssh":  # A host's guard has left with its last job.
                process_runner.detach(lambda: on_host.notify(root), [], os.devnull)
