"""Follow a job to its end on the terminal, and say how it went."""

import contextlib
from pathlib import Path

from gpuherd.agent.jobs import results as node_results
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.batches import shown_state
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.records import JobRecord, has_started
from gpuherd.core.units import format_duration, format_usd

from ...api import Job, Sweep
from ...report import verdict
from ...results import download
from . import console

_LAST_LINES = 20


def follow_or_detach(job: Job | Sweep, detach: bool) -> int:
    """What `deploy` and `resume` do once the job is queued."""
    if isinstance(job, Sweep):
        from . import sweep

        if sweep.is_sweep(job):
            return sweep.follow_or_detach(job, detach)
        return max(follow_or_detach(each, detach) for each in job)
    if not detach:
        return wait_and_show(job, show_logs=True)
    if job.record.get("spot") and job.record["secrets"]:
        console.warn(
            "No node keeps a secret on its disk, so if the first spot node is lost, this job waits for: "
            f"{fab('resume', all=True)}"
        )
    console.say(f"Follow it with: {fab('logs', follow=True, job=job.id)}")
    print(job.id)
    return 0


def wait_and_show(handle: Job, show_logs: bool) -> int:
    """Wait for the job, fetch its results and return its exit status. Ctrl-C leaves it running."""
    folder, fetch = handle.sessions.stack.runs / handle.id, fab("fetch", job=handle.id)
    try:
        status, job = handle.wait(show_logs, fetch_next=True), handle.record
    except KeyboardInterrupt:
        console.say(f"\nThe job goes on.\n  Follow it: {fab('logs', follow=True, job=handle.id)}")
        console.say(f"  Wait for its results: {fab('wait', job=handle.id)}")
        console.say(f"  Cancel it: {fab('cancel', job=handle.id)}")
        raise
    if not has_started(job):
        console.say(describe(job))
        return status
    try:
        handle.fetch(refresh=False)
    except HerdError as error:
        console.warn(f"Some results have not arrived. {error.cause} Later, run: {fetch}")
        status = status or 1
    except KeyboardInterrupt:
        console.say(f"\nThe job has ended. For the rest of its results, run: {fetch}")
        raise
    if job["state"] == "failed" and (len(job["nodes"]) > 1 or not show_logs):
        _show_last_words(job, folder)
    closing = filter(None, [f"Results: {folder}", verdict.line(folder, download.summary(job))])
    # What went wrong is what the user should see last.
    console.say("\n".join([*closing, describe(job)] if job["exit_code"] != 0 else [describe(job), *closing]))
    if job["state"] == "interrupted" and not job.get("remedy", "").startswith("Go on with"):
        console.say(f"Go on with: {fab('resume', job=handle.id)}")
    return status


def describe(job: JobRecord) -> str:
    if job["state"] == "unknown":
        return f"How job {job['id']} ended is unknown. {job['reason']}"
    if job["state"] == "queued":
        return f"Job {job['id']} is queued. {job['reason']}\n{job['remedy']}".strip()
    done = download.summary(job)
    cost = f", {format_usd(done['cost_usd'])}" if done["cost_usd"] else ""
    where = f" on {job['node']}" if job["state"] == "failed" and job["node"] else ""
    verb = job["state"] if job["state"] in ("succeeded", "failed") else f"was {shown_state(job)}"
    sentence = f"Job {job['id']} {verb}{where} after {format_duration(done['seconds'])}{cost}. {job['reason']}"
    return f"{sentence.strip()}\n{job['remedy']}".strip()


def _show_last_words(job: JobRecord, folder: Path) -> None:
    """The end of the log of the node that failed first, which by now is buried under its peers' complaints."""
    started = job["attempts"] and job["attempts"][-1]["started"]
    with contextlib.suppress(OSError, ValueError):
        log = download.node_folder(job, job["node"], folder.parent) / ("log.txt" if started else "setup.txt")
        text = node_results.tail(log).decode(errors="replace")
        # torchrun's own report fills a screen, and says less than the rank's traceback above it.
        own, report, _ = text.partition(" failed (exitcode: ")
        lines = own.splitlines()[: -1 if report else None][-_LAST_LINES:]
        if lines:
            console.quote("\n".join([f"--- The first failure, in {log} ---", *lines, "---"]))
