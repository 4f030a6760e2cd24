"""Split a job's time into set-up, warm-up, steady running and wind-down. Only steady running is judged."""

from dataclasses import dataclass

import numpy as np

from .finding import SHORTEST
from .run import FetchedRun, Spans, inside

LONG_IDLE = 300.0
"""Seconds. Less than this can be a compile at the start, or a save at the end."""


@dataclass(frozen=True)
class Phases:
    setup: float
    """Building the environment and fetching inputs."""
    warmup: float
    """From the script's start to steady running: imports, preparing data, compiling."""
    wind_down: float
    spans: Spans
    stall: tuple[float, float] | None
    """When an unfinished job stopped making steps, and the last that is known of it."""

    @property
    def steady(self) -> float:
        return sum(end - start for start, end in self.spans)

    def seconds(self) -> dict[str, float]:
        return {"setup": self.setup, "warmup": self.warmup, "steady": self.steady, "wind_down": self.wind_down}


def split(run: FetchedRun) -> Phases:
    setup = warmup = wind_down = 0.0
    spans = []
    for attempt in run.attempts:
        ended = attempt["ended"]
        started = min(attempt["started"] or ended, ended)
        setup += started - attempt["began"]
        span = _stepping(run, started, ended) or _first_steps(run, started, ended)
        if not span or span[1] - span[0] < SHORTEST:
            span = _working(run, started, ended) or span
        start, end = span or (started, ended)
        if ended - end > max(LONG_IDLE, end - start):  # No mere last save: the job hung, or went on to other work.
            end = ended
        warmup, wind_down = warmup + start - started, wind_down + ended - end
        for before, after in _recompiles(run, start, end):
            spans.append((start, before))
            warmup, start = warmup + after - before, after
        spans.append((start, end))
    return Phases(setup, warmup, wind_down, spans, _stall(run, spans))


def _stall(run: FetchedRun, spans: Spans) -> tuple[float, float] | None:
    """A silence at the end that is far longer than any pause before it, such as that for a validation."""
    if not spans or run.job["state"] == "succeeded":
        return None
    curve = run.curve("step_time") or run.curve("train_loss")
    since, until = spans[-1][1], run.attempts[-1]["ended"]
    first = next((start for start, _ in spans if start >= run.attempts[-1]["began"]), spans[-1][0])
    pause = np.diff(curve.time[inside(curve.time, [(first, since)])]).max(initial=0) if curve else 0
    return (since, until) if until - since > max(LONG_IDLE, 3 * pause) else None


def _stepping(run: FetchedRun, started: float, ended: float) -> tuple[float, float] | None:
    """From the first training point that came at the usual pace, to the last."""
    curve = run.curve("step_time") or run.curve("train_loss")
    if not curve or len(curve := curve[inside(curve.time, [(started, ended)])]) < 5:
        return None
    pace = np.diff(curve.time) / np.maximum(1, np.diff(curve.step))
    early = pace[: min(5, len(pace) // 3)]
    slow = np.flatnonzero(early > 3 * np.median(pace))
    start, end = curve.time[slow[-1] + 1 if len(slow) else 0], curve.time[-1]
    return (float(start), float(end)) if end - start >= 0.5 else None  # Or they were all logged afterwards.


def _first_steps(run: FetchedRun, started: float, ended: float) -> tuple[float, float] | None:
    """A short job that times its steps, with too few points to tell their usual pace."""
    if not (curve := run.curve("step_time")) or ended - started >= LONG_IDLE:
        return None
    times = curve.time[inside(curve.time, [(started, ended)])]
    return (float(times[0]), float(times[-1])) if 0 < len(times) < 5 else None


def _recompiles(run: FetchedRun, start: float, end: float) -> Spans:
    """Up to three points at which the job's own step time leaps, as when a new shape is compiled. More are a habit."""
    curve = run.curve("step_time")
    if not curve or len(curve := curve[inside(curve.time, [(start, end)])]) < 10:
        return []
    leaps = np.flatnonzero((curve.value[1:] > 20 * np.median(curve.value)) & (np.diff(curve.time) >= SHORTEST))
    return [(float(curve.time[at]), float(curve.time[at + 1])) for at in leaps] if len(leaps) <= 3 else []


def _working(run: FetchedRun, started: float, ended: float) -> tuple[float, float] | None:
    """With no curves: while some GPU is at half its usual load or more. A compile before it shows as lone blips."""
    if run.job.get("neighbours"):  # The load may be theirs.
        return None
    edges = []
    for gpu in run.paid_gpus:
        rows = inside(gpu.readings["time"], [(started, ended)]) & np.isfinite(gpu.readings["utilisation"])
        times, load = gpu.readings["time"][rows], gpu.readings["utilisation"][rows]
        if len(load) < 3 or (usual := np.percentile(load[load > 0] if load.any() else load, 75)) < 3:
            continue
        busy = load >= usual / 2
        sustained = busy & (np.convolve(busy, np.ones(7))[3:-3] >= 3)
        # A reading covers a fraction of a second, so a starved GPU flickers and lone blips are all that it shows.
        flickers = busy.sum() >= 3 and sustained.sum() < max(5, busy.sum() / 2)
        if len(active := times[busy if flickers else sustained]):
            edges += [float(active[0]), float(active[-1])]
    return (min(edges), max(edges)) if edges else None
