"""The rule of --stop-early, on made-up and on recorded curves."""

import json
import math
import random

from gpuherd.agent.protocol.early_stopping import curve_of, is_behind
from tests.rig import REPO


def falling(floor, reports, length=40):
    return curve_of([floor + 3 / (1 + step) for step in range(reports)], True, length)


OTHERS = [falling(floor, 40) for floor in (1, 2, 3, 4, 5)]


def test_a_run_that_trails_the_leader_is_behind_unless_it_is_a_near_tie():
    assert [is_behind(falling(floor, 8), OTHERS) for floor in (0.5, 1.05, 1.5, 9)] == [False] * 2 + [True] * 2


def test_of_two_runs_with_one_value_that_which_gains_fast_goes_on():
    slow_starter, level = ([2 + slope * (8 - report) for report in range(1, 9)] for slope in (0.4, 0.01))
    assert [is_behind(curve_of(each, True, 40), OTHERS) for each in (slow_starter, level)] == [False, True]


def test_no_run_is_judged_at_its_start_near_its_end_or_by_one_other():
    assert not is_behind(falling(9, 6), OTHERS)
    assert not is_behind(falling(9, 34), OTHERS)
    assert not is_behind(falling(9, 10), OTHERS[:1])


def test_the_one_run_that_has_come_as_far_is_enough():
    assert is_behind(falling(2, 10), [falling(1, 40), falling(4, 5)])


def test_a_leader_that_overfitted_later_or_logs_another_metric_sets_no_standard():
    overfitted = curve_of([0.1] * 20 + [5] * 20, True, 40)
    assert not is_behind(falling(2, 10), [overfitted, falling(2, 40)])
    assert not is_behind(falling(9, 10), [{**each, "metric": "train/loss"} for each in OTHERS])


def test_a_score_is_better_high():
    low, middle, high = (curve_of([score] * 10, False, 40) for score in (10, 20, 30))
    assert (is_behind(low, [middle, high]), is_behind(high, [low, middle])) == (True, False)


def test_a_run_that_diverged_is_behind_and_ends_no_other():
    diverged = curve_of([math.nan] * 10, True, 40)
    assert is_behind(diverged, OTHERS)
    assert not is_behind(falling(9, 10), [diverged, diverged])


def test_with_no_known_length_a_run_must_be_worse_than_the_leaders_were_at_half_its_age():
    others = [falling(floor, 8, None) for floor in (1, 1.1)]
    assert [is_behind(falling(floor, 8, None), others) for floor in (1.2, 2)] == [False, True]


def test_in_recorded_sweeps_the_best_run_survives_nine_times_in_ten_and_over_half_the_time_is_saved():
    kept, spent = [], []
    for sweep in json.loads((REPO / "benchmarks/recorded_sweeps.json").read_text()).values():
        low = sweep["lower_is_better"]
        for seed in range(25):
            runs, curves = [run["curve"] for run in random.Random(seed).sample(sweep["runs"], 16)], []
            for values in runs:
                cuts = (curve_of(values[:reports], low, 24) for reports in range(1, 25))
                curves.append(next(cut for cut in cuts if cut["reports"] == 24 or is_behind(cut, curves)))
            finished = [values[-1] for values, curve in zip(runs, curves, strict=True) if curve["reports"] == 24]
            kept.append((min if low else max)(values[-1] for values in runs) in finished)
            spent += [curve["reports"] / 24 for curve in curves]
    assert sum(kept) / len(kept) >= 0.9
    assert sum(spent) / len(spent) < 0.5
