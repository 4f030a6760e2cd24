"""Write a job's readings to CSV files in its telemetry/ folder, from a process that the job never waits for."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import resource
import select
import time
from pathlib import Path
from typing import Mapping, Sequence

from ..jobs.job_folder import JobFolder
from ..protocol.records import Attempt
from ..system import process_runner
from . import readings

GPUS, HOST, NAMES = "gpus.v1.csv", "host.v1.csv", "names.v1.csv"
FASTEST, SLOWEST = 2.0, 10.0
"""Seconds between readings, at a job's start and once it is ten minutes old."""
CORE_SHARE = 0.006
"""Where readings are dear, as with many GPUs, they are spaced out so as to cost no more than this."""
HEAD_START = 0.3
"""Seconds of CPU that the first readings may take without being spaced out, so that a short job can be judged."""
_SHORT_SET_UP = 10.0
"""Seconds. A set-up is measured only if it takes longer."""


class Sampler:
    """Starts a job's telemetry; this is the supervisor's handle.

    A job whose script is over within a second pays nothing, not even a fork.
    """

    def __init__(self, job: JobFolder) -> None:
        self.job, self.started = job, False

    def tend(self, attempt: Attempt) -> None:
        due = attempt["started"] + 1 if attempt["started"] else attempt["began"] + _SHORT_SET_UP
        if self.started or time.time() < due:
            return
        self.started, supervisor = True, os.getpid()
        with contextlib.suppress(OSError):
            ended, _held_until_exit = os.pipe()
            process_runner.detach(
                lambda: record(self.job, supervisor, ended), [ended], str(self.job.folder / "supervisor.log")
            )
            os.close(ended)


def record(job: JobFolder, supervisor: int, ended: int) -> None:
    """Take readings until the descriptor `ended` turns readable."""
    request, folder = job.request, job.folder / "telemetry"
    peers = len(request["about"]["nodes"]) > 1
    # What a container's engine or srun starts is no descendant of the supervisor.
    is_indirect = request["environment"]["kind"].startswith("docker") or request["about"].get("slurm_calls")
    marker = job.marker if is_indirect else None
    host = readings.Host(supervisor, peers, loopback=peers and request["address"].startswith("127."), marker=marker)
    cards = readings.CardReader(ended)
    named: set[int] = set()
    began, unspent = time.monotonic(), _cpu_seconds()
    while True:
        plan, now = job.launch_plan(), {"time": time.time()}
        machine = host.read()
        machine["link_gbps"] = request["about"].get("link_gbps") or machine["link_gbps"]
        if "cleanup" in plan:  # A Docker container's processes are not ours to see.
            machine.update({name: None for name in machine if name.startswith("job_")})
        append(folder / HOST, [{**now, **machine}])
        own = [card["number"] for card in plan.get("gpus", [])]
        append(folder / GPUS, [{**now, **card, "in_job": int(card["gpu"] in own)} for card in cards.read()])
        append(folder / NAMES, [{"gpu": gpu, "name": name} for gpu, name in cards.names.items() if gpu not in named])
        named.update(cards.names)
        # Utilisation is that of a moment, so evenly spaced readings could meet the same part of every epoch.
        jitter = 0.75 + os.urandom(1)[0] / 510
        if select.select([ended], [], [], jitter * pause(time.monotonic() - began, _cpu_seconds() - unspent))[0]:
            return


def pause(age: float, spent: float) -> float:
    """Seconds until the next reading, when those of the first `age` seconds have taken `spent` seconds of CPU."""
    return max(min(SLOWEST, max(FASTEST, age / 60)), (spent - HEAD_START) / CORE_SHARE - age)


def _cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def append(path: Path, rows: Sequence[Mapping[str, float | str | None]]) -> None:
    """Add rows to a CSV file. The file only ever grows. On a full disk the rows are lost, and nothing else happens."""
    if not rows:
        return
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with path.open("a+b") as file:
            if not file.tell():
                table.writerow(rows[0])
            elif os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                text.write(",torn\n")  # Or a number that was cut short would pass for a whole one.
            table.writerows(map(_cell, row.values()) for row in rows)
            file.write(text.getvalue().encode())


def _cell(value: float | str | None) -> str:
    if isinstance(value, str):  # A spreadsheet would run it as a formula.
        return f"'{value}" if value.startswith(("=", "+", "-", "@")) else value
    if value is None:
        return ""
    return f"{value:.0f}" if 1e4 < value < 1e9 else f"{value:.2f}".rstrip("0").rstrip(".")
