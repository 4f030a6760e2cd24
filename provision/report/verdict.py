"""The last line of a deploy. For a job too short to judge it loads nothing heavy."""

from pathlib import Path

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.records import JobSummary

from . import folders
from .finding import SHORTEST


def line(folder: Path, job: JobSummary) -> str:
    """What held the job back and how its training went. Empty if neither can be told. `job` is as in job.json."""
    ran = job["seconds"] - sum(each["started"] - each["began"] for each in job["attempts"] if each["started"])
    if (
        ran < SHORTEST
        and not job.get("metrics")
        and not any(map(folders.may_hold_curves, folders.saved_files(folder / "node0")))
    ):
        return ""
    from .analysis import analyse
    from .run import load

    report = fab("report", job=job["id"])
    try:
        found = analyse(load(folder))
    except Exception:  # Whatever a job has left in its files, the deploy must end with the job's own status.
        return f"The results could not be read for a verdict. For the reason: {report}"
    verdicts = []
    if found.bottleneck.verdict != "unknown":
        why = found.bottleneck.summary.split(". ")[0].rstrip(".")
        verdicts.append(f"bottleneck {found.bottleneck.verdict} ({why})")
    if found.training.verdict != "unknown":
        verdicts.append(f"training {found.training.verdict}")
    return f"Verdict: {', '.join(verdicts)}. More: {report}" if verdicts else ""
