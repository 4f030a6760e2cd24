"""What held the job back. The first rule that finds enough evidence answers; docs/report.md explains the verdicts."""

from dataclasses import dataclass, replace
from math import ceil, isfinite, nan

import numpy as np

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.records import JobSummary, is_concurrent
from gpuherd.core.units import format_duration, format_usd

from .cheaper import cheaper_type
from .finding import SHORTEST, Finding, brief, neighbours
from .phases import LONG_IDLE, Phases
from .run import FetchedRun, mean, peak
from .usage import GpuUse, NodeUse, Usage

IDLE, LOW, BUSY = 2, 60, 80
"""Per cent utilisation."""
WAITING = 0.25
"""The share of a step from which a wait counts."""
SPINNING = 0.5
"""A GPU that waits inside NCCL reads as busy, but draws less than this share of its power limit."""
_MOSTLY = 0.6
_SURELY_IDLE = 20
"""Readings. A starved GPU reads as idle at most of them, so a few in a row prove nothing."""
_LONGER = "Let it run for a few minutes."
_FEWER_PAUSES = "Validate and save less often."
_LOG_TIMES = "Log time/step, time/data_wait and time/comm_wait to TensorBoard, and the report can say more."
_NOT_YET = Finding(
    "unknown",
    "The GPUs have hardly worked yet, which may be only preparing data or compiling.",
    "Report again after five minutes of running.",
)


def _named(gpus: list[GpuUse]) -> str:
    more = f" and {len(gpus) - 3} more" if len(gpus) > 3 else ""
    return ", ".join(gpu.label for gpu in gpus[:3]) + more


def judge(job: JobSummary, phases: Phases, usage: Usage) -> Finding:
    case = _Case(job, phases, usage)
    rules = (
        *(case.too_short, case.unused, case.thermal, case.crowded, case.slow_node, case.data_wait, case.slow_gpu),
        *(case.network, case.starved, case.shared, case.well_used),
    )
    found = next(filter(None, (rule() for rule in rules)), None) or case.unexplained()
    known = {name: value for name, value in case.figures().items() if isfinite(value)}
    return replace(found, evidence={**found.evidence, **known})


def stalled(run: FetchedRun, stall: tuple[float, float], before: Finding) -> Finding:
    """The finding for a job that has gone silent. How well a job once ran is beside the point while it hangs."""
    seconds = stall[1] - stall[0]
    load = mean([mean(gpu.readings.during([stall])["utilisation"]) for gpu in run.gpus if gpu.in_job])
    if run.job.get("neighbours") and load >= IDLE:
        load = nan
    wasted = run.job["hourly_usd"] * seconds / 3600
    summary = f"The job has made no step for {format_duration(seconds)}"
    summary += (f", with its GPUs {load:.0f}% busy" if isfinite(load) else "") + (
        f", which cost {format_usd(wasted)}." if wasted else "."
    )
    return Finding(
        "unused" if load < IDLE else "unknown",
        f"{summary} Before that: {before.summary}",
        f"Unless it has gone on to other work, it hangs. See where: {fab('logs')}",
        {**before.evidence, "stalled_seconds": seconds},
    )


