"""How training went, from the loss curves. docs/report.md explains the verdicts."""

import math
import re
from dataclasses import replace

import numpy as np

from gpuherd.agent.telemetry import metric_names

from .curves import Array, Curve
from .finding import Finding, brief
from .run import FetchedRun

FEWEST_TRAIN, FEWEST_EVAL = 8, 5
_NAN_IN_LOG = re.compile(r"\bloss(?: is| was| became)?[\s:=]+-?(nan|inf)\b", re.IGNORECASE)
_CALM_DOWN = "Lower the learning rate, warm up for longer and clip the gradients."
_FLATTENED = "Train with a longer schedule, and see whether it ends lower."


def judge(run: FetchedRun) -> Finding:
    train, held_out = run.curve("train_loss"), run.curve("eval_loss")
    if any(curve and np.isnan(curve.time[0]) for curve in (train, held_out)):  # Set side by side by their progress.
        train, held_out = (each and replace(each, time=each.step / max(1, each.step[-1])) for each in (train, held_out))
    found, unchecked = _not_a_number(run, train or held_out), _validation_failed(held_out)
    train, held_out = (curve and curve[np.isfinite(curve.value)] for curve in (train, held_out))
    found = found or _blown_up(train) or unchecked
    found = found or _no_plain_loss(run) or _overfitting(train, held_out) or _trend(train, held_out, run.curve("lr"))
    if found.verdict in ("improving", "converged"):
        found = _contradicted(train, held_out) or found
    if found.level:
        found = _score_rising(run.curve("bleu"), "BLEU") or _score_rising(run.curve("accuracy"), "accuracy") or found
    figures: dict[str, float | str] = {}
    for name, curve in (("train_loss", train), ("eval_loss", held_out)):
        if curve:
            first, last, best = curve.value[0], curve.value[-1], curve.value.min()
            figures |= {f"{name}_first": float(first), f"{name}_best": float(best), f"{name}_last": float(last)}
            figures |= {f"{name}_points": len(curve), f"{name}_tag": f"{curve.tag} in {curve.folder}"}
    for role in ("bleu", "accuracy"):
        if curve := run.curve(role):
            figures[f"{role}_last"] = float(curve.value[-1])
    return replace(found, evidence={**found.evidence, **figures})


def _no_plain_loss(run: FetchedRun) -> Finding | None:
    """A finding if the only losses are of a kind that need not fall, such as a GAN's."""
    if run.curve("train_loss") or run.curve("eval_loss"):
        return None
    tags = dict.fromkeys(curve.tag for node in run.nodes for curve in node.curves)
    losses = [tag for tag in tags if metric_names.meaning(tag).kind == metric_names.LOSS]
    if not losses:
        return None
    summary = f"These losses are drawn but not judged, since they need not fall: {', '.join(losses[:6])}."
    return Finding("unknown", summary, "If the job minimises one loss, log that too, as `loss` and `val_loss`.")


def _noise(values: Array) -> float:
    """The standard deviation of one point about the trend, from second differences, which ignore a slope."""
    return float(np.median(np.abs(np.diff(values, 2)))) / 1.65 if len(values) > 2 else 0.0


def _levels(curve: Curve, count: int) -> Array:
    """The medians of `count` equal stretches."""
    return np.array([np.median(part) for part in np.array_split(curve.value, min(count, len(curve)))])


def _after_last_finite(curve: Curve) -> int:
    good = np.flatnonzero(np.isfinite(curve.value))
    return int(good[-1] + 1) if len(good) else 0


def _validation_failed(held_out: Curve | None) -> Finding | None:
    if not held_out or (since := _after_last_finite(held_out)) == len(held_out):
        return None
    summary = f"The validation loss has been {held_out.value[-1]} since step {held_out.step[since]:,.0f}."
    return Finding("unknown", summary, "Validate in fp32, and look for empty or damaged examples in that set.")


