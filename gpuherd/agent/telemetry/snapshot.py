"""A job's latest readings and progress on this node, for `fab top`. Only the ends of files are read."""

from __future__ import annotations

import bisect
import contextlib
import csv
import math
import re
import time
from pathlib import Path

from ..jobs import results
from ..jobs.job_folder import JobFolder
from ..protocol.replies import Reading, Snapshot
from ..system import gpus
from . import run_reader, sampler

# `step 1,200  40%` or `step 1200/3000`. A bare percentage is as likely to be of an epoch or a download.
_PROGRESS = re.compile(r"\bstep:?\s+(\d[\d,]{,20})(?:\s+(\d{1,3})%|\s*/\s*(\d[\d,]{,20}))", re.IGNORECASE)
_MOST_BYTES = 1 << 21
_PACE_POINTS = 100
"""The pace is that of the last so many points."""


def take(job: JobFolder) -> Snapshot:
    folder = job.folder / "telemetry"
    return {
        **(_progress(job) if job.request["rank"] == 0 else Snapshot()),
        "now": time.time(),
        "host": next(iter(_latest(folder / sampler.HOST)), None),
        "gpus": _latest(folder / sampler.GPUS),
        "names": {row["gpu"]: row["name"] for row in _last_rows(folder / sampler.NAMES) if {"gpu", "name"} <= {*row}},
    }


def _tail(path: Path, size: int = 1 << 14) -> bytes:
    with contextlib.suppress(OSError):
        return results.tail(path, size)
    return b""


def _last_rows(path: Path) -> list[dict[str, str]]:
    lines = [line for line in _tail(path).decode(errors="replace").split("\n")[1:-1] if line.isprintable()]
    if not lines:
        return []
    with path.open(errors="replace") as file:
        columns = file.readline().strip().split(",")
    return [dict(zip(columns, row)) for row in csv.reader(lines) if len(row) == len(columns)]


def _latest(path: Path) -> list[Reading]:
    rows = [row for row in _last_rows(path) if "time" in row]
    return [{key: gpus.reading(cell) for key, cell in row.items()} for row in rows if row["time"] == rows[-1]["time"]]


def printed_progress(job: JobFolder) -> Snapshot:
    """The `step` that the log last named, and the `steps` that there are to be, as far as it gives them away."""
    found = Snapshot()
    for step, percent, total in _PROGRESS.findall(_tail(job.folder / "log.txt").decode(errors="replace"))[-1:]:
        found["step"] = int(step.replace(",", ""))
        if total or int(percent) >= 3:  # Below that, rounding makes the estimate worthless.
            found["steps"] = int(total.replace(",", "")) if total else found["step"] * 100 // int(percent)
    return found


def _progress(job: JobFolder) -> Snapshot:
    """The latest value of each scalar, the step, steps a second, and the last step if the log gives it away."""
    attempts = job.state()["attempts"]
    since = (attempts[-1]["started"] if attempts else None) or math.inf
    curves = run_reader.latest_run(job, _MOST_BYTES).curves
    recent = sorted((curve.logged, name) for name, curve in curves.items() if curve.logged >= since)
    found: Snapshot = {"scalars": {name: curves[name].series.values[-1] for _, name in recent}, **printed_progress(job)}
    if recent:
        furthest = max((curves[name].series for _, name in reversed(recent)), key=lambda series: series.steps[-1])
        steps, times = furthest.steps, furthest.times
        found["stepped"] = recent[-1][0]
        found["step"] = max(int(steps[-1]), found.get("step", 0))
        first = max(bisect.bisect_left(times, since), len(times) - _PACE_POINTS)
        if first < len(times) and times[-1] > times[first]:
            found["steps_per_s"] = (steps[-1] - steps[first]) / (times[-1] - times[first])
    return found
