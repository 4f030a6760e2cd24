"""One job, as read from its folder in runs/."""

import csv
import io
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from gpuherd.agent.jobs import results
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import UsageError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import JobSummary, is_concurrent
from gpuherd.agent.telemetry import metric_logs, sampler
from gpuherd.agent.telemetry.run_reader import Reader

from . import curves, folders
from .curves import Array, Curve, Mask

Spans = list[tuple[float, float]]


@dataclass(frozen=True)
class Columns:
    """Columns of readings. An unknown one is NaN, as is a whole column that the file lacks."""

    columns: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns.get("time", ()))

    def __getitem__(self, name: str) -> Array:
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan)

    def where(self, rows: Mask) -> "Columns":
        return Columns({name: column[rows] for name, column in self.columns.items()})

    def during(self, spans: Spans) -> "Columns":
        return self.where(inside(self["time"], spans))


def inside(times: Array, spans: Spans) -> Mask:
    found = np.zeros(len(times), bool)
    for start, end in spans:
        found |= (start <= times) & (times <= end)
    return found


def mean(values: Array | list[float]) -> float:
    """The mean of the known values. NaN if there are none, so that every comparison with it is false."""
    known = np.asarray(values, float)[np.isfinite(values)]
    return float(known.mean()) if len(known) else np.nan


def peak(values: Array | list[float]) -> float:
    return float(np.fmax.reduce(np.asarray(values, float), initial=np.nan))


@dataclass(frozen=True)
class GpuReadings:
    node: str
    number: int
    name: str
    readings: Columns

    @property
    def label(self) -> str:
        return f"{self.node} GPU {self.number}"

    @cached_property
    def in_job(self) -> bool:
        return bool(self.readings["in_job"].any())


@dataclass(frozen=True)
class NodeReadings:
    name: str
    host: Columns
    gpus: list[GpuReadings]
    curves: list[Curve]
    last_words: str = ""
    problems: tuple[str, ...] = ()
    """What could not be read of its curves."""
    exchange: str = ""
    """How it exchanged gradients, if its job says so in exchange.json."""

    @cached_property
    def roles(self) -> dict[str, Curve]:
        return curves.by_role(self.curves)


@dataclass(frozen=True)
class FetchedRun:
    job: JobSummary
    nodes: list[NodeReadings]

    @property
    def attempts(self) -> list[Message]:
        """The attempts, each with an end. One that is under way ends at the moment when it was fetched."""
        attempts = self.job["attempts"]
        rest = self.job["seconds"] - sum(each["ended"] - each["began"] for each in attempts if each["ended"])
        return [{**each, "ended": each["ended"] or each["began"] + rest} for each in attempts]

    @property
    def gpus(self) -> list[GpuReadings]:
        return [gpu for node in self.nodes for gpu in node.gpus]

    @property
    def paid_gpus(self) -> list[GpuReadings]:
        """The GPUs that the job paid for.

        A rented machine's GPUs are all paid for. On a shared one, those outside the job are other people's, and
        beside a concurrent job they are free for other jobs.
        """
        whole = self.job.get("instance_type") and not is_concurrent(self.job)
        return [gpu for gpu in self.gpus if gpu.in_job or whole]

    @property
    def problems(self) -> list[str]:
        """What could not be read of the node whose curves count. The others often print nothing."""
        return list(next((node for node in self.nodes if node.curves), self.nodes[0]).problems)

    @property
    def exchange(self) -> str:
        return next((node.exchange for node in self.nodes if node.exchange), "")

    def curve(self, role: str) -> Curve | None:
        return next((node.roles[role] for node in self.nodes if role in node.roles), None)


def load(folder: Path, patterns: Mapping[str, str] | None = None) -> FetchedRun:
    """`patterns` find curves in its log, besides those that it ran with."""
    job = with_patterns(folders.read_job(folder), patterns or {})
    if len({each.get("hourly_usd") for each in job["attempts"]}) > 1 and job["seconds"]:
        job["hourly_usd"] = job["cost_usd"] / job["seconds"] * 3600  # The mean, so that its parts add up to its cost.
    names = job["nodes"] or ["node0"]  # A job that has not been given nodes reads as one that left nothing.
    return FetchedRun(job, [_node(name, folder / f"node{rank}", job) for rank, name in enumerate(names)])


