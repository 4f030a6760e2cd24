"""Keep a running job's curve of the `--stop-early` metric in its curve.json, for whoever judges the sweep."""

from __future__ import annotations

import contextlib
import re
import time

from ..jobs import results
from ..jobs.job_folder import Job
from ..protocol import early_stopping
from ..protocol.errors import HerdError
from ..protocol.records import StopEarly
from ..protocol.replies import Snapshot
from ..system import disk
from . import metric_logs, snapshot, tensorboard

FILE_NAME = "curve.json"
_HELD_OUT = {"eval", "evaluation", "val", "valid", "validation", "dev"}


class CurveWriter:
    def __init__(self, job: Job, rule: StopEarly) -> None:
        self.job, self.rule = job, rule
        self._due, self._reports = 0.0, 0
        self._progress = Snapshot()
        self._length: float | None = None
        self._read: dict[str, int] = {}
        self._events: dict[str, list[float]] = {}

    def tend(self, now: bool = False) -> None:
        """Look again, unless that would take more than a fiftieth of a core."""
        if not now and time.monotonic() < self._due:
            return
        began = time.process_time()
        with contextlib.suppress(HerdError, OSError):
            values = self._values()
            if len(values) != self._reports:
                self._reports = len(values)
                self._estimate_length()
                curve = early_stopping.curve_of(values, self.rule["lower_is_better"], self._length)
                disk.write_json(self.job.folder / FILE_NAME, curve)
        self._due = time.monotonic() + max(0.2, 50 * (time.process_time() - began))

    def _estimate_length(self) -> None:
        """Only from a new line of progress. One that is several reports old would make the run seem far longer."""
        before, self._progress = self._progress, snapshot.printed_progress(self.job)
        if self._progress != before and self._progress.get("step") and self._progress.get("steps"):
            self._length = self._reports * self._progress["steps"] / self._progress["step"]

    def _values(self) -> list[float]:
        saved = {path: source for path, (source, _) in results.saved(self.job).items()}
        for path in sorted(filter(tensorboard.is_event_file, saved)):
            self._read_events(path, saved[path])
        if tag := _meant(self.rule["metric"], list(self._events)):
            return self._events[tag]
        text = metric_logs.Curves()
        text.read_files(saved)
        text.read_printed(str(self.job.folder / "log.txt"), self.job.request["about"].get("metrics", {}))
        by_tag = {series.tag: series.values for series in text.series}
        return by_tag.get(_meant(self.rule["metric"], list(by_tag)), [])

    def _read_events(self, path: str, source: str) -> None:
        """Only what has been added since the last time."""
        with open(source, "rb") as file:
            offset = file.seek(self._read.get(path, 0))
            data = file.read()
        for start, end in tensorboard.records(data):
            for scalar in tensorboard.scalars(data[start:end]):
                self._events.setdefault(scalar.tag, []).append(scalar.value)
            self._read[path] = offset + end + tensorboard.FOOTER


def _meant(metric: str, tags: list[str]) -> str:
    """The tag of that name, or else one with all its words, on validation data if there is a choice."""

    def words(name: str) -> set[str]:
        return {"val" if word in _HELD_OUT else word for word in re.findall("[a-z0-9]+", name.lower())}

    alike = [tag for tag in tags if words(metric) <= words(tag)]
    return min(alike, key=lambda tag: (tag != metric, "val" not in words(tag), len(tag)), default="")
