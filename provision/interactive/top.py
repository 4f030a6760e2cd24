"""A live view of every node and GPU, with the job's step, rate, spend and time left."""

import math
import time

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import FINAL, JobRecord
from gpuherd.agent.protocol.replies import Reading, Snapshot

from ..cluster import spending
from ..cluster.nodes import Cluster
from ..jobs import find
from ..report import tags
from ..results import download

VERSION = 1
STALE = 180.0
"""Seconds after which a running job's last reading no longer passes for the present."""


def budget_end(cluster: Cluster) -> float:
    """The time at which the budget will stop the cluster."""
    left = spending.read(cluster).seconds_until_stop(len(cluster.running))
    return math.inf if left is None else time.time() + left


def snapshot(cluster: Cluster, given: str, stops_at: float) -> Message:
    job = download.summary(find.pick(find.records(cluster), given))
    answers = cluster.attempt(lambda link: link.agent().glance(job["id"]), job["nodes"])
    seen = dict(zip(job["nodes"], answers, strict=True))
    lead = Snapshot() if isinstance(answers[0], HerdError) else answers[0]
    return {
        "version": VERSION,
        **{key: job[key] for key in ("id", "workload", "state", "phase", "seconds", "cost_usd", "hourly_usd")},
        **progress(job, lead, stops_at - time.time()),
        "nodes": [_node(name, seen.get(name), job["state"] in FINAL) for name in cluster.names],
    }


def _node(name: str, seen: Snapshot | HerdError | None, ended: bool) -> Message:
    if not isinstance(seen, dict):
        return {"name": name, "note": seen.cause if seen else "not in this job", "host": None, "gpus": []}

    def fresh(reading: Reading | None) -> bool:
        return bool(reading and (ended or seen["now"] - (reading["time"] or 0) < STALE))

    gpus = [{**gpu, "name": seen["names"].get(f"{gpu['gpu']:.0f}", "")} for gpu in seen["gpus"] if fresh(gpu)]
    host = seen["host"] if fresh(seen["host"]) else None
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
    latest = {tags.role(tag): (tag, value) for tag, value in seen.get("scalars", {}).items() if math.isfinite(value)}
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
        "rate_unit": tags.rate_unit(rate_tag) if rate_tag else None,
        "loss": latest.get("train_loss", ("", None))[1],
        "seconds_left": limits[limit] if limit else None,
        "limit": limit,
    }
