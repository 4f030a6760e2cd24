"""Rank runs by a metric, and say in what they differ."""

import itertools
import json
import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import UsageError
from gpuherd.agent.protocol.records import JobDescription, JobSummary
from gpuherd.core.errors import suggest

from . import curves, tags
from .curves import Curve
from .run import last_value, read_curves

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
_SAMPLE = 8
"""The number of runs whose whole curves are read to learn the metrics' names."""


@dataclass(frozen=True)
class Entrant:
    job: JobSummary
    folder: Path

    @cached_property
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

    def curve(self, metric: str) -> Curve | None:
        """That with this tag, or with the same meaning. A test score is never read off a validation curve."""
        if named := [curve for curve in self.curves if curve.tag == metric]:
            return named[-1]
        alike = curves.by_role(self.curves).get(tags.role(metric))
        return alike if alike and ("test" not in tags.words(metric) or "test" in tags.words(alike.tag)) else None

    def value(self, metric: str, tag: str = "") -> float | None:
        """From metrics.json, else the curve's last point. None if it is missing or no number.

        Knowing the curve's `tag` from another run saves reading all of it.
        """
        found = self.results.get(metric)
        if found is None and tag:
            found = last_value(self._node, tag, self.job.get("metrics", {}))
        if found is None:
            found = float(curve.value[-1]) if (curve := self.curve(metric)) else math.nan
        return found if math.isfinite(found) else None

    @property
    def packages(self) -> str | None:
        with suppress(OSError):
            return (self._node / "packages.txt").read_text(errors="replace")
        return None


