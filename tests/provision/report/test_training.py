"""The rules for `training`, on made-up curves with noise."""

import math
import random

import pytest

from gpuherd.provision.report import training
from gpuherd.provision.report.run import load
from tests.made_up_runs import MadeUpRun


def settles(t):
    return 1 + 4 * math.exp(-15 * t)


def falls(t):
    return 1 + 4 * math.exp(-1.5 * t)


CASES = {
    "still falling": ("improving", falls, falls),
    "falling, with no validation": ("improving", falls, None),
    "a power law": ("improving", lambda t: 1 + (t + 0.01) ** -0.5, None),
    "level": ("converged", settles, settles),
    "level after a spike": ("converged", lambda t: settles(t) + 9 * (0.3 < t < 0.33), settles),
    "level after one overflow": ("converged", lambda t: math.inf if t == 0.5 else settles(t), settles),
    "level before the first validation": ("converged", settles, lambda t: 1.2),
    "heading for zero": ("converged", lambda t: 5 * math.exp(-15 * t), None),
    "validation turns up": ("overfitting", lambda t: 5 * math.exp(-4 * t), lambda t: settles(t) + 1.5 * t),
    "validation only rises": ("overfitting", falls, lambda t: 3 + 2 * t),
    "not a number": ("diverged", lambda t: falls(t) if t < 0.6 else math.nan, None),
    "a blow-up": ("diverged", lambda t: falls(t) * math.exp(20 * max(0, t - 0.7)), None),
    "a collapse to chance": ("diverged", lambda t: settles(t) if t < 0.7 else 4.5, None),
    "rising from the start": ("diverged", lambda t: 2 * math.exp(5 * t), None),
    "nothing learnt": ("unknown", lambda t: 2.3, lambda t: 2.3),
    "one bad validation": ("unknown", settles, lambda t: settles(t) + (t == 1)),
    "a rise that it never got over": ("unknown", lambda t: 2 + 14 * math.exp(-25 * t) if t < 0.3 else 5, None),
    "validation fails for good": ("unknown", falls, lambda t: falls(t) if t < 0.5 else math.nan),
    "no curve": ("unknown", None, None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict_follows_the_curves(tmp_path, case):
    verdict, train, held_out = CASES[case]
    for seed in range(10):
        run, dice = MadeUpRun(tmp_path / str(seed)), random.Random(seed)
        for tag, shape, points, noise in (("loss/train", train, 100, 0.03), ("loss/eval", held_out, 20, 0.003)):
            if shape:
                run.curve(tag, lambda t: shape(t) * dice.gauss(1, noise), points=points)  # noqa: B023
        found = training.judge(load(run.folder))
        assert found.verdict == verdict, (seed, found)


@pytest.mark.parametrize("points", [5, 6, 8])
def test_a_loss_that_falls_at_each_of_a_few_validations_has_not_converged(tmp_path, points):
    verdicts = []
    for seed in range(20):
        run, dice = MadeUpRun(tmp_path / str(seed)), random.Random(seed)
        run.curve("loss/eval", lambda t: 1.75 + 8 / (1 + 60 * t) ** 0.7 + dice.gauss(0, 0.01), points=points)  # noqa: B023
        verdicts.append(training.judge(load(run.folder)).verdict)
    assert set(verdicts) <= {"improving", "unknown"} and verdicts.count("improving") >= 15


def test_noise_alone_raises_no_alarm(tmp_path):
    verdicts = set()
    for seed in range(100):
        dice = random.Random(seed)
        run = MadeUpRun(tmp_path / str(seed))
        run.curve("loss", lambda t: settles(t) * dice.lognormvariate(0, 0.2), points=dice.choice([10, 30, 100]))  # noqa: B023
        run.curve("val_loss", lambda t: settles(t) * dice.gauss(1, 0.03), points=dice.choice([3, 6, 20]))  # noqa: B023
        verdicts.add(training.judge(load(run.folder)).verdict)
    assert not verdicts & {"overfitting", "diverged"}
    assert "converged" in verdicts


@pytest.mark.parametrize(("bleu", "verdict"), [(lambda t: 20 + 5 * t, "improving"), (25, "converged")])
def test_a_level_loss_with_a_rising_score_is_still_improving(tmp_path, bleu, verdict):
    run = MadeUpRun(tmp_path / "job").curve("loss/eval", settles, points=10).curve("bleu/eval", bleu, points=10)
    assert training.judge(load(run.folder)).verdict == verdict


@pytest.mark.parametrize(
    ("held_out", "verdict"), [(None, "unknown"), (lambda t: settles(t) - 0.03 * t, "unknown"), (settles, "converged")]
)
def test_under_a_decaying_rate_only_a_level_validation_loss_has_converged(tmp_path, held_out, verdict):
    run = MadeUpRun(tmp_path / "job").curve("loss/train", settles).curve("lr", lambda t: 1 - t)
    if held_out:
        run.curve("loss/eval", held_out, points=10)
    assert training.judge(load(run.folder)).verdict == verdict


@pytest.mark.parametrize(
    ("held_out", "points", "verdict"), [(falls, 2, "improving"), (lambda t: 3 + t, 2, "unknown"), (6, 1, "unknown")]
)
def test_a_few_bad_validations_outweigh_a_falling_training_loss(tmp_path, held_out, points, verdict):
    run = MadeUpRun(tmp_path / "job").curve("loss/train", falls).curve("loss/eval", held_out, points=points)
    found = training.judge(load(run.folder))
    assert found.verdict == verdict and "overfitting" in found.summary + found.advice


def test_a_curve_flattened_by_its_schedule_has_not_converged(tmp_path):
    run = MadeUpRun(tmp_path / "job").curve("loss/train", lambda t: 4 + 3 * (1 - t) ** 4).curve("lr", lambda t: 1 - t)
    assert training.judge(load(run.folder)).advice == "Train with a longer schedule."


@pytest.mark.parametrize(
    ("state", "log", "verdict"),
    [
        ("failed", "train-nmt: The loss is nan at step 7. Lower LR.", "diverged"),
        ("failed", "loss=inf\nloss=2.5\nOut of memory", "unknown"),
        ("succeeded", "loss: nan", "unknown"),
    ],
)
def test_a_job_that_dies_of_its_loss_has_diverged(tmp_path, state, log, verdict):
    run = MadeUpRun(tmp_path / "job", state=state).host()
    (run.folder / "node0/log.txt").write_text(log)
    assert training.judge(load(run.folder)).verdict == verdict


@pytest.mark.parametrize(
    ("parts", "said"), [(("box_loss", "cls_loss"), "was still falling"), (("g_loss", "d_loss"), "not judged")]
)
def test_a_loss_in_parts_is_judged_by_their_sum_unless_they_are_adversaries(tmp_path, parts, said):
    run = MadeUpRun(tmp_path / "job").curve(f"val/{parts[0]}", falls, points=20).curve(f"val/{parts[1]}", 1, points=20)
    assert said in training.judge(load(run.folder)).summary