def parse_patterns(words: Sequence[str]) -> dict[str, str]:
    """Those of `--pattern NAME=REGEX`."""
    patterns = {}
    for word in words:
        name, _, pattern = word.partition("=")
        try:
            if not name.strip() or not pattern:
                raise ValueError("it needs a name, `=` and a regular expression")
            metric_logs.check_pattern(pattern)
        except ValueError as error:
            remedy = "For example: --pattern 'val_loss=val loss ([0-9.]+)'"
            raise UsageError(f"Cannot use --pattern {word[:80]!r}: {error}.", remedy) from None
        patterns[name.strip()] = pattern
    return patterns


def with_patterns(job: JobSummary, patterns: Mapping[str, str]) -> JobSummary:
    return {**job, "metrics": {**job.get("metrics", {}), **patterns}}


def read_metrics(node: Path, job: JobSummary, limit: float = math.inf) -> Reader:
    """Read the metrics in a node's folder in runs/."""
    reader = Reader(job.get("metrics", {}), limit, curves.decode_events)
    reader.update(folders.saved_files(node), str(node / "log.txt"), job["attempts"], job["state"] == "succeeded")
    return reader


def _node(name: str, folder: Path, job: JobSummary) -> NodeReadings:
    rows = (line for line in _text(folder / "telemetry" / sampler.NAMES).splitlines() if "\0" not in line)
    names = {row[0]: row[1].removeprefix("'") for row in csv.reader(rows) if len(row) == 2}
    cards = read_table(folder / "telemetry" / sampler.GPUS)
    numbers = cards.columns.pop("gpu", np.empty(0))
    gpus = [
        GpuReadings(name, int(number), names.get(f"{number:.0f}", "GPU"), cards.where(numbers == number))
        for number in np.unique(numbers[np.isfinite(numbers)])
    ]
    log, reader = folder / "log.txt", read_metrics(folder, job)
    runs, problems = reader.runs(), reader.problems
    if len(runs) > 1:
        compare = fab("compare", job=job["id"])
        problems.append(f"The job holds {len(runs)} runs, and these curves are of the last. See all with: {compare}")
    return NodeReadings(
        name,
        read_table(folder / "telemetry" / sampler.HOST),
        gpus,
        curves.of_run(runs[-1]),
        results.tail(log).decode(errors="replace") if log.is_file() else "",
        tuple(problems),
        _exchange(folder / "outputs" / "exchange.json"),
    )


def _exchange(path: Path) -> str:
    try:
        return str(json.loads(path.read_bytes())["summary"])
    except (OSError, ValueError, TypeError, KeyError):  # Any job may save a file of this name.
        return ""


def _text(path: Path) -> str:
    """A file's text, also as a spreadsheet saves it."""
    data = path.read_bytes() if path.is_file() else b""
    return data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n")


def read_table(path: Path) -> Columns:
    """Read a telemetry file. Rows that a full disk or a power cut has torn are left out."""
    heading, _, text = _text(path).partition("\n")
    names = heading.split(",")
    if names[0] != "time":
        return Columns()
    text = (text + "\n").replace(",,", ",nan,").replace(",,", ",nan,").replace(",\n", ",nan\n")
    try:
        rows = _parse(text, len(names))
    except ValueError:
        whole = re.compile(rf"^[0-9.]+(?:,(?:nan|-?[0-9]+\.?[0-9]*)){{{len(names) - 1}}}$", re.MULTILINE)
        rows = _parse("\n".join(whole.findall(text)), len(names))
    return Columns(dict(zip(names, rows.T, strict=True)))


def _parse(text: str, width: int) -> Array:
    with warnings.catch_warnings(action="ignore"):  # That there are no rows.
        rows = np.loadtxt(io.BytesIO(text.encode()), delimiter=",", ndmin=2, comments=None)
    return rows.reshape(len(rows), width) if rows.size else np.empty((0, width))
