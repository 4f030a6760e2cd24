"""The rule of --stop-early, on made-up curves."""

import math
import random

from gpuherd.agent.protocol.early_stopping import curve_of, is_behind


def falling(floor, reports, length=40):
    return curve_of([floor + 3 / (1 + step) for step in range(reports)], True, length)


OTHERS = [falling(floor, 40) for floor in (1, 2, 3, 4, 5)]


def test_only_the_best_third_go_on_at_a_rung():
    assert [is_behind(falling(floor, 5), OTHERS) for floor in (0.5, 1.9, 2.1, 2.5, 9)] == [False] * 3 + [True] * 2


def test_no_run_is_judged_at_its_start_near_its_end_or_by_one_other():
    assert not is_behind(falling(9, 4), OTHERS)
    assert not is_behind(falling(9, 31), OTHERS)
    assert not is_behind(falling(9, 10), OTHERS[:1])


def test_a_near_tie_with_the_leader_goes_on_in_a_wide_field():
    assert [is_behind(falling(floor, 5), [falling(1, 5), falling(3, 5)]) for floor in (1.1, 1.3)] == [False, True]


def test_at_a_later_rung_the_one_run_that_has_come_as_far_is_enough():
    assert is_behind(falling(2, 10), [falling(1, 40), falling(4, 5)])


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


def test_in_noisy_sweeps_the_best_run_nearly_always_survives_and_half_the_time_is_saved():
    found, spent = 0, 0
    for seed in range(30):
        dice, curves, finished = random.Random(seed), [], []
        floors = [dice.uniform(1, 3) for _ in range(16)]
        for floor in floors:
            values = []
            while len(values) < 40 and not (values and is_behind(curve_of(values, True, 40), curves)):
                values.append(floor + 3 / (1 + len(values)) + dice.gauss(0, 0.05))
            curves.append(curve_of(values, True, 40))
            spent += len(values)
            finished += [floor] * (len(values) == 40)
        found += min(finished) == min(floors)
    assert found >= 29
    assert spent / (30 * 16 * 40) <= 0.55
