"""Rank runs by a metric, and say in what they differ."""

import json
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import UsageError
from gpuherd.agent.protocol.records import JobDescription
from gpuherd.agent.telemetry import metric_names
from gpuherd.agent.telemetry.metric_names import TEST, TRAINING, UNSAID, VALIDATION, Goal
from gpuherd.core.errors import suggest

from .entrants import Entrant, Measure

VERSION = 1
_SAMPLE = 8
"""The number of jobs whose whole curves are read to learn the metrics' names."""
_MOST_OTHERS, _MOST_PROBLEMS = 12, 3
_DATA = {VALIDATION: ", on validation data", TEST: ", on the test set", TRAINING: ", on the training set", UNSAID: ""}
_CAVEATS = {
    TEST: "The runs have no validation metric. A test score that was used to choose a run is too hopeful to report.",
    TRAINING: "The runs have no metric of held-out data, so the winner may only have overfitted most.",
}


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
    measure: Measure
    offered: dict[str, str]
    """Each metric that the runs have, with the data that it is of."""
    runs: list[tuple[Entrant, float | None]]
    """Best first. Those that did not succeed, or have no value, come after all others."""
    chosen: bool
    """Whether the metric was chosen for the user, who named none."""
    problems: list[str]
    """Sentences on what could not be read."""

    @property
    def metric(self) -> str:
        return self.measure.metric

    @property
    def split(self) -> str:
        return self.offered[self.metric]

    @cached_property
    def others(self) -> list[str]:
        """The other metrics on offer, the fittest to rank by first, each in one spelling."""
        spellings = {metric_names.meaning(self.metric): self.metric}
        for name in metric_names.by_merit(self.offered):
            spellings.setdefault(metric_names.meaning(name), name)
        return list(spellings.values())[1:]

    @property
    def lower_is_better(self) -> bool | None:
        """None if that is not known, and then no run has a place."""
        return self.measure.lower_is_better

    @property
    def order(self) -> str:
        if self.lower_is_better is None:
            return "in no order"
        return "lowest first" if self.lower_is_better else "highest first"

    @cached_property
    def finished(self) -> list[tuple[Entrant, float]]:
        """Those that have a place."""
        if self.lower_is_better is None:
            return []
        return [(run, value) for run, value in self.runs if value is not None and run.has_succeeded]

    @property
    def question(self) -> UsageError | None:
        """What the user must say before there can be a winner."""
        return _which_way(self.metric, "--metric") if self.lower_is_better is None else None

    def basis(self) -> list[str]:
        """Sentences on what the runs are ranked by, and what else they could be."""
        found = [f"Ranked by {self.metric}, {self.order}{_DATA[self.split]}."] if not self.question else []
        if self.measure.best_point:
            found.append("Each value is the best point of its curve.")
        if self.measure.averaged:
            found.append("Each value is the mean of the last tenth of its curve, since a point may be of one batch.")
        if self.chosen and self.split in _CAVEATS:
            found.append(_CAVEATS[self.split])
        if self.others:
            more = f" and {len(self.others) - _MOST_OTHERS} more" if len(self.others) > _MOST_OTHERS else ""
            found.append(f"Also on offer for --metric: {', '.join(self.others[:_MOST_OTHERS])}{more}.")
        return [*found, *self.problems[:_MOST_PROBLEMS]]

    def seed_groups(self) -> list[SeedGroup]:
        """Those with two or more finished runs, best first."""
        names = {name for run, _ in self.runs for name in run.settings}
        seeds = {name for name in names if "seed" in metric_names.words(name)}
        groups: dict[str, tuple[dict[str, str], list[float | None]]] = {}
        for run, value in self.runs if seeds and not self.question else ():
            job = run.job
            rest = {name: text for name, text in run.settings.items() if name not in seeds}
            if len(rest) < len(run.settings):
                same = json.dumps(
                    [rest, job.get("code_digest"), job.get("input_digests"), job["command"]], sort_keys=True
                )
                groups.setdefault(same, (rest, []))[1].append(value if run.has_succeeded else None)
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
                "run": run.part or None,
                "state": run.job["state"],
                "cause": run.job.get("cause") or None,
                "vars": run.job["vars"],
                "args": run.job.get("args", []),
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
            "split": self.split,
            "other_metrics": self.others,
            "notes": self.basis(),
            "jobs": jobs,
            "seeds": [group._asdict() for group in self.seed_groups()],
            "differences": self.differences(),
        }


