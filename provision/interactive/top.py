"""A live view of every node and GPU, with each job's step, rate, spend and time left."""

import math
import time

from gpuherd.agent.protocol.batches import is_stalled
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import FINAL, JobRecord, is_concurrent
from gpuherd.agent.protocol.replies import Reading, Snapshot
from gpuherd.agent.telemetry import metric_names
from gpuherd.core.ssh.link import Link

from ..cluster import spending
from ..cluster.nodes import Nodes
from ..jobs import find
from ..report.finding import booked
from ..results import download

VERSION = 1
STALE = 180.0
"""Seconds after which a running job's last reading no longer passes for the present."""
_KEYS = ("id", "name", "workload", "state", "phase", "cause", "reason", "seconds", "cost_usd", "hourly_usd")
Seen = dict[str, Snapshot] | HerdError
"""What a node says of each job, or why it did not."""


def budget_end(cluster: Nodes) -> float:
    """The time at which the budget will stop the cluster."""
    left = spending.read(cluster).seconds_until_stop(len(cluster.running))
    return math.inf if left is None else time.time() + left


def snapshot(cluster: Nodes, given: str, stops_at: float) -> Message:
    """The `given` job, or else all that run. The keys at the top are those of the given, the oldest or the last job."""
    known = find.records(cluster)
    first = find.pick(known if given else [job for job in known if job["nodes"]] or known, given)
    running = [job for job in known if job["state"] == "running"]
    waiting = [job for job in known if job["state"] == "queued"]
    watched = [first] if given else running or [first]
    seen, varied = _look(cluster, watched), find.differing(watched)
    cards = {job["id"]: _cards(job, seen) for job in (*running, first)}

    def described(job: JobRecord) -> Message:
        costed, lead = download.summary(job), seen[job["nodes"][0]] if job["nodes"] else None
        return {
            **{key: costed.get(key) for key in _KEYS},
            **progress(job, lead[job["id"]] if isinstance(lead, dict) else Snapshot(), stops_at - time.time()),
            "vars": {name: text for name, text in find.settings(job).items() if name in varied},
            "cards": cards[job["id"]],
            "share": booked(job),
        }

    jobs = [described(job) for job in watched]
    over = first["state"] in FINAL
    on_cards = cards if not over else {first["id"]: cards[first["id"]]}
    absent = "no job" if len(watched) > 1 else "not in this job"
    return {
        "version": VERSION,
        **jobs[0],
        "jobs": [job for job in jobs if job["state"] == "running"],
        "waiting": len(waiting),
        "stalled": sum(map(is_stalled, waiting)),
        "concurrent": any(map(is_concurrent, (first, *running, *waiting))),
        "nodes": [
            _node(name, seen.get(name), over, absent, on_cards, first["id"])
            for name in {**dict.fromkeys(cluster.names), **seen}
        ],
    }


def _look(cluster: Nodes, jobs: list[JobRecord]) -> dict[str, Seen]:
    """Ask all nodes at once, each about its own jobs."""
    ids: dict[str, list[str]] = {}
    for job in jobs:
        for name in job["nodes"]:
            ids.setdefault(name, []).append(job["id"])
    return dict(zip(ids, cluster.attempt(lambda link: _glances(link, ids[link.name]), ids), strict=True))


def _glances(link: Link, ids: list[str]) -> dict[str, Snapshot]:
    """The first request carries the others, so that all take one round trip."""
    others = [{"do": "glance", "arguments": (job,)} for job in ids[1:]]
    return {job: link.agent(then=others if job == ids[0] else ()).glance(job) for job in ids}


def _cards(job: JobRecord, seen: dict[str, Seen]) -> dict[str, list[int]]:
    """A job's GPUs on each node. Its record has those of its first node, and its readings those of any."""
    found = {name: [gpu["number"] for gpu in job.get("gpus", [])] for name in job["nodes"][:1]}
    for name in job["nodes"]:
        if isinstance(there := seen.get(name), dict) and job["id"] in there and not found.get(name):
            found[name] = [int(gpu["gpu"] or 0) for gpu in there[job["id"]]["gpus"] if gpu["in_job"]]
    return {name: numbers for name, numbers in found.items() if numbers}


def _node(
    name: str, there: Seen | None, ended: bool, absent: str, cards: dict[str, dict[str, list[int]]], first: str
) -> Message:
    if not isinstance(there, dict):
        return {"name": name, "note": there.cause if there else absent, "host": None, "gpus": []}

    def fresh(seen: Snapshot, reading: Reading | None) -> bool:
        return bool(reading and (ended or seen["now"] - (reading["time"] or 0) < STALE))

    # Each job records the whole node, from its first second on.
    seen = max(there.values(), key=lambda each: fresh(each, each["host"]))
    gpus = []
    for gpu in (gpu for gpu in seen["gpus"] if fresh(seen, gpu)):
        jobs = [job for job, its in cards.items() if gpu["gpu"] in its.get(name, ())]
        model = seen["names"].get(f"{gpu['gpu']:.0f}", "")
        gpus.append({**gpu, "name": model, "in_job": float(first in jobs), "jobs": jobs})
    host = seen["host"] if fresh(seen, seen["host"]) else None
    note = "no readings" if not host else "nvidia-smi no longer answers" if seen["gpus"] and not gpus else ""
    return {"name": name, "note": note, "host": host, "gpus": gpus}


def _setting(job: JobRecord, name: str) -> float:
    try:
        return float(job["vars"].get(name, "")) or math.inf
    except ValueError:
        return math.inf


def progress(job: JobRecord, seen: Snapshot, budget_seconds: float) -> Message:
    """A job's step, rate and time left.

    `seconds_left` is to the last step, the timeout or the budget's end, whichever is first: the `limit`.
    """
    latest = {
        metric_names.role(tag): (tag, value) for tag, value in seen.get("scalars", {}).items() if math.isfinite(value)
    }
    step, pace = seen.get("step"), seen.get("steps_per_s")
    limits = {}
    silence = seen["now"] - seen["stepped"] if "stepped" in seen and job["state"] == "running" else None
    if job["state"] == "running" and job["phase"] == "running":
        steps = min(seen.get("steps", math.inf), _setting(job, "STEPS"))
        if pace and seen["step"] <= steps < math.inf:
            limits["last step"] = (steps - seen["step"]) / pace
        if job["timeout"]:
            now = seen.get("now", time.time())
            ran = sum((each["ended"] or now) - each["started"] for each in job["attempts"] if each["started"])
            limits["timeout"] = max(0, job["timeout"] - ran)
    if job["state"] == "running" and budget_seconds < math.inf:
        limits["budget's end"] = max(0, budget_seconds)
    limit = min(limits, key=lambda name: limits[name], default=None)
    rate_tag, rate = latest.get("rate", ("", None))
    return {
        "step": step,
        "steps_per_s": pace,
        "seconds_since_step": silence,
        "rate": rate,
        "rate_unit": metric_names.rate_unit(rate_tag) if rate_tag else None,
        "loss": latest.get("train_loss", ("", None))[1],
        "seconds_left": limits[limit] if limit else None,
        "limit": limit,
    }
