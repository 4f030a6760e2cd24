"""The last line of a deploy. For a job too short to judge it loads nothing heavy."""

from pathlib import Path

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.records import JobSummary
from gpuherd.core.units import format_usd

from . import folders
from .finding import SHORTEST


def line(folder: Path, job: JobSummary) -> str:
    """The verdict and the cost in one line. `job` is as in job.json."""
    cost = f"Cost: {format_usd(job['cost_usd'])}."
    ran = job["seconds"] - sum(each["started"] - each["began"] for each in job["attempts"] if each["started"])
    if (
        ran < SHORTEST
        and not job.get("metrics")
        and not any(map(folders.may_hold_curves, folders.saved_files(folder / "node0")))
    ):
        return f"Verdict: unknown, too short to judge. {cost}"
    from .analysis import analyse
    from .run import load

    report = fab("report", job=job["id"])
    try:
        found = analyse(load(folder))
    except Exception:  # Whatever a job has left in its files, the deploy must end with the job's own status.
        return f"Verdict: unknown, since the results could not be read. {cost} For the reason: {report}"
    why = "" if found.bottleneck.verdict == "unknown" else f" ({found.bottleneck.summary.split('. ')[0].rstrip('.')})"
    verdicts = f"bottleneck {found.bottleneck.verdict}{why}, training {found.training.verdict}"
    return f"Verdict: {verdicts}. {cost} More: {report}"
