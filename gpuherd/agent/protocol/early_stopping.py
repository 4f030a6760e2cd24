"""Whether a run of a sweep is clearly behind the others: asynchronous successive halving. Pure functions.

Runs are compared after equally many reports of the metric, which needs no clock and no common idea of a step.
"""

from __future__ import annotations

import bisect
import math
from typing import Sequence, TypedDict

MARKS = sorted({*range(1, 17), *(round(16 * 1.1**power) for power in range(200))})
"""The counts of reports at which a curve is kept."""
RUNGS = (1 / 8, 1 / 4, 1 / 2)
"""The parts of a run's length after which only the best third go on."""
NEARLY_DONE = 3 / 4
MARGIN, FIELD_MARGIN = 0.02, 0.1
"""A run may trail by the larger: this part of the value, or of the distance from the best run to the median."""
FEWEST_OTHERS = 2
"""At the first rung. Few come as far as the later ones, so there one will do."""
FEWEST_REPORTS = 4
"""Where the length of a run is not known yet."""


class Curve(TypedDict):
    values: list[float]
    """At each of the `MARKS` that it has reached. Lower is better."""
    reports: int
    length: float | None
    """The reports that the whole run makes, if that is known."""
    metric: str
    """The name under which the run logs it. Only curves of one name are compared."""


def curve_of(reported: Sequence[float], lower_is_better: bool, length: float | None, metric: str = "") -> Curve:
    """Each value is the mean of the last eighth of the reports up to there, since a single one is noisy."""
    tails = (reported[mark - 1 - mark // 8 : mark] for mark in MARKS[: bisect.bisect(MARKS, len(reported))])
    means = (sum(tail) / len(tail) * (1 if lower_is_better else -1) for tail in tails)
    values = [mean if math.isfinite(mean) else math.inf for mean in means]
    return Curve(values=values, reports=len(reported), length=length, metric=metric)


def is_behind(run: Curve, others: Sequence[Curve]) -> bool:
    others = [each for each in others if each.get("metric") == run.get("metric")]
    length = run["length"] or max((each["length"] or 0 for each in others), default=0)
    if length:
        rungs = [bisect.bisect_left(MARKS, length * part) for part in RUNGS]
        own = theirs = max((rung for rung in rungs if rung < len(run["values"])), default=-1)
        if own < 0 or run["reports"] > NEARLY_DONE * length:
            return False
    else:  # It may have only just begun, so it has to be worse than the leaders were at half its age.
        if run["reports"] < FEWEST_REPORTS:
            return False
        own = len(run["values"]) - 1
        theirs = bisect.bisect_left(MARKS, MARKS[own] / 2)
    rivals = sorted(each["values"][theirs] for each in others if theirs < len(each["values"]))
    if len(rivals) < (1 if length and own > rungs[0] and len(others) >= FEWEST_OTHERS else FEWEST_OTHERS):
        return False
    last_to_go_on, field = rivals[len(rivals) // 3], rivals[len(rivals) // 2] - rivals[0]
    margin = max(MARGIN * abs(last_to_go_on), FIELD_MARGIN * field if math.isfinite(field) else 0)
    return run["values"][own] > last_to_go_on + margin
