"""Tells the `notify` hook of one job, from that job's own process. It is for nodes on which no guard runs."""

from __future__ import annotations

import threading
from pathlib import Path

from ..jobs.job_folder import JobFolder
from ..protocol.budget import Limits
from . import on_host
from .ledgers import Forecast
from .notifications import Notifier

_PATIENCE = 20
"""Seconds for which a hook may keep a node that is paid for. Many compute nodes cannot reach it at all."""


class JobNotifier(Notifier):
    def __init__(self, job: JobFolder, sweep_news: Path | None = None) -> None:
        super().__init__(on_host.store_of(job.root), job.root, "node0")
        self.job, self.sweep_news = job, sweep_news

    def _look_at_jobs(self) -> None:
        """The folder is shared with thousands of others, which speak for themselves."""
        self._leads_a_job = True
        if self.job.saved_state():
            self._look_at(self.job)
        if self.sweep_news:
            self._tell_of_sweep(self.sweep_news)

    def tell(self) -> None:
        """Of the job's end or silence, and of its sweep's end."""
        thread = threading.Thread(target=self.finish, daemon=True)
        thread.start()
        thread.join(_PATIENCE)

    def tell_of_budget(self, limits: Limits, spent: float) -> None:
        """That it is nearly spent, unless another job has. The price in `limits` is that of all that are running."""
        end = limits.worth - limits.buys(spent)
        self.watch(Forecast(limits, seen=0, spent=spent, peers=[], cap=end, deadline=end))
        self.tell()
