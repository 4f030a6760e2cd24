"""A run with everything that has been worked out about it."""

from dataclasses import dataclass, replace
from math import isfinite

from gpuherd.agent.protocol.advice import addressed, fab

from . import bottleneck, phases, training, usage
from .cheaper import Share, smaller_share
from .finding import SHORTEST, Finding, brief, step_time
from .phases import Phases
from .run import FetchedRun
from .usage import Usage


@dataclass(frozen=True)
class Analysis:
    run: FetchedRun
    phases: Phases
    usage: Usage
    bottleneck: Finding
    training: Finding
    stack: str = ""
    """The stack at which its advice is aimed."""

    @property
    def speed(self) -> str:
        step = f"{step_time(self.usage.step_seconds)} a step" if isfinite(self.usage.step_seconds) else ""
        rate = f"{brief(self.usage.rate)} {self.usage.unit}/s" if isfinite(self.usage.rate) else ""
        return ", ".join(filter(None, (step, rate)))

    @property
    def share(self) -> Share | None:
        """A job that hangs, or may still be compiling, has not shown what it needs."""
        settled = self.run.job["state"] == "succeeded" or isfinite(self.usage.step_seconds)
        settled |= self.phases.steady >= phases.LONG_IDLE
        judged = settled and self.phases.steady >= SHORTEST and not self.phases.stall
        return smaller_share(self.run.job, self.usage) if judged else None


def analyse(run: FetchedRun, stack: str = "") -> Analysis:
    times = phases.split(run)
    figures = usage.measure(run, times)
    held_back = bottleneck.judge(run.job, times, figures)
    if times.stall:
        held_back = bottleneck.stalled(run, times.stall, held_back)
    findings = [_unless_failed(run, each) for each in (held_back, training.judge(run))]
    held_back, learning = (replace(each, advice=addressed(each.advice, stack, run.job["id"])) for each in findings)
    return Analysis(run, times, figures, held_back, learning, stack)


def _unless_failed(run: FetchedRun, finding: Finding) -> Finding:
    """The finding, with other advice for a failed job.

    Running for longer or logging more is no help to a job that failed.
    """
    if run.job["state"] != "failed" or finding.verdict != "unknown":
        return finding
    return replace(finding, advice=f"See why it failed: {fab('logs', job=run.job['id'])}")