def _not_a_number(run: FetchedRun, loss: Curve | None) -> Finding | None:
    forgiven = int(run.job["state"] == "running")  # Under fp16 a lone overflow is routine, and the next point is fine.
    if loss and (since := _after_last_finite(loss)) < len(loss) - forgiven:
        summary = f"The loss has been {loss.value[-1]} since step {loss.step[since]:,.0f}."
        return Finding("diverged", summary, _CALM_DOWN, {"diverged_at_step": int(loss.step[since])})
    for node in run.nodes if run.job["state"] == "failed" else ():
        last_mention = [line for line in node.last_words.splitlines() if re.search(r"(?i)\bloss\b", line)][-1:]
        if said := _NAN_IN_LOG.search("".join(last_mention)):
            return Finding("diverged", f"The job failed, and {node.name}'s log says: {said[0]}.", _CALM_DOWN)
    return None


def _blown_up(train: Curve | None) -> Finding | None:
    """The loss ends far above its best: it has lost over half of what it had gained."""
    if not train or len(train) < FEWEST_EVAL:
        return None
    levels = _levels(train, min(20, max(len(train) // 3, FEWEST_EVAL)))
    first = float(np.median(train.value[:3]))
    best, last = min(levels.min(), first), float(np.median(train.value[-max(3, len(train) // 20) :]))
    noise = _noise(train.value[: max(5, (levels.argmin() + 1) * len(train) // len(levels))])
    if last - best <= max((max(first, train.value[0]) - best) / 2, abs(best) / 2, 4 * noise):
        return None
    return Finding("diverged", f"The training loss rose from {brief(best)} to {brief(last)}.", _CALM_DOWN)


def _overfitting(train: Curve | None, held_out: Curve | None) -> Finding | None:
    """The held-out loss has turned upwards and stayed there, while the training loss went on falling."""
    if not held_out or len(held_out) < 3:
        return None
    values, best = held_out.value, int(held_out.value.argmin())
    end = values[-max(2, len(values) // 10) :]
    rise = float(np.median(end) - values[best])
    margin = max(0.03 * abs(values[best]), 0.01 * (values[0] - values[best]))
    if rise <= margin or values[-1] - values[best] <= margin:
        return None
    noise = _noise(values[len(values) // 4 :])
    if rise <= 4 * noise and len(values) - best > 3:
        return None
    turn = f"The validation loss was lowest at step {held_out.step[best]:,.0f}"
    turn += f" ({brief(values[best])}) and has risen to {brief(values[-1])}"
    if train and min(end) - values[best] > max(margin, 4 * noise):
        # By time, since one curve may count epochs and the other batches.
        since = train.value[min(np.searchsorted(train.time, held_out.time[best]), len(train) - 1) :]
        if held_out.step[-1] >= 0.8 * train.step[-1]:
            since = train.value[min(np.searchsorted(train.step, held_out.step[best]), len(train) - 1) :]
        stretch = max(1, len(since) // 5)
        then, now = float(np.median(since[:stretch])), float(np.median(since[-stretch:]))
        if then - now > 0.01 * abs(then):
            return Finding(
                "overfitting",
                f"{turn}, while the training loss fell from {brief(then)} to {brief(now)}.",
                f"Stop near step {held_out.step[best]:,.0f}. To get further, add data or dropout.",
                {"best_step": int(held_out.step[best])},
            )
    advice = "Validate more often." if train else "Log the training loss too."
    return Finding("unknown", f"{turn}, but it is not clear why.", advice)


def _contradicted(train: Curve | None, held_out: Curve | None) -> Finding | None:
    """A finding if the two losses disagree.

    Too few validations to show a trend can still cast doubt on that of the training loss.
    """
    if not train or not held_out or len(held_out) >= FEWEST_EVAL:
        return None
    best, last = held_out.value.min(), held_out.value[-1]
    if last - best > 0.01 * abs(best):
        summary = f"The validation loss rose from {brief(best)} to {brief(last)}"
    elif last > train.value[0] and held_out.time[-1] >= train.time[len(train) // 2]:
        summary = f"The validation loss of {brief(last)} is above the first training loss"
    else:
        return None
    summary += f", but it has only {len(held_out)} point{'s' * (len(held_out) > 1)}."
    return Finding("unknown", summary, "It may be overfitting. Validate more often, or add data.")


def _late_noise(curve: Curve) -> float:
    """The noise past the first third, whose steep bend would pass for noise."""
    return _noise(curve.value[len(curve) // 3 :])


def _error(curve: Curve) -> float:
    """The standard error of the difference between two fifths' medians."""
    return 1.8 * _late_noise(curve) / math.sqrt(len(curve) / 5)


def _score_rising(score: Curve | None, name: str) -> Finding | None:
    """A finding if a score still rises. A score often goes on rising after the loss has levelled off."""
    if not score or len(score) < FEWEST_EVAL or not np.isfinite(score.value).all():
        return None
    middle, late, last = _levels(score, 5)[2:]
    if not middle < late < last or last - middle <= max(0.03 * abs(last), 3 * _error(score)):
        return None
    summary = f"The loss hardly moves, but {name} rose from {brief(middle)} to {brief(last)} in the second half."
    return Finding("improving", summary, f"Train for longer, and judge it by {name}.")


def _trend(train: Curve | None, held_out: Curve | None, lr: Curve | None) -> Finding:
    if held_out and len(held_out) >= FEWEST_EVAL:
        curve, name = held_out, "validation loss"
    elif train and len(train) >= FEWEST_TRAIN:
        curve, name = train, "training loss"
    elif train or held_out:
        return Finding("unknown", "The loss has too few points to judge.", "Train for longer.")
    else:
        advice = (
            "If the job trains a model, log its loss to TensorBoard, CSV or JSON lines under $OUTPUT_DIR. "
            "If it prints it, add a line like this to workload.yaml: metrics: {loss: 'loss ([0-9.]+)'}"
        )
        return Finding("unknown", "There is no loss curve among the outputs.", advice)
    fifths = _levels(curve, 5)
    # The first validation can come after most of the fall.
    first = max(curve.value[0], fifths[0], train.value[0] - 3 * _noise(train.value) if train else -np.inf)
    last, gain, error = fifths[-1], first - fifths[-1], _error(curve)
    scale = max(abs(last), gain / 5, 1e-12)  # A loss that heads for zero would otherwise improve for ever.
    recent, longer = fifths[3] - last, fifths[2] - last
    evidence: dict[str, float | str] = {"last_fifth_drop": float(recent), "noise": float(error)}
    annealed = bool(lr and lr.value[-1] < 0.2 * lr.value.max())
    # With few points a smooth bend passes for noise, but noise seldom falls every time and each time by less.
    drops = -np.diff(fifths)
    smooth = drops[-1] > 0 and (np.diff(drops) < 0).all()
    caveat = " There are too few validations to rule out overfitting." * (curve is train)
    if recent > max(0.01 * scale, 0 if smooth else 3 * error):
        summary = f"The {name} was still falling: from {brief(fifths[3])} to {brief(last)} in the last fifth."
        return Finding("improving", summary + caveat, "Train for longer.", evidence)
    # A decaying learning rate flattens any curve at its end, and noise can hide a slope from one fifth.
    if longer > max(0.03 * scale, 3 * error) and (annealed or recent > longer / 4):
        summary = f"The {name} fell from {brief(fifths[2])} to {brief(last)} in the second half."
        return Finding("improving", summary + caveat, "Train with a longer schedule.", evidence)
    if gain <= max(0.05 * abs(fifths[0]), 6 * error):
        summary = f"The {name} has hardly moved: from {brief(fifths[0])} to {brief(last)}."
        return Finding("unknown", summary, "Check the learning rate and the labels.", evidence)
    if last - (best := _levels(curve, 20).min()) > max(0.2 * scale, 8 * _late_noise(curve)):
        summary = f"The {name} was {brief(best)} once, and has not come back from {brief(last)}."
        return Finding("unknown", summary, f"Go back to a checkpoint from before the rise. {_CALM_DOWN}", evidence)
    if abs(longer) <= max(0.02 * scale, min(0.05 * scale, 3 * error)) and 3 * error < 0.1 * gain:
        if annealed and (curve is train or longer > 0.005 * scale):
            summary = f"The {name} is nearly level at {brief(last)}, but a decaying learning rate flattens any curve."
            return Finding("unknown", summary, _FLATTENED, evidence, level=True)
        summary = f"The {name} has levelled off at {brief(last)}."
        advice = "More steps will buy little. To do better, change the model or the data."
        if curve is train:
            advice = "More steps will buy little. Log loss/eval often enough to rule out overfitting."
        return Finding("converged", summary, advice, evidence, level=True)
    summary = f"The {name} is at {brief(last)}, and neither clearly falling nor clearly level."
    return Finding("unknown", summary, "Train for longer, or validate on more data.", evidence)
