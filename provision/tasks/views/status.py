"""What `fab status` prints."""

from gpuherd.agent.protocol.advice import fab, pulumi
from gpuherd.agent.protocol.batches import shown_state
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import JobRecord, has_started, is_concurrent
from gpuherd.core.units import format_duration, format_usd

from ...cluster.spending import deletion_notice
from ...jobs import losses
from ...jobs.follow import probably_hung
from ...results import retention
from ...results.retention import Retention
from . import console
from .job_list import scheduler_news, stalls

_SHOWN = 5


def _address(node: Message) -> str:
    """Empty for a spot node that has no instance."""
    return f"{node['host']}:{node['port']}" if node["host"] else ""


def _kept(item: Retention) -> str:
    if item["mirrored"] is None:
        return "not mirrored"
    expires = f", expires {retention.expiry(item)}" if item["expires"] else ""
    return f"mirrored {retention.mirror_age(item)}{expires}"


def _where(job: JobRecord) -> str:
    cards = ",".join(str(card["number"]) for card in job.get("gpus", ()))
    hosts = job.get("allocation", {}).get("hosts") or ", ".join(job["nodes"])
    return f" on {hosts}{f', GPU {cards}' * bool(cards)}" if has_started(job) and is_concurrent(job) else ""


def _money(found: Message) -> str:
    spent, left = f"Spent {format_usd(found['spent_usd'])}", found["seconds_until_cap"]
    if found["budget_usd"] is None:
        return f"{spent}; no budget caps it"
    spent += f" of the ${found['budget_usd']:g} budget"
    if left is None:
        return spent
    if left <= 1:
        return f"{spent}; the cap is reached, since the rest is needed for stopping in time"
    return f"{spent}; {format_duration(left)} of running until the cap"


def show(found: Message) -> None:
    title = f"Cluster {found['cluster']} ({found['backend']})"
    if found["destroyed"]:
        console.show(f"{title} is down: it has been destroyed. For a new one, run: {pulumi('up')}")
    else:
        price = f", {format_usd(found['hourly_usd'])} an hour while it runs" if found["hourly_usd"] else ""
        console.show(title + price)
        rows = [(one["name"], one["state"], _address(one), one["reason"]) for one in found["nodes"]]
        console.print_table(["Node", "State", "Address", "Why"], rows, drop=["Address"], fold=["Why"])
    for one in found["nodes"]:
        if seconds := one["seconds_until_deletion"]:
            console.show(f"{one['name']} {deletion_notice(seconds)}.")
    if silent := [one["name"] for one in found["nodes"] if one["guard_silent"]]:
        console.show(
            f"The guard of {', '.join(silent)} is silent, so no results are mirrored and the spend may be higher. "
            f"Unless the node has just started, run: {fab('stop', force=True)} && {fab('start')}"
        )
    if found["hourly_usd"] or found["spent_usd"]:
        console.show(_money(found))
    if found["spot_saved_usd"]:
        console.show(losses.saving_in_words(found["spot_saved_usd"]))
    if len(found["losses"]) > _SHOWN:
        console.show(f"Jobs have lost a node {len(found['losses']):,} times. `fab report` has all of a job's losses.")
    for loss in found["losses"][-_SHOWN:]:
        console.show(f"Job {loss['job']} {losses.in_words(loss)}")
    if found["idle_timeout"] and found["nodes"]:
        console.show(f"Idle limit: {format_duration(found['idle_timeout'])}")
    if not found["jobs"] and found["nodes"]:
        console.show("No job is running or queued.")
    queued = [job for job in found["jobs"] if job["state"] == "queued"][_SHOWN:]
    unlisted = {job["id"] for job in queued}
    for job in (job for job in found["jobs"] if job["id"] not in unlisted):
        kept = f"; {_kept(job)}" if job["nodes"] else ""
        console.show(f"Job {job['id']} ({job['workload']}) is {shown_state(job)}{_where(job)}{kept}")
        if since := job.get("hung_since"):
            console.show(probably_hung(job["id"], since))
    if queued:
        console.show(f"{len(queued):,} more are queued. See: {fab('jobs')}")
    for line in [*stalls(found["jobs"]), *scheduler_news(found["jobs"])]:
        console.show(line)
    unfetched = found["unfetched"]
    for job in unfetched[:_SHOWN]:  # The oldest, which expire first.
        console.show(f"Not fetched: {job['id']} ({job['workload']}, {shown_state(job)}); {_kept(job)}")
    if len(unfetched) > _SHOWN:
        console.show(f"Not fetched: {len(unfetched) - _SHOWN} more. See: {fab('jobs')}")
    for notebooks in found["unfetched_notebooks"]:
        console.show(f"Not fetched: the notebooks of {notebooks['folder']}; {_kept(notebooks)}")
    if unfetched or found["unfetched_notebooks"]:
        console.show(f"Bring them home with: {fab('fetch', all=True)}")
