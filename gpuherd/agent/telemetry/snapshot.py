"""A job's latest readings and progress on this node, for `fab top`. Only the ends of files are read."""

from __future__ import annotations

import contextlib
import csv
import re
import time
from pathlib import Path

from ..jobs import results
from ..jobs.job_folder import Job
from ..protocol.replies import Reading, Snapshot
from ..system import gpus
from . import metric_logs, sampler, tensorboard

# `step 1,200  40%` or `step 1200/3000`. A bare percentage is as likely to be of an epoch or a download.
_PROGRESS = re.compile(r"\bstep:?\s+(\d[\d,]{,20})(?:\s+(\d{1,3})%|\s*/\s*(\d[\d,]{,20}))", re.IGNORECASE)


def take(job: Job) -> Snapshot:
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


def _scalars(job: Job) -> list[tensorboard.Scalar]:
    saved = {path: item for path, item in results.listing(job).items() if path.startswith(("outputs/", "files/"))}
    files = [(status.st_mtime, source) for path, (source, status) in saved.items() if tensorboard.is_event_file(path)]
    text = metric_logs.Curves(limit=1 << 21)
    if not files:
        text.read_files({path: source for path, (source, _) in saved.items()})
        text.read_printed(str(job.folder / "log.txt"), job.request["about"].get("metrics", {}))
    found = [tensorboard.Scalar(each.tag, each.modified, int(each.steps[-1]), each.values[-1]) for each in text.series]
    for _, source in sorted(files)[-3:]:
        for size in (1 << 15, 1 << 22):  # A picture can fill the shorter tail.
            data = _tail(Path(source), size)
            more = [
                scalar for start, end in tensorboard.records(data) for scalar in tensorboard.scalars(data[start:end])
            ]
            if more:
                break
        found += more
    return sorted(found, key=lambda scalar: scalar.time)


def printed_progress(job: Job) -> Snapshot:
    """The `step` that the log last named, and the `steps` that there are to be, as far as it gives them away."""
    found = Snapshot()
    for step, percent, total in _PROGRESS.findall(_tail(job.folder / "log.txt").decode(errors="replace"))[-1:]:
        found["step"] = int(step.replace(",", ""))
        if total or int(percent) >= 3:  # Below that, rounding makes the estimate worthless.
            found["steps"] = int(total.replace(",", "")) if total else found["step"] * 100 // int(percent)
    return found


def _progress(job: Job) -> Snapshot:
    """The latest value of each scalar, the step, steps a second, and the last step if the log gives it away."""
    attempts = job.state()["attempts"]
    since = (attempts[-1]["started"] if attempts else None) or float("inf")
    recent = [scalar for scalar in _scalars(job) if scalar.time >= since]
    found: Snapshot = {"scalars": {scalar.tag: scalar.value for scalar in recent}, **printed_progress(job)}
    if recent:
        last = max(reversed(recent[-50:]), key=lambda scalar: scalar.step)
        first = next(scalar for scalar in recent if scalar.tag == last.tag)
        found["stepped"] = recent[-1].time
        found["step"] = max(last.step, found.get("step", 0))
        if last.step > first.step and last.time > first.time:
            found["steps_per_s"] = (last.step - first.step) / (last.time - first.time)
    return found
