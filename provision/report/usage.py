"""Boil steady running down to the figures that the rules look at. NaN is unknown."""

from dataclasses import dataclass

import numpy as np

from gpuherd.agent.protocol.records import is_concurrent
from gpuherd.agent.telemetry import metric_names

from .curves import Array, Curve
from .phases import Phases
from .run import FetchedRun, GpuReadings, NodeReadings, Spans, inside, mean, peak

FEWEST = 5
"""Readings or points under which a figure counts as unknown."""
_THERMAL, _SLOWDOWN = 0x20 | 0x40, 0x8
_BACKLOG_BYTES = 32 << 10


@dataclass(frozen=True)
class GpuUse:
    label: str
    name: str
    in_job: bool
    readings: int
    utilisation: float
    utilisation_error: float
    """Two standard errors of that mean."""
    memory_mib: float
    """The peak over the whole job, since that is what must fit."""
    memory_total_mib: float
    power_w: float
    power_share: float
    sm_mhz: float
    temperature_c: float
    hot_share: float
    """Of the readings under load, those in which heat held the clock down."""


@dataclass(frozen=True)
class NodeUse:
    name: str
    cores: float
    cpu: float
    iowait: float
    memory_mib: float
    job_cores: float
    job_busiest_thread: float
    job_cpu_wait: float
    """The mean number of the job's threads that were queueing for a core."""
    net_gbps: float
    link_gbps: float
    backlog_share: float
    """Of the readings, those in which the job's data was queued on its way to another node."""
    step_seconds: float
    data_share: float
    comm_share: float


@dataclass(frozen=True)
class Usage:
    gpus: list[GpuUse]
    nodes: list[NodeUse]
    step_seconds: float
    rate: float
    unit: str
    between_steps: float
    """The share of steady time that the job's own step times leave out: validating, saving."""
    logs_times: bool
    last_share: dict[str, float]
    """For each node, the share of points at which it waited least: the others were waiting for it."""
    shared_card: bool = False
    """The readings of the job's GPUs include other jobs' work."""
    shared_host: bool = False
    """So may those of its nodes' CPU, I/O wait, memory and network."""


def measure(run: FetchedRun, phases: Phases) -> Usage:
    spans = phases.spans
    nodes, pace = [_node(node, spans) for node in run.nodes], _pace(run, spans)
    timed = [node.step_seconds for node in nodes if np.isfinite(node.step_seconds)]
    sparse = _each_step(*_steady(run.curve("step_time"), spans), fewest=1) or np.nan
    step = next(filter(np.isfinite, [*timed, sparse]), pace)
    rate = run.curve("rate")
    speeds, steps = _steady(rate, spans)
    real = (speeds > 0) & (speeds < np.inf)
    return Usage(
        [_gpu(gpu, spans) for gpu in run.paid_gpus],
        nodes,
        step,
        1 / _each_step(1 / speeds[real], steps[real], fewest=1),  # Steps are equal amounts of work, not of time.
        metric_names.rate_unit(rate.tag) if rate else "",
        float(np.clip(1 - step / pace, 0, 1)) if timed else np.nan,
        bool(run.curve("step_time") and run.curve("data_wait")),
        _last_share(run, spans),
        bool(run.job.get("neighbours")),
        is_concurrent(run.job),
    )


def _enough(values: Array) -> float:
    return mean(values) if np.isfinite(values).sum() >= FEWEST else np.nan


def _share(condition: Array, known: Array) -> float:
    return _enough(np.where(np.isfinite(known), condition, np.nan))


