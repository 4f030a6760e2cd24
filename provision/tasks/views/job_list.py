"""What `fab jobs` prints."""

import time
from collections.abc import Mapping, Sequence

from gpuherd.agent.protocol.advice import addressed, fab
from gpuherd.agent.protocol.batches import SCHEDULER, is_stalled, shown_state
from gpuherd.agent.protocol.records import JobRecord
from gpuherd.core.units import format_duration, format_size

from ...jobs.find import differing, other_owners, settings
from ...results.retention import KeptJob, expiry, mirror_age
from . import console

_WIDEST = 40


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


def show(jobs: list[KeptJob], has_store: bool) -> None:
    if not jobs:
        console.say(f"There are no jobs yet. Start one with: {fab('deploy', 'WORKLOAD')}")
        return
    kinds = {(job["workload"], job.get("workload_file")) for job in jobs}
    varied = {
        kind: differing([job for job in jobs if (job["workload"], job.get("workload_file")) == kind]) for kind in kinds
    }
    rows = [
        {
            "Job": job["id"],
            "Name": job.get("name"),
            "Owner": job.get("owner"),
            "Workload": job["workload"],
            "State": shown_state(job) + ", probably hung" * bool(job.get("hung_since")),
            "Exit": job["exit_code"],
            "Submitted": time.strftime("%b %d %H:%M", time.localtime(job["submitted"])),
            "Time": format_duration(job["seconds"]),
            "Cost": f"${job['cost_usd']:.2f}",
            "Fetched": _fetched(job),
            **({"Mirrored": mirror_age(job), "Expires": job["mirrored"] and expiry(job)} if has_store else {}),
            "Values": values(settings(job), varied[job["workload"], job.get("workload_file")]),
        }
        for job in jobs
    ]
    headings = [key for key in rows[0] if key not in ("Name", "Values") or any(row[key] for row in rows)]
    if not other_owners(jobs):
        headings.remove("Owner")
    console.print_table(headings, [[row[key] for key in headings] for row in rows])
    for line in [*stalls(jobs), *scheduler_news(jobs), *missing_metrics([job for job in jobs if not job["ended"]])]:
        console.say(line)
