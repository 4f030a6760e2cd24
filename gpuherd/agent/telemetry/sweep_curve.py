"""Keep a running job's curve of the `--stop-early` metric in its curve.json, for whoever judges the sweep."""

from __future__ import annotations

import contextlib
import time

from ..jobs.job_folder import JobFolder
from ..protocol import early_stopping
from ..protocol.errors import HerdError
from ..protocol.records import StopEarly
from ..protocol.replies import Snapshot
from ..system import disk
from . import metric_names, run_reader, snapshot

FILE_NAME = "curve.json"


class CurveWriter:
    def __init__(self, job: JobFolder, rule: StopEarly) -> None:
        self.job, self.rule = job, rule
        self._due, self._reports = 0.0, 0
        self._progress, self._missing = Snapshot(), ""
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
            self._note_if_missing(run, name, ended=now)
            if name and len(values := run.curves[name].series.values) != self._reports:
                self._reports = len(values)
                self._estimate_length()
                curve = early_stopping.curve_of(values, self.rule["lower_is_better"], self._length, name)
                disk.write_json(self.job.folder / FILE_NAME, curve)
        self._due = time.monotonic() + max(0.2, 50 * (time.process_time() - began))

    def _note_if_missing(self, run: run_reader.RunMetrics, name: str, ended: bool) -> None:
        """A metric that has not come with two validations is likely misspelt. If it comes later, that is withdrawn."""
        offered, said = run.offered, ""
        others = metric_names.by_merit({each: offered[each] for each in run.curves})
        validations = [len(run.curves[each].series) for each in others if offered[each] != metric_names.TRAINING]
        if others and not name and (ended or max(validations, default=0) >= 2):
            said = f"--stop-early finds no curve {self.rule['metric']!r}, so it stops no run. "
            said += f"The runs report: {', '.join(others[:8])}."
        if said != self._missing:
            self._missing = said
            self.job.update(missing_metric=said)

    def _estimate_length(self) -> None:
        """Only from a new line of progress. One that is several reports old would make the run seem far longer."""
        before, self._progress = self._progress, snapshot.printed_progress(self.job)
        if self._progress != before and self._progress.get("step") and self._progress.get("steps"):
            self._length = self._reports * self._progress["steps"] / self._progress["step"]
