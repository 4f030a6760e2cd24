"""Rank runs by a metric, and say in what they differ."""

import json
import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gpuherd.agent.protocol.errors import UsageError
from gpuherd.agent.protocol.records import JobSummary
from gpuherd.core.errors import suggest

from . import curves, tags
from .curves import Curve
from .run import read_curves

VERSION = 1
_LOW = {
    "loss",
    "error",
    "err",
    "perplexity",
    "ppl",
    "wer",
    "cer",
    "mse",
    "mae",
    "rmse",
    "nll",
    "bpc",
    "fid",
    "seconds",
    "time",
}
_HIGH = {
    "accuracy",
    "acc",
    "bleu",
    "sacrebleu",
    "chrf",
    "f1",
    "auc",
    "auroc",
    "precision",
    "recall",
    "rouge",
    "map",
    "iou",
    "score",
    "reward",
    "top1",
    "top5",
}
_HELD_OUT = ("bleu", "accuracy", "eval_loss")


@dataclass(frozen=True)
class Entrant:
    job: JobSummary
    folder: Path

    @property
    def _node(self) -> Path:
        return self.folder / "node0"

    @cached_property
    def curves(self) -> list[Curve]:
        return read_curves(self._node, self.job.get("metrics", {}))[0]

    @cached_property
    def results(self) -> dict[str, float]:
        """The numbers in its metrics.json. A nested one is named like `test.bleu`."""
        for area in ("outputs", "files"):
            with suppress(OSError, ValueError, RecursionError, OverflowError):
                return dict(_numbers(json.loads((self._node / area / "metrics.json").read_bytes()), ""))
        return {}

    @property
    def metrics(self) -> list[str]:
        return [*self.results, *(curve.tag for curve in self.curves)]

    def curve(self, metric: str) -> Curve | None:
        named = [curve for curve in self.curves if curve.tag == metric]
        return named[-1] if named else curves.by_role(self.curves).get(tags.role(metric))

    def value(self, metric: str) -> float | None:
        """From metrics.json, else the curve's last point. None if it is missing or no number."""
        if metric in self.results:
            found = self.results[metric]
        else:
            found = float(curve.value[-1]) if (curve := self.curve(metric)) else math.nan
        return found if math.isfinite(found) else None

    @cached_property
    def packages(self) -> frozenset[str] | None:
        listed = self._node / "packages.txt"
        return frozenset(listed.read_text().splitlines()) if listed.exists() else None


def _numbers(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _numbers(each, f"{name}.{key}" if name else key)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield name, float(value)


@dataclass(frozen=True)
class Ranking:
    metric: str
    lower_is_better: bool
    runs: list[tuple[Entrant, float | None]]
    """Best first. Those that did not succeed, or have no value, come after all others."""

    @property
    def finished(self) -> list[tuple[Entrant, float]]:
        return [(run, value) for run, value in self.runs if value is not None and run.job["state"] == "succeeded"]

    def seed_groups(self) -> list[tuple[dict[str, str], int, float, float]]:
        """Runs that differ only in a seed: their other values, count, mean and standard deviation. Best first."""
        groups: dict[str, list[tuple[dict[str, str], float]]] = {}
        for run, value in self.finished:
            rest = {name: text for name, text in run.job["vars"].items() if "seed" not in tags.words(name)}
            if rest != run.job["vars"]:
                same = [rest, run.job.get("code_digest"), run.job.get("input_digests"), run.job["command"]]
                groups.setdefault(json.dumps(same, sort_keys=True), []).append((rest, value))
        found = [
            (group[0][0], len(values), statistics.fmean(values), statistics.stdev(values))
            for group in groups.values()
            if len(values := [value for _, value in group]) > 1
        ]
        return sorted(found, key=lambda group: group[2], reverse=not self.lower_is_better)

    def differences(self) -> list[str]:
        """Sentences on what differs besides the values. What an older job does not record is passed over."""
        runs = [run for run, _ in self.runs]
        found = []
        for label, values in {
            "code": {run.job["code_digest"] for run in runs if "code_digest" in run.job},
            "their command": {run.job["command"] for run in runs},
        }.items():
            found += [f"The runs differ in {label}: there are {len(values)} versions."] if len(values) > 1 else []
        digests = [run.job["input_digests"] for run in runs if "input_digests" in run.job]
        if data := sorted({name for each in digests for name in each if len({one.get(name) for one in digests}) > 1}):
            found.append(f"The runs differ in data: {', '.join(data)}.")
        lists = {run.packages for run in runs if run.packages is not None}
        if len(lists) > 1:
            odd = sorted(line.removeprefix("# ") for line in frozenset.union(*lists) - frozenset.intersection(*lists))
            found.append(f"The runs differ in packages: {', '.join(odd[:8])}{' and more' * (len(odd) > 8)}.")
        return found

    def as_json(self) -> dict[str, object]:
        jobs = [
            {
                "id": run.job["id"],
                "name": run.job.get("name"),
                "state": run.job["state"],
                "vars": run.job["vars"],
                "value": value,
                "seconds": run.job["seconds"],
                "cost_usd": run.job["cost_usd"],
            }
            for run, value in self.runs
        ]
        return {"version": VERSION, "metric": self.metric, "jobs": jobs, "differences": self.differences()}


def _split(asked: str) -> tuple[str, str]:
    return (asked[:-4], asked[-3:]) if asked.endswith((":min", ":max")) else (asked, "")


def direction(asked: str, flag: str = "--metric") -> tuple[str, bool]:
    """A metric's name without `:min` or `:max`, and whether lower is better. `flag` is the one that asked for it."""
    metric, said = _split(asked)
    words = set(tags.words(metric))
    if not said and bool(words & _LOW) == bool(words & _HIGH):
        raise UsageError(f"Is {metric} better low or high?", f"Say so with: {flag} {metric}:min, or {metric}:max")
    return metric, said == "min" if said else bool(words & _LOW)


def rank(runs: list[Entrant], asked: str = "") -> Ranking:
    """Rank runs. `asked` is a metric's name, with `:min` or `:max` where the name does not say which is better."""
    metric, said = _split(asked)
    known = list(dict.fromkeys(name for run in runs for name in run.metrics))
    if not known:
        raise UsageError(
            "None of these runs has a metric.", "Write $OUTPUT_DIR/metrics.json, or log curves as docs/report.md says."
        )
    metric = metric or _usual(known)
    if metric not in known and not any(run.curve(metric) for run in runs):
        raise UsageError(f"None of these runs has a metric {metric!r}.", suggest(metric, known[:50]))
    _, low = direction(f"{metric}:{said}" if said else metric)

    def place(pair: tuple[Entrant, float | None]) -> tuple[bool, bool, float]:
        run, value = pair
        return value is None or run.job["state"] != "succeeded", value is None, (value or 0) * (1 if low else -1)

    return Ranking(metric, low, sorted(((run, run.value(metric)) for run in runs), key=place))


def _usual(known: list[str]) -> str:
    """A score on held-out data if there is one. Validation goes before test, which must not be chosen on."""
    ordered = sorted(known, key=lambda name: "test" in tags.words(name))
    by_role = (name for role in _HELD_OUT for name in ordered if tags.role(name) == role)
    scores = (name for name in ordered if _HIGH & set(tags.words(name)) and "train" not in tags.words(name))
    losses = (name for name in ordered if tags.role(name) == "train_loss")
    return next(by_role, None) or next(scores, None) or next(losses, known[0])
