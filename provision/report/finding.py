"""An answer, with the numbers behind it and one thing to try, and the words for its parts."""

import math
from dataclasses import dataclass, field

from gpuherd.agent.protocol.records import JobRecord

SHORTEST = 5.0
"""Seconds of steady running under which a job is too short to judge."""


@dataclass(frozen=True)
class Finding:
    verdict: str
    summary: str
    advice: str
    evidence: dict[str, float | str] = field(default_factory=dict)
    level: bool = False
    """The loss has stopped falling, for whatever reason."""

    def as_json(self) -> dict[str, object]:
        return {"summary": self.summary, "advice": self.advice, "evidence": plain(self.evidence)}


def plain(figures: dict[str, float | str]) -> dict[str, float | str | None]:
    """Figures as JSON can hold them. JSON has no NaN, and six digits are more than any reading has."""

    def number(value: float) -> float | None:
        return float(f"{value:.6g}") if math.isfinite(value) else None

    return {name: value if isinstance(value, str | int) else number(value) for name, value in figures.items()}


def brief(value: float) -> str:
    """Three digits, with no exponent where people would not write one."""
    if not math.isfinite(value):
        return "n/a"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


def step_time(seconds: float) -> str:
    return f"{brief(seconds * 1000)} ms" if seconds < 1 else f"{brief(seconds)} s"


def booked(job: JobRecord) -> float:
    """The part of each of its cards that the job had."""
    gpus = job["needs"]["gpus"] if "needs" in job else 1
    return gpus if isinstance(gpus, float) and 0 < gpus < 1 else 1


def node_count(job: JobRecord) -> int:
    """The nodes that it ran on. A batch script's readings are those of its first alone."""
    return job["needs"]["nodes"] if "batch_script" in job and job["nodes"] else len(job["nodes"])


def neighbours(job: JobRecord) -> str:
    """The jobs that were on its card, in words."""
    ids = job.get("neighbours", [])
    return f"{len(ids)} other jobs" if len(ids) > 1 else f"job {ids[0]}" if ids else ""
