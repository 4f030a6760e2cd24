"""`--stop-early` with no scheduler of ours: each run compares its curve with the others' in the shared folder."""

from __future__ import annotations

import time

from ..jobs.job_folder import Job
from ..protocol import early_stopping
from ..protocol.batches import STOPPED_EARLY
from ..protocol.early_stopping import Curve
from ..protocol.records import Outcome
from ..system import disk
from ..telemetry.sweep_curve import FILE_NAME
from .submissions import names_in


class Referee:
    def __init__(self, job: Job, sweep: list[str]) -> None:
        self.job, self.others = job, set(sweep) - {job.id}
        self._due, self._reports = 0.0, 0
        self._verdict: Outcome | None = None

    def _curve(self, job: str) -> Curve:
        return disk.read_record(Job(self.job.root, job).folder / FILE_NAME, Curve)

    def verdict(self) -> Outcome | None:
        """Judged anew after each report, but with at most a fiftieth of the time spent on the others' files."""
        if self._verdict or (began := time.monotonic()) < self._due:
            return self._verdict
        if (own := self._curve(self.job.id)) and own["reports"] != self._reports:
            self._reports = own["reports"]
            started = self.others.intersection(names_in(self.job.root / "jobs"))
            if early_stopping.is_behind(own, list(filter(None, map(self._curve, started)))):
                metric = self.job.request["about"]["stop_early"]["metric"]
                reason = f"Its {metric} was clearly behind after {own['reports']} reports."
                self._verdict = Outcome("cancelled", reason=reason, cause=STOPPED_EARLY)
        self._due = began + max(0.2, 50 * (time.monotonic() - began))
        return self._verdict

    def note_length(self) -> None:
        """A run that has succeeded tells the others how long a whole one is."""
        if own := self._curve(self.job.id):
            disk.write_json(self.job.folder / FILE_NAME, {**own, "length": own["reports"]})