def _which_way(metric: str, flag: str) -> UsageError:
    return UsageError(f"Is {metric} better low or high?", f"Say so with: {flag} {metric}:min, or {metric}:max")


def direction(asked: str, flag: str = "--metric") -> tuple[str, bool]:
    """A metric's name without `:min` or `:max`, and whether lower is better. `flag` is the one that asked for it."""
    metric, lower_is_better, _ = Goal.parse(asked)
    if lower_is_better is None:
        lower_is_better = metric_names.lower_is_better(metric)
    if lower_is_better is None:
        raise _which_way(metric, flag)
    return metric, lower_is_better


def rank(jobs: list[Entrant], asked: str = "") -> Ranking:
    """Rank the runs that these jobs hold. `asked` is as `--metric` takes it."""
    # The latest jobs that succeeded show best what a run logs.
    likely = sorted(jobs, key=lambda each: (not each.has_succeeded, -each.job["submitted"]))
    goal = Goal.parse(asked)
    offered = _on_offer(likely, goal.metric)
    if not offered and not any(each.job["attempts"] or each.has_succeeded for each in jobs):
        raise UsageError("None of these runs has started.", f"See why: {fab('jobs')}")
    if not offered:
        raise UsageError(
            "None of these runs has a metric.",
            "Write $OUTPUT_DIR/metrics.json, or log curves as docs/report.md says. "
            "For what they printed, add: --pattern 'val_loss=val loss ([0-9.]+)'",
        )
    if not goal.metric:
        stated = _stated_goal([each.job for each in likely], offered)
        if stated:
            low = stated.lower_is_better if goal.lower_is_better is None else goal.lower_is_better
            goal = Goal(stated.metric, low, goal.best_point or stated.best_point)
    by_merit = metric_names.by_merit(offered)
    metric = metric_names.resolve(goal.metric, offered) if goal.metric else next(iter(by_merit or offered))
    if not metric:
        raise UsageError(
            f"None of these runs has a metric {goal.metric!r}.", _instead(goal.metric, by_merit or [*offered])
        )
    low = metric_names.lower_is_better(metric) if goal.lower_is_better is None else goal.lower_is_better
    measure = Measure(metric, low, best_point=goal.best_point and low is not None)
    if not goal.metric and not goal.best_point and _may_be_of_one_batch(likely, metric, offered[metric]):
        measure = replace(measure, averaged=True)

    def place(pair: tuple[Entrant, float | None]) -> tuple[bool, bool, float]:
        run, value = pair
        worth = 0 if value is None or low is None else value if low else -value
        return value is None or not run.has_succeeded, value is None, worth

    measured = [each.measured(measure) for each in jobs]
    runs = sorted((pair for pairs, _ in measured for pair in pairs), key=place)
    problems = [f"{each.job['id']}: {said}" for each, (_, found) in zip(jobs, measured, strict=True) for said in found]
    return Ranking(measure, offered, runs, not goal.metric, problems)


def _on_offer(jobs: list[Entrant], asked: str) -> dict[str, str]:
    """The metrics of the first few jobs that have any, and of as many more as it takes to find that `asked` for."""
    offered: dict[str, str] = {}
    sampled = 0
    for job in jobs:
        if sampled >= _SAMPLE and (not asked or metric_names.resolve(asked, offered)):
            break
        own = job.offered(keep=sampled < _SAMPLE)
        offered |= {name: split for name, split in own.items() if name not in offered}
        sampled += bool(own)
    return offered


def _stated_goal(jobs: list[JobDescription], offered: Mapping[str, str]) -> Goal | None:
    """The latest job's `rank_by`, or else what `--stop-early` judged all the jobs by."""
    if stated := max(jobs, key=lambda job: job["submitted"]).get("rank_by"):
        return Goal.parse(stated)
    rule = jobs[0].get("stop_early")
    if rule and all(job.get("stop_early") == rule for job in jobs) and metric_names.resolve(rule["metric"], offered):
        return Goal(rule["metric"], rule["lower_is_better"])
    return None


def _may_be_of_one_batch(jobs: list[Entrant], metric: str, split: str) -> bool:
    if not (metric_names.meaning(metric).one_batch or split == TRAINING) or "epoch" in metric_names.words(metric):
        return False
    return any(job.counts_steps(metric) for job in jobs[:_SAMPLE])


def _instead(asked: str, names: list[str]) -> str:
    hint = suggest(asked, names[:50])
    return f"{hint} They have: {', '.join(names[:_MOST_OTHERS])}." if hint.startswith("Did") else hint