def _numbers(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _numbers(each, f"{name}.{key}" if name else key)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield name, float(value)
    elif value is None:  # As strict JSON writes NaN.
        yield name, math.nan


class SeedGroup(NamedTuple):
    """Runs that differ only in a seed."""

    vars: dict[str, str]
    finished: int
    mean: float
    spread: float
    """The standard deviation."""
    tried: int
    """With those that failed, were stopped or have not ended, and so are not in the mean."""


@dataclass(frozen=True)
class Ranking:
    metric: str
    lower_is_better: bool
    runs: list[tuple[Entrant, float | None]]
    """Best first. Those that did not succeed, or have no value, come after all others."""

    @property
    def order(self) -> str:
        return "lowest first" if self.lower_is_better else "highest first"

    @cached_property
    def finished(self) -> list[tuple[Entrant, float]]:
        """Those that have a place."""
        return [(run, value) for run, value in self.runs if value is not None and run.job["state"] == "succeeded"]

    def seed_groups(self) -> list[SeedGroup]:
        """Those with two or more finished runs, best first."""
        names = {name for run, _ in self.runs for name in run.job["vars"]}
        seeds = {name for name in names if "seed" in tags.words(name)}
        groups: dict[str, tuple[dict[str, str], list[float | None]]] = {}
        for run, value in self.runs if seeds else ():
            job = run.job
            rest = {name: text for name, text in job["vars"].items() if name not in seeds}
            if len(rest) < len(job["vars"]):
                same = json.dumps(
                    [rest, job.get("code_digest"), job.get("input_digests"), job["command"]], sort_keys=True
                )
                groups.setdefault(same, (rest, []))[1].append(value if job["state"] == "succeeded" else None)
        found = [
            SeedGroup(rest, len(values), statistics.fmean(values), statistics.stdev(values), len(tried))
            for rest, tried in groups.values()
            if len(values := [value for value in tried if value is not None]) > 1
        ]
        return sorted(found, key=lambda group: group.mean, reverse=not self.lower_is_better)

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
        names = {name for each in digests for name in each}
        if data := sorted(name for name in names if len({each.get(name) for each in digests}) > 1):
            found.append(f"The runs differ in data: {', '.join(data)}.")
        lists = {frozenset(text.splitlines()) for text in {run.packages for run in runs} if text is not None}
        if len(lists) > 1:
            odd = sorted(line.removeprefix("# ") for line in frozenset.union(*lists) - frozenset.intersection(*lists))
            found.append(f"The runs differ in packages: {', '.join(odd[:8])}{' and more' * (len(odd) > 8)}.")
        return found

    def as_json(self) -> dict[str, object]:
        jobs = [
            {
                "place": place if place <= len(self.finished) else None,
                "id": run.job["id"],
                "name": run.job.get("name"),
                "state": run.job["state"],
                "cause": run.job.get("cause") or None,
                "vars": run.job["vars"],
                "value": value,
                "seconds": run.job["seconds"],
                "cost_usd": run.job["cost_usd"],
            }
            for place, (run, value) in enumerate(self.runs, 1)
        ]
        return {
            "version": VERSION,
            "metric": self.metric,
            "lower_is_better": self.lower_is_better,
            "jobs": jobs,
            "seeds": [group._asdict() for group in self.seed_groups()],
            "differences": self.differences(),
        }


def _split(asked: str) -> tuple[str, str]:
    return (asked[:-4], asked[-3:]) if asked.endswith((":min", ":max")) else (asked, "")


def direction(asked: str, flag: str = "--metric") -> tuple[str, bool]:
    """A metric's name without `:min` or `:max`, and whether lower is better. `flag` is the one that asked for it."""
    metric, said = _split(asked)
    words = set(tags.words(metric))
    if not said and bool(words & _LOW) == bool(words & _HIGH):
        raise UsageError(f"Is {metric} better low or high?", f"Say so with: {flag} {metric}:min, or {metric}:max")
    return metric, said == "min" if said else bool(words & _LOW)


def stopping_metric(job: JobDescription) -> str:
    """What `--stop-early` judged a job by, with `:min` or `:max`. Empty if nothing did."""
    rule = job.get("stop_early")
    return f"{rule['metric']}:{'min' if rule['lower_is_better'] else 'max'}" if rule else ""


def rank(runs: list[Entrant], asked: str = "") -> Ranking:
    """Rank runs. `asked` is a metric's name, with `:min` or `:max` where the name does not say which is better."""
    metric, said = _split(asked)
    # The latest runs that succeeded show best what a run logs.
    likely = sorted(runs, key=lambda run: (run.job["state"] != "succeeded", -run.job["submitted"]))
    sample = list(itertools.islice((run for run in likely if run.results or run.curves), _SAMPLE))
    saved = [name for run in runs for name, value in run.results.items() if math.isfinite(value)]
    usable = list(dict.fromkeys([*saved, *(curve.tag for run in sample for curve in run.curves)]))
    known = list(dict.fromkeys([*usable, *(name for run in runs for name in run.results)]))
    if not known and not any(run.job["attempts"] or run.job["state"] == "succeeded" for run in runs):
        raise UsageError("None of these runs has started.", f"See why: {fab('jobs')}")
    if not known:
        raise UsageError(
            "None of these runs has a metric.", "Write $OUTPUT_DIR/metrics.json, or log curves as docs/report.md says."
        )
    if not metric and len(rules := {stopping_metric(run.job) for run in runs}) == 1:
        metric, said = rule if (rule := _split(rules.pop()))[0] in usable else ("", "")
    metric = metric or _usual(usable or known)
    tag = next((curve.tag for run in (sample if metric in known else likely) if (curve := run.curve(metric))), "")
    if metric not in known and not tag:
        raise UsageError(f"None of these runs has a metric {metric!r}.", suggest(metric, known[:50]))
    _, low = direction(f"{metric}:{said}" if said else metric)

    def place(pair: tuple[Entrant, float | None]) -> tuple[bool, bool, float]:
        run, value = pair
        return value is None or run.job["state"] != "succeeded", value is None, (value or 0) * (1 if low else -1)

    return Ranking(metric, low, sorted(((run, run.value(metric, tag)) for run in runs), key=place))


def _usual(known: list[str]) -> str:
    """A score on held-out data if there is one. Validation goes before test, which must not be chosen on."""
    ordered = sorted(known, key=lambda name: "test" in tags.words(name))
    by_role = (name for role in _HELD_OUT for name in ordered if tags.role(name) == role)
    scores = (name for name in ordered if _HIGH & set(tags.words(name)) and "train" not in tags.words(name))
    losses = (name for name in ordered if tags.role(name) == "train_loss")
    return next(by_role, None) or next(scores, None) or next(losses, known[0])
