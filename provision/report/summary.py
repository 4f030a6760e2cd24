"""The report for a terminal, and for programs."""

from dataclasses import asdict
from math import isfinite
from pathlib import Path

from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import is_concurrent
from gpuherd.core.units import format_duration, format_usd

from ..jobs import losses
from . import scaling
from .analysis import Analysis
from .finding import booked, brief, neighbours, node_count, plain, step_time

VERSION = 1
PHASES = {"setup": "set-up", "warmup": "warm-up and compile", "steady": "steady", "wind_down": "wind-down"}
_COLUMNS = {
    "job": ("Job", str),
    "nodes": ("Nodes", str),
    "gpus": ("GPUs", str),
    "step_seconds": ("Step", step_time),
    "rate": ("Rate", brief),
    "speedup": ("Speed-up", "{:.2f}x".format),
    "scaling_efficiency": ("Scaling efficiency", "{:.0%}".format),
    "cost_usd": ("Cost", format_usd),
    "same_work_usd": ("Cost for the same work", format_usd),
    "bottleneck": ("Bottleneck", str),
    "training": ("Training", str),
}


def as_json(found: Analysis, page: Path) -> Message:
    job, usage = found.run.job, found.usage
    return {
        "version": VERSION,
        **{key: job[key] for key in ("id", "workload", "state", "cost_usd", "hourly_usd", "seconds")},
        "bottleneck": found.bottleneck.verdict,
        "training": found.training.verdict,
        "findings": {"bottleneck": found.bottleneck.as_json(), "training": found.training.as_json()},
        "phase_seconds": plain({**found.phases.seconds()}),
        **plain({"step_seconds": usage.step_seconds, "rate": usage.rate, "rate_unit": usage.unit}),
        "gradient_exchange": found.run.exchange or None,
        "suggested_share": asdict(found.share) if found.share else None,
        "neighbours": job.get("neighbours", []),
        "losses": losses.of_job(job),
        "spot_saved_usd": losses.saved_usd(job) if job.get("spot") else None,
        "more_machines": scaling.outlook(found),
        "gpus": [plain(asdict(gpu)) for gpu in usage.gpus],
        "nodes": [plain(asdict(node)) for node in usage.nodes],
        "unread": found.run.problems,
        "page": str(page),
    }


def comparison_json(runs: list[Analysis], pages: list[Path]) -> Message:
    basis, rows = scaling.compare(runs)
    each = [as_json(run, page) for run, page in zip(runs, pages, strict=True)]
    return {"version": VERSION, "jobs": each, "basis": basis, "comparison": [plain(row) for row in rows]}


def comparison_table(runs: list[Analysis]) -> tuple[str, list[str], list[list[str]]]:
    basis, rows = scaling.compare(runs)

    def cell(key: str, value: float | str) -> str:
        return "n/a" if isinstance(value, float) and not isfinite(value) else _COLUMNS[key][1](value)  # type: ignore[operator]

    cells = [[cell(key, row[key]) for key in _COLUMNS] for row in rows]
    return basis, [heading for heading, _ in _COLUMNS.values()], cells


def hardware(found: Analysis) -> str:
    job = found.run.job
    count, cards = len(job["nodes"]), [gpu.name for gpu in found.usage.gpus]
    nodes = f"{count} x {job['instance_type']}" if "instance_type" in job else f"{count} node{'s' * (count > 1)}"
    if is_concurrent(job):
        nodes = ", ".join(job["nodes"]) or "no node"
        nodes += f" ({job['instance_type']})" if count and "instance_type" in job else ""
    if node_count(job) > count:
        nodes = f"the first of {node_count(job)} nodes"
    each = booked(job)
    return ", ".join([nodes, *(f"{cards.count(name) * each:g} x {name}" for name in dict.fromkeys(cards))])


def cost(found: Analysis) -> str:
    job = found.run.job
    spent = format_usd(job["cost_usd"]) + (" so far" if job["state"] == "running" else "")
    part = job.get("node_share", 0) / max(1, len(job["nodes"]))
    whose = f", for {part:.0%} of {'each' if len(job['nodes']) > 1 else 'its'} node" if 0 < part < 1 else ""
    hourly = job["cost_usd"] / job["seconds"] * 3600 if losses.saved_usd(job) else job["hourly_usd"]
    return f"{spent}: {format_duration(job['seconds'])} at {format_usd(hourly)} an hour{whose}"


def beside(found: Analysis) -> str:
    """Which readings are not the job's alone."""
    job = found.run.job
    if node_count(job) > len(job["nodes"]):
        return f"The readings are those of the first of its {node_count(job)} nodes, with any jobs beside it."
    if job.get("neighbours"):
        return f"It shared its GPU with {neighbours(job)}, whose load is in that GPU's readings and the node's."
    return "The node's readings include any jobs beside it." if is_concurrent(job) and job["nodes"] else ""
