"""Keep a running job's curve of the `--stop-early` metric in its curve.json, for whoever judges the sweep."""

from __future__ import annotations

import contextlib
import time

from ..jobs.job_folder import Job
from ..protocol import early_stopping
from ..protocol.errors import HerdError
from ..protocol.records import StopEarly
from ..protocol.replies import Snapshot
from ..system import disk
from . import run_reader, snapshot

FILE_NAME = "curve.json"


class CurveWriter:
    def __init__(self, job: Job, rule: StopEarly) -> None:
        self.job, self.rule = job, rule
        self._due, self._reports = 0.0, 0
        self._progress = Snapshot()
        self._length: float | None = None
        self._reader = run_reader.Reader(job.request["about"].get("metrics", {}))

    def tend(self, now: bool = False) -> None:
        """Look again, unless that would take more than a fiftieth of a core."""
        if not now and time.monotonic() < self._due:
            return
        began = time.process_time()
        with contextlib.suppress(HerdError, OSError):
            run = self._reader.look_at(self.job)[-1]
            name = run.curve_meant(self.rule["metric"])
            if name and len(values := run.curves[name].series.values) != self._reports:
                self._reports = len(values)
                self._estimate_length()
                curve = early_stopping.curve_of(values, self.rule["lower_is_better"], self._length, name)
                disk.write_json(self.job.folder / FILE_NAME, curve)
        self._due = time.monotonic() + max(0.2, 50 * (time.process_time() - began))

    def _estimate_length(self) -> None:
        """Only from a new line of progress. One that is several reports old would make the run seem far longer."""
        before, self._progress = self._progress, snapshot.printed_progress(self.job)
        if self._progress != before and self._progress.get("step") and self._progress.get("steps"):
            self._length = self._reports * self._progress["steps"] / self._progress["step"]
