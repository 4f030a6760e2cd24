"""Replay recorded sweeps under `--stop-early` and under Optuna's pruners: `python benchmarks/early_stopping.py`.

A replay draws 16 of a sweep's 32 runs in a random order, and runs them one at a time or four at a time. It counts as
kept if the run with the best last value is not stopped. Time is counted in reports, of which each run has 24.
The rule's constants were tuned on four of the sweeps. The two that are held out were recorded afterwards.
"""

import json
import math
import random
import statistics
from pathlib import Path

import optuna
from bench_rig import report

from gpuherd.agent.protocol import early_stopping

SWEEPS = json.loads(Path(__file__).with_name("recorded_sweeps.json").read_text())
RUNS, REPORTS, REPLAYS = 16, 24, 100


class Ours:
    def __init__(self, lower_is_better, knows_length=True):
        self.lower_is_better, self.length, self.curves = lower_is_better, REPORTS if knows_length else None, {}

    def stops(self, run, values):
        length = REPORTS if len(values) == REPORTS else self.length
        self.curves[run] = early_stopping.curve_of(values, self.lower_is_better, length)
        return early_stopping.is_behind(self.curves[run], [each for key, each in self.curves.items() if key != run])


class Pruner:
    def __init__(self, lower_is_better, pruner):
        direction = "minimize" if lower_is_better else "maximize"
        self.study, self.trials = optuna.create_study(study_name="replay", direction=direction, pruner=pruner), {}

    def stops(self, run, values):
        trial = self.trials[run] = self.trials.get(run) or self.study.ask()
        trial.report(values[-1], len(values))
        if len(values) == REPORTS:
            self.study.tell(trial, values[-1])
            return False
        if trial.should_prune():
            self.study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            return True
        return False


RULES = {
    "gpuherd": Ours,
    "gpuherd, length unknown": lambda low: Ours(low, knows_length=False),
    "median": lambda low: Pruner(low, optuna.pruners.MedianPruner()),
    "Hyperband": lambda low: Pruner(low, optuna.pruners.HyperbandPruner(max_resource=REPORTS)),
}


def replay(curves, rule, slots):
    """How many reports each run made."""
    waiting, running, made = list(range(len(curves))), [], [0] * len(curves)
    while waiting or running:
        while waiting and len(running) < slots:
            running.append(waiting.pop(0))
        for run in list(running):
            made[run] += 1
            if rule.stops(run, curves[run][: made[run]]) or made[run] == REPORTS:
                running.remove(run)
    return made


def measure(sweep, make_rule, replays=REPLAYS):
    """The share of the replays that kept the best run, and the share of the time that they took."""
    kept, spent, sign = [], [], 1 if sweep["lower_is_better"] else -1
    for seed in range(replays):
        curves = [run["curve"] for run in random.Random(seed).sample(sweep["runs"], RUNS)]
        made = replay(curves, make_rule(sweep["lower_is_better"]), slots=(1, 4)[seed % 2])
        last = [sign * curve[-1] if math.isfinite(curve[-1]) else math.inf for curve in curves]
        kept.append(any(count == REPORTS and value == min(last) for count, value in zip(made, last, strict=True)))
        spent.append(sum(made) / (RUNS * REPORTS))
    return statistics.fmean(kept), statistics.fmean(spent)


def main():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for rule, make_rule in RULES.items():
        figures = {name: measure(sweep, make_rule) for name, sweep in SWEEPS.items()}
        for group, held_out in (("those tuned on", False), ("those held out", True)):
            members = [figures[name] for name in SWEEPS if name.endswith("held out") == held_out]
            figures[group] = tuple(map(statistics.fmean, zip(*members, strict=True)))
        for name, (kept, spent) in figures.items():
            report(f"{rule}: {name}", kept_the_best=kept, share_of_the_time=spent)


if __name__ == "__main__":
    main()
