"""What more machines would buy: estimated from one run, or measured between several."""

from math import isfinite, nan

from gpuherd.agent.protocol import arguments
from gpuherd.agent.protocol.advice import fab

from .analysis import Analysis
from .finding import SHORTEST, brief, node_count

Row = dict[str, float | str]

TOO_SHORT = "Too short to tell."


def outlook(found: Analysis) -> str:
    verdict, nodes = found.bottleneck.verdict, len(found.usage.nodes)
    waiting = found.bottleneck.evidence.get("comm_wait_share")
    if found.phases.steady < SHORTEST:
        return TOO_SHORT
    if found.usage.shared_card:
        return "A job on a shared card cannot tell."
    if verdict in ("unused", "straggler", "thermal"):
        return "Little, until the bottleneck is mended."
    if nodes > 1 and isinstance(waiting, float):
        # Each node keeps its batch. A ring all-reduce sends (n - 1) / n of the gradients twice.
        growth = (2 * nodes - 1) / (2 * nodes - 2)
        speedup = 2 / (1 - waiting + waiting * growth)
        return (
            f"At best {speedup:.1f} times the throughput on {2 * nodes} nodes, at {2 / speedup:.2f} times the cost "
            f"for the same work. The exchange now takes {waiting:.0%} of a step."
        )
    if verdict == "network":
        return "Little: each node would have more to send over the same link."
    if verdict == "input":
        return "More nodes would wait just as these do. Mend the input first."
    both = fab("report", "--job", found.run.job["id"], "--job", "OTHER", stack=found.stack)
    return f"One run cannot tell. Run it briefly on more nodes, then: {both}"


def compare(runs: list[Analysis]) -> tuple[str, list[Row]]:
    """What "the same work" means, and a row for each run against the first."""
    first = runs[0]
    if all(run.usage.rate > 0 and run.usage.unit == first.usage.unit for run in runs):
        speeds = [run.usage.rate for run in runs]
        work = first.usage.rate * first.phases.steady
        basis = f"The same work is the first run's {brief(work)} {first.usage.unit}, at each run's steady rate."
    elif all(_same_job(run, first) for run in runs):
        speeds, work = [1 / run.phases.steady for run in runs], 1
        basis = "The runs log no rate. They had the same command and values, so each is taken to do the same work."
    else:
        speeds, work = [nan] * len(runs), nan
        basis = "The runs share no measure of work. Log the same rate, like rate/samples_per_s, to TensorBoard in each."
    if isfinite(work) and (unlike := _unlike(runs)):
        basis += f" They also differ in {', '.join(unlike)}, so the ratios are not of the hardware alone."
    if isfinite(work) and any(run.usage.shared_card for run in runs):
        basis += " The speed of a run on a shared card depends on its neighbours."
    rows: list[Row] = []
    for run, speed in zip(runs, speeds, strict=True):
        job, speedup = run.run.job, speed / speeds[0]
        (workers, kind), (first_workers, first_kind) = _workers(run), _workers(first)
        efficiency = speedup * first_workers / workers if kind == first_kind else nan
        if workers < first_workers:  # It is always that of going from the smaller run to the larger.
            efficiency = 1 / efficiency
        elif workers == first_workers and run is not first:
            efficiency = nan
        rows.append(
            {
                "job": job["id"],
                "nodes": node_count(job),
                "gpus": workers if kind else 0,
                "step_seconds": run.usage.step_seconds,
                "rate": run.usage.rate,
                "speedup": speedup,
                "scaling_efficiency": efficiency,
                "cost_usd": float(job["cost_usd"]),
                "same_work_usd": work / speed / 3600 * job["hourly_usd"] if isfinite(speed) else nan,
                "bottleneck": run.bottleneck.verdict,
                "training": run.training.verdict,
            }
        )
    return basis, rows


def _unlike(runs: list[Analysis]) -> list[str]:
    """What sets the runs apart, besides their hardware and their length."""
    jobs = [run.run.job for run in runs]
    if len({job["workload"] for job in jobs}) > 1:
        return ["their workloads"]
    values = [
        {**arguments.by_name(job.get("args", ())), **job.get("vars", {}), **job.get("inputs", {})} for job in jobs
    ]
    names = {name for each in values for name in each} - {"STEPS", "MINUTES"}
    return sorted(name for name in names if any(each.get(name) != values[0].get(name) for each in values))


def _same_job(run: Analysis, other: Analysis) -> bool:
    same = all(run.run.job.get(key) == other.run.job.get(key) for key in ("workload", "command", "vars", "inputs"))
    same &= run.run.job.get("args", []) == other.run.job.get("args", [])
    timed = bool(run.run.job.get("vars", {}).get("MINUTES"))
    return same and not timed and run.run.job["state"] == "succeeded" and run.phases.steady >= 1


def _workers(run: Analysis) -> tuple[int, set[str]]:
    """How many GPUs and of what kinds; with none, how many nodes."""
    job = run.run.job
    names = [gpu.name for gpu in run.usage.gpus if gpu.in_job]
    names = names or [card["name"] for card in job.get("gpus", [])] * len(job["nodes"])
    if node_count(job) > len(job["nodes"]):
        return job.get("allocation", {}).get("gpus") or node_count(job), set(names)
    return len(names) or len(job["nodes"]), set(names)
