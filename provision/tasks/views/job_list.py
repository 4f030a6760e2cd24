"""What `fab jobs` prints."""

import time
from collections.abc import Mapping, Sequence

from gpuherd.agent.protocol.advice import addressed
from gpuherd.agent.protocol.batches import SCHEDULER, is_stalled, shown_state
from gpuherd.agent.protocol.records import JobRecord
from gpuherd.core.units import format_duration, format_size, format_usd

from ...jobs.find import differing, other_owners, settings
from ...operations.scores import Score
from ...results.retention import KeptJob, expiry, mirror_age
from . import console

_WIDEST = 40
_LEAST_USEFUL_FIRST = (
    "Mirrored",
    "Submitted",
    "Exit",
    "Expires",
    "Fetched",
    "Name",
    "Cost",
    "Workload",
    "Time",
    "Owner",
)


def values(given: Mapping[str, str], names: Sequence[str]) -> str:
    """On one line, whatever they hold."""
    texts = {
        name: "".join(each if each.isprintable() else "?" for each in given[name]) for name in names if name in given
    }
    return " ".join(f"{name}={text[:_WIDEST]}{'...' * (len(text) > _WIDEST)}" for name, text in texts.items())


def stalls(jobs: Sequence[JobRecord]) -> list[str]:
    """Why jobs wait that will not start by themselves, and what to do."""
    stalled = {(job.get("name"), job["cause"]): job for job in jobs if is_stalled(job)}
    return [
        f"{name or job['id']}: {job['reason']}\n{addressed(job['remedy'], '', job['id'])}"
        for (name, _), job in stalled.items()
    ]


def scheduler_news(jobs: Sequence[JobRecord]) -> list[str]:
    """Why jobs wait in the cluster's own scheduler. Of a sweep, only the first speaks."""
    first = {job.get("sweep", job["id"]): job for job in reversed(jobs) if job.get("cause") == SCHEDULER}
    return [f"{job['id']}: {job['reason']} {job['remedy']}".strip() for job in reversed(first.values())]


def missing_metrics(jobs: Sequence[JobRecord]) -> list[str]:
    """For each sweep whose runs do not report the metric of `--stop-early`, a sentence that says so."""
    by_sweep = {job.get("sweep"): job for job in jobs if job.get("missing_metric")}
    return [f"{job.get('name')}: {job['missing_metric']}" for job in by_sweep.values()]


def _fetched(job: KeptJob) -> str:
    files, size = job["left_behind"]["files"], job["left_behind"]["bytes"]
    if job["fetched"] and files:
        return f"yes, {files:,} left ({format_size(size)})"
    return "yes" if job["fetched"] else "no"


def _metric_cells(scores: Mapping[str, Score]) -> tuple[str, dict[str, str]]:
    """The heading and each job's cell. One metric is named in the heading, and several in the cells."""
    names = {score.metric for score in scores.values()}
    if len(names) == 1:
        return names.pop(), {job: f"{score.value:.4g}" for job, score in scores.items()}
    return "Metric", {job: f"{score.metric}={score.value:.4g}" for job, score in scores.items()}


def show(jobs: list[KeptJob], among: Sequence[JobRecord], scores: Mapping[str, Score], has_store: bool) -> None:
    """Of each job's values it shows those that differ `among` the jobs of its workload."""
    kinds = {(job["workload"], job.get("workload_file")) for job in jobs}
    varied = {
        kind: differing([job for job in among if (job["workload"], job.get("workload_file")) == kind]) for kind in kinds
    }
    metric, metric_cells = _metric_cells(scores)
    is_shared, is_paid = bool(other_owners(jobs)), any(job["cost_usd"] for job in jobs)

    def row(job: KeptJob) -> list[object]:
        is_away = has_store and not job["fetched"] and job["nodes"]
        return [
            job["id"],
            job.get("name"),
            job.get("owner") if is_shared else "",
            job["workload"],
            "moved" if job["moved"] else shown_state(job) + ", probably hung" * bool(job.get("hung_since")),
            job["exit_code"] or "",
            time.strftime("%b %d %H:%M", time.localtime(job["submitted"])),
            format_duration(job["seconds"]) if job["nodes"] else "",
            format_usd(job["cost_usd"]) if is_paid and job["nodes"] else "",
            metric_cells.get(job["id"]),
            _fetched(job) if job["nodes"] else "",
            mirror_age(job) if is_away else "",
            expiry(job) if job["expires"] else "",
            values(settings(job), varied[job["workload"], job.get("workload_file")]),
        ]

    headings = ["Job", "Name", "Owner", "Workload", "State", "Exit", "Submitted", "Time", "Cost", metric]
    console.print_table(
        [*headings, "Fetched", "Mirrored", "Expires", "Values"],
        map(row, jobs),
        drop=_LEAST_USEFUL_FIRST,
        fold=["Values"],
    )
    for line in [*stalls(jobs), *scheduler_news(jobs), *missing_metrics([job for job in jobs if not job["ended"]])]:
        console.say(line)