@dataclass(frozen=True)
class _Case:
    job: JobSummary
    phases: Phases
    usage: Usage

    @property
    def nodes(self) -> list[NodeUse]:
        """Without the figures that may be other jobs' doing."""
        if not self.usage.shared_host:
            return self.usage.nodes
        return [replace(node, cpu=nan, iowait=nan, memory_mib=nan, net_gbps=nan) for node in self.usage.nodes]

    @property
    def working(self) -> list[GpuUse]:
        return [gpu for gpu in self.usage.gpus if gpu.in_job]

    @property
    def utilisation(self) -> float:
        return mean([gpu.utilisation for gpu in self.working])

    @property
    def doubt(self) -> float:
        """How far off the utilisation may be, with few and scattered readings."""
        return mean([gpu.utilisation_error for gpu in self.working])

    @property
    def pauses(self) -> str:
        return f"{self.usage.between_steps:.0%} of the time went on work between steps"

    @property
    def maybe_compiling(self) -> bool:
        stepping = any(isfinite(node.step_seconds) for node in self.nodes)
        return not stepping and self.job["state"] != "succeeded" and self.phases.steady < LONG_IDLE

    @property
    def power(self) -> float:
        return mean([gpu.power_share for gpu in self.working])

    @property
    def data_share(self) -> float:
        return mean([node.data_share for node in self.nodes])

    @property
    def comm_share(self) -> float:
        """That of the node that waited least. What the others wait beyond it is for that node, not for the link."""
        return -peak([-node.comm_share for node in self.nodes])

    def figures(self) -> dict[str, float]:
        figures = {
            "steady_seconds": self.phases.steady,
            "gpu_utilisation_percent": self.utilisation,
            "gpu_power_share": self.power,
            "gpu_memory_peak_mib": peak([gpu.memory_mib for gpu in self.working]),
            "data_wait_share": self.data_share,
            "between_steps_share": self.usage.between_steps,
            "cpu_percent": mean([node.cpu for node in self.nodes]),
            "iowait_percent": mean([node.iowait for node in self.nodes]),
            "job_cores": mean([node.job_cores for node in self.nodes]),
        }
        if self.usage.shared_card:
            figures = {f"shared_{name}" if name.startswith("gpu_") else name: each for name, each in figures.items()}
        if len(self.nodes) > 1 or len(self.working) > 1:
            figures["comm_wait_share"] = self.comm_share
        if len(self.nodes) > 1:
            figures["network_gbps"] = peak([node.net_gbps for node in self.nodes])
            figures["link_gbps"] = peak([node.link_gbps for node in self.nodes])
            figures["send_backlog_share"] = mean([node.backlog_share for node in self.nodes])
        return figures

    def too_short(self) -> Finding | None:
        if self.phases.steady >= SHORTEST:
            return None
        if not self.job["nodes"]:
            again = (
                f"Report once it runs: {fab('jobs')}"
                if self.job["state"] == "queued"
                else f"Start it with: {fab('resume')}"
            )
            return Finding("unknown", "The job has not started.", again)
        summary = f"Too short to judge: {int(self.phases.steady)}s of steady running."
        return Finding("unknown", summary, "Let it run for a minute or more.")

    def unused(self) -> Finding | None:
        gpus = self.usage.gpus
        idle = [gpu for gpu in gpus if gpu.utilisation < IDLE and not gpu.power_share > SPINNING]
        if not idle:
            return None
        everything, loaded = len(idle) == len(gpus), any(gpu.memory_mib > 500 for gpu in idle)
        if everything and loaded and self.data_share >= WAITING:
            return None
        if everything and self.maybe_compiling:
            return _NOT_YET
        if everything and loaded and idle[0].readings < _SURELY_IDLE:
            summary = f"The GPUs held memory and read as idle, but there are only {idle[0].readings} readings."
            return Finding("unknown", summary, _LONGER)
        wasted = self.job["hourly_usd"] * self.phases.steady / 3600 * len(idle) / len(gpus)
        which = f"{len(idle)} of {len(gpus)} GPUs" if len(gpus) > 1 else "The GPU"
        summary = f"{which} sat idle for {format_duration(self.phases.steady)}"
        summary += f" ({_named(idle)})" + (f", which cost {format_usd(wasted)}." if wasted else ".")
        if not everything and is_concurrent(self.job):
            advice = "Start a process for each GPU: torchrun train.py. Or book fewer, with `gpus` in workload.yaml."
        elif not everything:
            advice = self.cheaper(len(gpus) - len(idle)) or "Start a process for each GPU: torchrun train.py"
        elif loaded and self.usage.shared_card:  # The memory may be a neighbour's.
            advice = f"See whether the job hangs or has left its model on the CPU: {fab('logs')}"
        elif loaded:
            advice = f"The job holds GPU memory but does no work. See where it hangs: {fab('logs')}"
        else:
            advice = "Move the model and its batches to the GPU, or run this job on a machine with none."
        return Finding("unused", summary, advice, {"idle_gpus": len(idle), "idle_cost_usd": wasted})

    def thermal(self) -> Finding | None:
        if not (hot := [gpu for gpu in self.working if gpu.hot_share >= WAITING]):
            return None
        worst = max(hot, key=lambda gpu: gpu.hot_share)
        return Finding(
            "thermal",
            f"Heat slowed {_named(hot)} for {worst.hot_share:.0%} of the time, "
            f"at up to {brief(worst.temperature_c)} °C and a mean clock of {brief(worst.sm_mhz)} MHz.",
            f"Get other hardware: {fab('stop')} && {fab('start')}"
            if "instance_type" in self.job
            else "Check the card's cooling.",
            {"hot_share": worst.hot_share, "temperature_c": worst.temperature_c, "sm_mhz": worst.sm_mhz},
        )

    def crowded(self) -> Finding | None:
        """A concurrent job that queues for cores. Whatever else it waits for may follow from that."""
        cores, queued = mean([node.job_cores for node in self.nodes]), mean([node.job_cpu_wait for node in self.nodes])
        if not self.usage.shared_host or not queued > WAITING * max(1, cores + queued) or self.utilisation >= BUSY:
            return None
        return Finding(
            "unknown",
            f"The job's threads queued for a core {queued / (cores + queued):.0%} of their time, "
            "on a node that it shares with other jobs.",
            f"Book the cores that it wants, so that fewer jobs run beside it: `cpus: {ceil(cores + queued)}`"
            if ceil(cores + queued) > self.job["needs"]["cpus"]
            else f"Other work takes the cores that it booked. Look for it with: {fab('top')}",
            {"job_cpu_wait": queued},
        )

    def slow_node(self) -> Finding | None:
        """By the job's own timings: every node waits but one."""
        timed = sorted((node for node in self.nodes if node.comm_share >= 0), key=lambda node: node.comm_share)
        if len(timed) < 2:
            return None
        slow, usual = timed[0], timed[(len(timed) + 1) // 2]

        def own_work(node: NodeUse) -> float:
            """The time that each node worked by itself.

            Nodes without GPUs may share a busy machine, whose scheduler favours one of them by chance.
            """
            queued = node.job_cpu_wait / node.job_cores if node.job_cores > 0 and not self.working else 0
            own = 1 - node.comm_share
            return max(own / (1 + queued), own - node.job_cpu_wait) if queued > 0 else own

        gap = usual.comm_share - slow.comm_share
        last = self.usage.last_share[slow.name]
        if not (gap >= WAITING and last >= 0.8 and own_work(slow) >= 1.33 * own_work(usual)):
            return None
        advice = f"Look on {slow.name} for a larger share of the work, or for another program: {fab('top')}"
        if slow.data_share - usual.data_share >= gap / 2:
            advice = f"{slow.name} waits {slow.data_share:.0%} of a step for its data. Check its disk and its loader."
        return Finding(
            "straggler",
            f"{slow.name} held the others back: they waited {usual.comm_share:.0%} of each step, "
            f"and it {slow.comm_share:.0%}.",
            advice,
            {"slowest": slow.name, "others_wait_share": usual.comm_share, "last_share": last},
        )

    def data_wait(self) -> Finding | None:
        # Python runs ahead of a GPU, so it can wait for data while a lone GPU has plenty to do.
        kept_busy = len(self.working) == 1 and self.utilisation >= BUSY and not self.usage.shared_card
        if not self.data_share >= WAITING or kept_busy:
            return None
        own = self.utilisation < BUSY and not self.usage.shared_card
        load = f", and the GPUs were {self.utilisation:.0f}% busy" if own else ""
        return Finding("input", f"{self.data_share:.0%} of each step went on waiting for data{load}.", self.feed())

    def slow_gpu(self) -> Finding | None:
        """By telemetry: the others spin inside NCCL, busy but cool, while a few are either at work or starved."""
        spinning = [gpu for gpu in self.working if gpu.utilisation >= 90 and gpu.power_share < SPINNING]
        usual = mean([gpu.power_share for gpu in spinning])
        odd = [gpu for gpu in self.working if gpu.utilisation < LOW or gpu.power_share >= usual + WAITING]
        alike = len({gpu.name for gpu in self.working}) == 1 and not self.usage.shared_card
        if not 0 < len(odd) <= len(spinning) or not alike:
            return None
        return Finding(
            "straggler",
            f"{_named(odd)} held the others back. They read as busy but drew only {usual:.0%} of their power limit, "
            f"as when waiting; it was {brief(odd[0].utilisation)}% busy and drew {brief(100 * odd[0].power_share)}%.",
            "Give each rank the same amount of work, and check that rank's data loader.",
            {"slowest": odd[0].label, "others_power_share": usual},
        )

    def network(self) -> Finding | None:
        if len(self.nodes) < 2:
            return None
        gbps, link = peak([node.net_gbps for node in self.nodes]), peak([node.link_gbps for node in self.nodes])
        filled = peak([node.net_gbps / node.link_gbps for node in self.nodes if node.link_gbps > 0])
        backlog = mean([node.backlog_share for node in self.nodes])
        traffic = f" Traffic was {brief(gbps)} Gbit/s" if isfinite(gbps) else ""
        traffic += f" on a link that sustains {link:g}." if isfinite(filled) else "." if traffic else ""
        if all(isfinite(node.comm_share) for node in self.nodes):
            # A rank that queues for a core keeps its peers waiting just as a slow link does.
            queueing = 0 if self.working else float(np.nansum([node.job_cpu_wait for node in self.nodes]))
            seconds = self.comm_share * self.nodes[0].step_seconds
            backed_up = backlog >= (_MOSTLY if queueing > 0.1 else max(WAITING, self.comm_share / 2))
            confirmed = self.comm_share >= WAITING and (filled >= 0.7 or backed_up)
            plain = self.comm_share - queueing >= 0.5 and seconds >= 0.02
            if not (confirmed or plain):
                return None
            summary = f"Every node waited {self.comm_share:.0%} or more of each step for the exchange."
        elif self.power >= 0.7:  # Sending is hidden behind computing.
            return None
        elif filled >= 0.7:
            summary = f"The link was {filled:.0%} full."
        elif all(node.backlog_share >= _MOSTLY for node in self.nodes):
            summary = f"Data was queued for sending {backlog:.0%} of the time, and on every node."
        else:
            return None
        if self.utilisation >= BUSY and not self.usage.shared_card:
            summary += f" The GPUs read {self.utilisation:.0f}% busy, but waiting inside NCCL counts as busy."
        advice = "Exchange less often, with a larger batch or gradient accumulation; or put the GPUs in one node."
        return Finding("network", summary + traffic, advice)

    def starved(self) -> Finding | None:
        """By telemetry: the GPUs have slack and something on the host has none."""
        if not self.utilisation + self.doubt < LOW:
            return None
        if self.utilisation < 10 and self.maybe_compiling:
            return _NOT_YET
        slack = f"The GPUs were only {self.utilisation:.0f}% busy" + ", neighbours included" * self.usage.shared_card
        if self.data_share < 0.1:
            return self.host_work(slack)
        for limit, figure, wording in (
            (15, [node.iowait for node in self.nodes], "the CPUs waited for the disk {:.0f}% of the time"),
            (85, [node.cpu for node in self.nodes], "the CPUs were {:.0f}% busy"),
            (85, [100 * node.job_busiest_thread for node in self.nodes], "one thread used {:.0f}% of a core"),
        ):
            if mean(figure) >= limit:
                return Finding("input", f"{slack}, while {wording.format(mean(figure))}.", self.feed())
        return None

    def host_work(self, slack: str) -> Finding | None:
        """The job's own timings clear its data loader, so the GPUs wait for something else that the CPU does."""
        # Not the busiest thread: PyTorch's forward and backward passes take turns on two.
        if not mean([node.job_cores for node in self.nodes]) >= 0.85 * len(self.working) / len(self.nodes):
            return None
        if self.usage.between_steps >= WAITING:
            return Finding("input", f"{slack}, and {self.pauses}.", _FEWER_PAUSES)
        if len(self.working) > 1 and not self.comm_share < WAITING:
            return None
        summary = f"{slack}. Data took {self.data_share:.0%} of a step, so they waited for the training loop itself."
        advice = "Give the GPU more work for each call from Python: a larger batch, torch.compile or CUDA graphs."
        return Finding("input", summary, self.cheaper() or advice)

    def shared(self) -> Finding | None:
        if not self.usage.shared_card or not isfinite(self.utilisation):
            return None
        return Finding(
            "unknown",
            f"The job shared its GPU with {neighbours(self.job)}. Together they kept it "
            f"{self.utilisation:.0f}% busy, and the readings do not say whose load that was.",
            "To judge the job by itself, deploy it once with: --gpus 1",
        )

    def well_used(self) -> Finding | None:
        if not self.working or not all(gpu.utilisation >= LOW for gpu in self.working) or self.utilisation < BUSY:
            return None
        if self.utilisation - self.doubt < LOW:
            return None
        if len(self.working) > 1:  # Busy may be only waiting, unless the job's timings or the power say otherwise.
            timed = peak([node.comm_share for node in self.nodes])
            if not (timed < WAITING if isfinite(timed) else all(gpu.power_share >= SPINNING for gpu in self.working)):
                return None
        power = f", at {self.power:.0%} of the power limit" if isfinite(self.power) else ""
        memory = peak([gpu.memory_mib / (gpu.memory_total_mib or nan) for gpu in self.working])
        advice = "To go faster, add GPUs or make the step itself cheaper: mixed precision, torch.compile."
        if memory < 0.5 and not self.power >= 0.7:
            advice = self.cheaper() or f"Try a larger batch: only {memory:.0%} of GPU memory was used."
        return Finding("gpu", f"The GPUs were well used: {self.utilisation:.0f}% busy{power}.", advice)

    def unexplained(self) -> Finding:
        advice = _LOG_TIMES
        if isfinite(self.data_share):
            advice = "Profile a few steps with torch.profiler."
        elif self.usage.logs_times and self.phases.steady < LONG_IDLE:
            advice = _LONGER
        if not self.working and self.job.get("gpus"):
            summary, advice = "There are no GPU readings.", f"Check that nvidia-smi answers: {fab('run', 'nvidia-smi')}"
        elif not self.working and len(self.nodes) > 1 and self.comm_share >= WAITING:
            summary = f"The job had no GPU. Its nodes waited {self.comm_share:.0%} of a step for each other, "
            summary += "but that may be a short step or a busy machine as much as the link."
            advice = "Try a larger batch, on machines that do nothing else."
        elif not self.working:
            summary = "The job had no GPU, and nothing shows that data, the network or one node held it back."
            advice = "Run it on a GPU." if isfinite(self.data_share) else advice
        elif not isfinite(self.utilisation):
            summary = "There are too few readings of the GPUs' utilisation."
            advice = "Let it run for a minute or more." if self.phases.steady < 60 else advice
        elif self.doubt > 15:
            low, high = max(0, self.utilisation - self.doubt), min(100, self.utilisation + self.doubt)
            summary = f"The readings are few and scattered: the GPUs were between {low:.0f}% and {high:.0f}% busy."
            advice = _LONGER if high >= LOW else advice
        elif self.utilisation >= BUSY:
            summary = f"The GPUs read {self.utilisation:.0f}% busy, but some of that may be waiting inside NCCL."
        elif self.usage.between_steps >= 0.1:
            summary = f"The GPUs were {self.utilisation:.0f}% busy, and {self.pauses}."
            advice = _FEWER_PAUSES
        else:
            summary = f"The GPUs were {self.utilisation:.0f}% busy, and nothing shows what they waited for."
            advice = (self.utilisation < LOW and self.cheaper()) or advice
        return Finding("unknown", summary, advice)

    def feed(self) -> str:
        """What to try when the GPUs wait for input."""
        if mean([node.iowait for node in self.nodes]) >= 15:
            return "Pack the data into a few large files, or keep it in memory or on the node's NVMe disk."
        if mean([node.job_cores / node.cores for node in self.nodes]) >= 0.75:
            return "The cores are all in use. Decode and augment the data ahead of time, or rent more vCPUs."
        advice = "Prepare batches ahead, in more worker processes (num_workers)."
        return self.cheaper() or advice + " Book their cores with `cpus`." * self.usage.shared_host

    def cheaper(self, gpus: int = 0) -> str:
        part = self.job.get("node_share", len(self.nodes)) / len(self.nodes)
        booked = self.job["needs"]["memory"] / 2**20 if is_concurrent(self.job) else 0
        return cheaper_type(self.job.get("instance_type", ""), self.usage, gpus or len(self.working), part, booked)
