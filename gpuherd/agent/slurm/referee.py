"""`--stop-early` with no scheduler of ours: each run compares its curve with the others' in the shared folder."""

from __future__ import annotations

import time

from ..jobs.job_folder import JobFolder
from ..protocol.early_stopping import Reports
from ..protocol.records import Outcome
from ..queue import rules
from ..system import disk
from .submissions import Submission


def curve_of(job: JobFolder) -> Reports:
    from ..telemetry.sweep_curve import FILE_NAME  # Not before the job has started.

    return disk.read_record(job.folder / FILE_NAME, Reports)


class Referee:
    def __init__(self, job: JobFolder, submission: Submission) -> None:
        self.job, self.submission = job, submission
        self._due, self._reports = 0.0, 0
        self._verdict: Outcome | None = None

    def verdict(self) -> Outcome | None:
        """Judged anew after each report, but with at most a fiftieth of the time spent on the others' files."""
        began = time.monotonic()
        if self._verdict or began < self._due:
            return self._verdict
        own = curve_of(self.job)
        if own and own["reports"] != self._reports:
            self._reports = own["reports"]
            self.submission.catch_up()
            journal = self.submission.journal
            running = {
                job: curve_of(JobFolder(self.job.root, job)) for job in journal.began if job not in journal.ended
            }
            curves = {job: curve for job, curve in running.items() if curve}
            self._verdict = rules.stop_early(journal, curves).get(self.job.id)
        self._due = began + max(0.2, 50 * (time.monotonic() - began))
        return self._verdict
