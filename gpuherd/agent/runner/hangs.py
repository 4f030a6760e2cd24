"""Notice a job that shows nothing new. One that spins in a collective keeps its GPU busy, so it never looks idle."""

from __future__ import annotations

import contextlib
import time

from ..jobs import results
from ..jobs.job_folder import Job
from ..protocol.errors import HerdError

REPORTED_AFTER = 1800.0
"""Seconds. Where the job has a shorter `hang_timeout`, it is half of that."""


class Output:
    """A job's log and files on this node, metrics among them."""

    def __init__(self, job: Job, hang_timeout: float | None) -> None:
        self.job, self.limit = job, hang_timeout or float("inf")
        self.suspect_after = min(REPORTED_AFTER, self.limit / 2)
        self._pause = min(60, self.suspect_after / 4)
        self._due, self._logged, self._files = time.monotonic() + self._pause, 0, 0

    def has_grown(self) -> bool:
        """Since it last looked, which it does only now and then."""
        if time.monotonic() < self._due:
            return False
        before = self._logged, self._files
        with contextlib.suppress(HerdError, OSError):
            self._logged = (self.job.folder / "log.txt").stat().st_size
            if self._logged == before[0]:
                files = (each for each in results.listing(self.job).items() if not results.only_grows(each[0]))
                self._files = hash(frozenset((path, *results.stamp(status)) for path, (_, status) in files))
        self._due = time.monotonic() + self._pause
        return before != (self._logged, self._files)