def _gpu(gpu: GpuReadings, spans: Spans) -> GpuUse:
    steady = gpu.readings.during(spans)
    flags = np.nan_to_num(steady["throttle"]).astype(np.int64)
    # A hardware slowdown is heat or a weak power supply; the temperature tells which.
    hot = (flags & _THERMAL > 0) | ((flags & _SLOWDOWN > 0) & (steady["temperature_c"] >= 80))
    load = steady["utilisation"][np.isfinite(steady["utilisation"])]
    return GpuUse(
        gpu.label,
        gpu.name,
        gpu.in_job,
        len(steady),
        _enough(load) if 2 * len(load) >= len(steady) else np.nan,
        2 * float(load.std(ddof=1)) / len(load) ** 0.5 if len(load) >= FEWEST else np.nan,
        peak(gpu.readings["memory_mib"]),
        peak(gpu.readings["memory_total_mib"]),
        mean(steady["power_w"]),
        _enough(steady["power_w"]) / (mean(steady["power_limit_w"]) or np.nan),
        mean(steady["sm_mhz"]),
        peak(steady["temperature_c"]),
        _share(hot.astype(float), np.where(steady["utilisation"] < 10, np.nan, steady["throttle"])),
    )


def _steady(curve: Curve | None, spans: Spans) -> tuple[Array, Array]:
    """Values, and the steps that each stands for. Those come before it, so a span's first belongs to the warm-up."""
    if not curve:
        return np.empty(0), np.empty(0)
    rows = inside(curve.time, [(start + 0.05, end + 1) for start, end in spans])  # Tags are written one by one.
    return curve.value[rows], np.maximum(1, np.diff(curve.step, prepend=curve.step[0]))[rows]


def _each_step(values: Array, steps: Array, fewest: int = FEWEST) -> float:
    """The mean over steps, not points: a job that logs by the clock puts more steps into its faster points."""
    known = np.isfinite(values)
    return float(np.average(values[known], weights=steps[known])) if known.sum() >= fewest else np.nan


def _pace(run: FetchedRun, spans: Spans) -> float:
    """Seconds a step, from the times at which the loss was logged."""
    curve = run.curve("train_loss")
    parts = [curve[inside(curve.time, [span])] for span in spans] if curve else []
    steps = sum(part.step[-1] - part.step[0] for part in parts if part)
    seconds = sum(part.time[-1] - part.time[0] for part in parts if part)
    return float(seconds / steps) if steps > 0 and seconds >= 1 else np.nan


def _node(node: NodeReadings, spans: Spans) -> NodeUse:
    host = node.host.during(spans)
    step = _each_step(*_steady(node.roles.get("step_time"), spans)) or np.nan

    def share(role: str) -> float:
        waits, steps = _steady(node.roles.get(role), spans)
        # One stall can swell the mean, so the wait has to be there at a typical point too.
        found = min(_each_step(waits, steps), 2 * float(np.median(waits))) / step if len(waits) else np.nan
        return found if 0 <= found <= 1.05 else np.nan  # Or the two tags are not in the same unit.

    return NodeUse(
        node.name,
        peak(node.host["cores"]),
        _enough(host["cpu"]),
        _enough(host["iowait"]),
        peak(node.host["memory_mib"]),
        mean(host["job_cores"]),
        _enough(host["job_busiest_thread"]),
        mean(host["job_cpu_wait"]),  # Even one reading is reason to doubt a wait.
        float(np.fmax(_enough(host["net_sent_bps"]), _enough(host["net_received_bps"]))) * 8 / 1e9,
        peak(host["link_gbps"]),
        _share((host["job_send_queue"] >= _BACKLOG_BYTES).astype(float), host["job_send_queue"]),
        step,
        share("data_wait"),
        share("comm_wait"),
    )


def _last_share(run: FetchedRun, spans: Spans) -> dict[str, float]:
    waits = {node.name: node.roles["comm_wait"] for node in run.nodes if "comm_wait" in node.roles}
    if len(waits) < 2:
        return {}
    first = next(iter(waits.values()))
    steps = first.step[inside(first.time, spans)]
    least = np.argmin([np.interp(steps, curve.step, curve.value) for curve in waits.values()], axis=0)
    return {name: _enough((least == index).astype(float)) for index, name in enumerate(waits)}
