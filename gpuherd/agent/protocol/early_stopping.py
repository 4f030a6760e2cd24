"""Whether a run of a sweep is clearly behind the others. Pure functions.

Runs are compared after equally many reports of the metric, which needs no clock and no common idea of a step. A run
that trails goes on for as long as it gains fast enough to catch up, as one with a long warm-up or more dropout does.
benchmarks/early_stopping.py replays real sweeps under these constants.
"""

from __future__ import annotations

import bisect
import math
from typing import Sequence, TypedDict

MARKS = sorted({*range(1, 17), *(round(16 * 1.1**power) for power in range(200))})
"""The counts of reports at which a curve is kept."""
TOO_EARLY, NEARLY_DONE = 1 / 6, 5 / 6
"""The parts of its length before and after which no run is stopped."""
CATCH_UP = 0.2
"""The part of its present pace at which a run is expected to close in on the leader."""
MARGIN = 0.04
"""A run may trail by this part of the leader's value at the start, and by ever less towards the end."""
NOISE_MARGIN = 0.25
"""It may also trail by this part of the jitter of its own curve."""
FEWEST_OTHERS = 2
FEWEST_REPORTS = 3


class Reports(TypedDict):
    values: list[float]
    """At each of the `MARKS` that it has reached. Lower is better."""
    reports: int
    length: float | None
    """The reports that the whole run makes, if that is known."""
    metric: str
    """The name under which the run logs it. Only curves of one name are compared."""


def curve_of(reported: Sequence[float], lower_is_better: bool, length: float | None, metric: str = "") -> Reports:
    """Each value is the mean of the last sixteenth of the reports up to there, since frequent ones are noisy."""
    tails = (reported[mark - 1 - (mark - 1) // 16 : mark] for mark in MARKS[: bisect.bisect(MARKS, len(reported))])
    means = (sum(tail) / len(tail) * (1 if lower_is_better else -1) for tail in tails)
    values = [mean if math.isfinite(mean) else math.inf for mean in means]
    return Reports(values=values, reports=len(reported), length=length, metric=metric)


def is_behind(run: Reports, others: Sequence[Reports]) -> bool:
    others = [each for each in others if each["values"] and each.get("metric") == run.get("metric")]
    if run["reports"] < FEWEST_REPORTS or len(others) < FEWEST_OTHERS:
        return False
    now = len(run["values"]) - 1
    length = run["length"] or max(each["length"] or 0 for each in others)
    if length:
        if MARKS[now] < TOO_EARLY * length or run["reports"] > NEARLY_DONE * length:
            return False
        done, theirs = MARKS[now] / length, now
    else:  # It may have only just begun, so it is set beside the others as they were at half its age.
        done, theirs = TOO_EARLY, bisect.bisect_left(MARKS, MARKS[now] / 2)
    # A run that was ahead then and has since overfitted or diverged sets no standard.
    rivals = [max(each["values"][theirs], each["values"][-1]) for each in others if theirs < len(each["values"])]
    leader = min(rivals, default=math.inf)
    return math.isfinite(leader) and _hope(run["values"], done) > leader + MARGIN * (1 - done) * abs(leader)


def _hope(values: list[float], done: float) -> float:
    """A run's present value, less what it may yet gain on the others. `done` is the part of its length that is over."""
    now = len(values) - 1
    if not math.isfinite(values[now]):
        return math.inf
    before = min(bisect.bisect_left(MARKS, round(0.75 * MARKS[now])), now - 1)
    # Learning curves are nearly straight over the logarithm of time.
    pace = max(0.0, values[before] - values[now]) / math.log(MARKS[now] / MARKS[before])
    late = values[bisect.bisect(MARKS, MARKS[now] // 2) :]
    bends = [abs(first - 2 * second + third) for first, second, third in zip(late, late[1:], late[2:])]
    finite = [bend for bend in bends if math.isfinite(bend)]
    jitter = sum(finite) / len(finite) if finite else 0.0
    return values[now] - CATCH_UP * pace * math.log(1 / done) - NOISE_MARGIN * jitter
