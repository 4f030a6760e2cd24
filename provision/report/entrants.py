"""A run in a ranking, and its value of a metric."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from gpuherd.agent.protocol.records import JobSummary
from gpuherd.agent.telemetry import metric_names
from gpuherd.agent.telemetry.run_reader import RunMetrics

from ..jobs import find
from . import curves
from .curves import Curve
from .run import read_metrics

_END_BYTES = 1 << 15
"""Of each log. Ranking a thousand runs cannot read all their curves, and a last value needs only the end."""
_FEWEST_TO_AVERAGE = 20
Reading = tuple[list[RunMetrics], list[str]]
"""A job's runs, and sentences on what could not be read."""


@dataclass(frozen=True)
class Measure:
    """How a run's value is taken. Unless it says otherwise, that is the number in metrics.json or the last point."""

    metric: str
    lower_is_better: bool | None
    best_point: bool = False
    averaged: bool = False
    """The mean of the last tenth of the points."""

    def of(self, run: RunMetrics) -> float | None:
        """None if the run has no such metric, or its value is no number."""
        result = metric_names.same(self.metric, run.results)
        curve = metric_names.same(self.metric, run.curves)
        if curve and (self.best_point or not result):
            value = self._of_curve(np.frombuffer(run.curves[curve].series.values))
        else:
            value = run.results.get(result, math.nan)
        return value if math.isfinite(value) else None

    def _of_curve(self, values: curves.Array) -> float:
        if self.best_point:
            finite = values[np.isfinite(values)]
            return float((np.fmin if self.lower_is_better else np.fmax).reduce(finite, initial=np.nan))
        if self.averaged:
            return float(values[-max(1, len(values) // 10) :].mean())
        return float(values[-1])


@dataclass(frozen=True)
class Entrant:
    """A job, or one of the runs of a job that holds several."""

    job: JobSummary
    folder: Path
    part: str = ""
    """That run's folder among the job's results."""
    _kept: list[Reading] = field(default_factory=list, compare=False, repr=False)
    """The whole reading, once it has been made. The runs of one job share it."""

    @property
    def label(self) -> str:
        return f"{self.job['id']} {self.part.partition('/')[2]}".strip()

    @cached_property
    def settings(self) -> dict[str, str]:
        return find.settings(self.job)

    @property
    def has_succeeded(self) -> bool:
        return self.job["state"] == "succeeded"

    def _read(self, keep: bool = True) -> Reading:
        if self._kept:
            return self._kept[0]
        reader = read_metrics(self.folder / "node0", self.job)
        reading = reader.runs(), reader.problems
        if keep:
            self._kept.append(reading)
        return reading

    @cached_property
    def metrics(self) -> RunMetrics:
        runs, _ = self._read()
        return next((run for run in runs if run.folder == self.part), runs[-1])

    @cached_property
    def curves(self) -> list[Curve]:
        return curves.of_run(self.metrics)

    def curve(self, metric: str) -> Curve | None:
        """That of this very metric, however the run spells it."""
        by_tag = {curve.tag: curve for curve in self.curves}
        return by_tag.get(metric_names.same(metric, by_tag))

    def role_names(self, roles: Sequence[str]) -> list[str]:
        """The names of the curves that have these roles."""
        found = curves.by_role(self.curves)
        return [found[role].tag for role in roles if role in found]

    def offered(self, keep: bool) -> dict[str, str]:
        """The metrics of all the job's runs, but for those that are null. `keep` saves reading the job again."""
        found: dict[str, str] = {}
        for run in self._read(keep)[0]:
            nulls = {name for name, value in run.results.items() if math.isnan(value)} - run.curves.keys()
            found |= {name: split for name, split in run.offered.items() if name not in nulls}
        return found

    def counts_steps(self, metric: str) -> bool:
        """Whether the metric is a long curve by steps, whose points may each be of one batch."""
        curve = self.metrics.curves.get(metric) if metric not in self.metrics.results else None
        return bool(curve and not curve.series.per_epoch and len(curve.series) >= _FEWEST_TO_AVERAGE)

    def measured(self, measure: Measure) -> tuple[list[tuple["Entrant", float | None]], list[str]]:
        """Each of the job's runs with its value, and sentences on what could not be read."""
        runs, problems = self._read_the_end(measure) or self._read(keep=False)
        if len(runs) == 1:
            return [(self, measure.of(runs[0]))], problems
        return [(self._one_of(len(runs), run), measure.of(run)) for run in runs], problems

    def _read_the_end(self, measure: Measure) -> Reading | None:
        """None if only the whole logs can tell the value."""
        if self._kept or measure.best_point or measure.averaged:
            return None
        reader = read_metrics(self.folder / "node0", self.job, _END_BYTES)
        runs = reader.runs()
        if reader.is_whole:
            return runs, reader.problems
        if len(runs) == 1 and measure.metric in runs[0].results:
            return runs, []
        return (runs, []) if reader.sees_the_end and measure.metric in runs[0].curves else None

    def _one_of(self, count: int, run: RunMetrics) -> "Entrant":
        """It has Hydra's overrides among its values, and an equal share of the job's time and cost."""
        job = self.job.copy()
        job["vars"] = {**job["vars"], **dict(each.partition("=")[::2] for each in run.overrides)}
        job["seconds"], job["cost_usd"] = job["seconds"] / count, job["cost_usd"] / count
        if run.superseded:
            job["state"] = "interrupted"
        return Entrant(job, self.folder, run.folder, self._kept)

    @property
    def packages(self) -> str | None:
        with suppress(OSError):
            return (self.folder / "node0/packages.txt").read_text(errors="replace")
        return None
