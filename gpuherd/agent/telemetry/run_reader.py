"""The one reading of a job's metrics, on its node and at home: which files count, and which runs they make up."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import posixpath
import re
from dataclasses import dataclass, field
from typing import Iterator, Mapping, NamedTuple, Sequence

from ..jobs import results
from ..jobs.job_folder import JobFolder
from ..protocol.records import Attempt
from . import metric_logs, metric_names, tensorboard
from .metric_logs import EventDecoder, EventFile, LogFile, PrintedLog, TextLog
from .metric_series import Series

MAX_TEXT_FILES = 200
_PART_OF_A_RUN = re.compile(r"/checkpoint-\d+(?=/)|[/_.-]?(?<![a-z])(?:rank|node|worker)[_-]?\d+", re.IGNORECASE)
_NAMED_AT_THE_START = re.compile(
    r"\d{4}-?\d\d-?\d\d|[A-Z][a-z]{2}\d\d|\d\d[-:]\d\d[-:]\d\d|\d{6,}|(?<=version_)\d+|(?:(?<=/train)|(?<=/exp))\d+"
)
"""The date, time or count by which frameworks give each start of a script a new folder."""
_ADVERSARIAL = {"g", "d", "gen", "disc", "generator", "discriminator", "gan", "adv", "actor", "critic", "policy"}
_EVENTS, _PRINTED = "events", "printed"


class LoggedCurve(NamedTuple):
    folder: str
    series: Series
    logged: float
    """When its last point was."""


@dataclass
class RunMetrics:
    """What one training run logged. Most jobs hold one."""

    folder: str = ""
    """Where it lies among the job's results, if the job holds several."""
    overrides: list[str] = field(default_factory=list)
    """The arguments that Hydra gave it, if the job holds several."""
    superseded: bool = False
    """It was left by an attempt that failed or was stopped."""
    curves: dict[str, LoggedCurve] = field(default_factory=dict)
    results: dict[str, float] = field(default_factory=dict)
    """The numbers in its metrics.json."""

    @property
    def offered(self) -> dict[str, str]:
        """The name of each metric, with the data that it is of."""
        points = {name: len(curve.series) for name, curve in self.curves.items()}
        return metric_names.splits({**dict.fromkeys(self.results, 0), **points})

    def curve_meant(self, asked: str) -> str:
        """The name of the curve that a user means by `asked`, or nothing."""
        offered = self.offered
        return metric_names.resolve(asked, {name: offered[name] for name in self.curves})

    def last_values(self) -> dict[str, float]:
        return {**{name: curve.series.values[-1] for name, curve in self.curves.items()}, **self.results}

    def points(self) -> dict[str, list[tuple[float, float]]]:
        """Each curve's steps and values. A whole step is an `int`."""
        return {
            name: [
                (int(step) if step.is_integer() else step, value) for step, value in zip(series.steps, series.values)
            ]
            for name, (_, series, _) in self.curves.items()
        }


@dataclass
class _Source:
    """The metrics of one file."""

    path: str
    form: str
    """Sources of different forms can be copies of one run, such as its CSV and its TensorBoard events."""
    modified: float
    series: dict[str, Series]
    results: dict[str, float]
    place: tuple[str, ...] = ()
    """Its path in parts, without what differs within a run: a split, a rank, a checkpoint."""


class _HydraRun(NamedTuple):
    began: float
    place: tuple[str, ...]
    overrides: list[str]


class Reader:
    """Reads one node's part of a job. Each `update` reads only what is new."""

    def __init__(
        self, patterns: Mapping[str, str], limit: float = math.inf, decode: EventDecoder = tensorboard.points
    ) -> None:
        """Of a file that is longer than `limit` bytes at first sight, only the end is read."""
        self.limit, self.decode = limit, decode
        self._logs: dict[str, LogFile] = {}
        self._printed = PrintedLog(min(limit, metric_logs.MAX_BYTES), patterns)
        self._hydra_runs: list[_HydraRun] = []
        self._left_out = 0
        self._last_began = -math.inf

    @property
    def problems(self) -> list[str]:
        """Sentences on what could not be read."""
        found = [problem for log in (*self._logs.values(), self._printed) for problem in log.problems]
        if self._left_out:
            found.append(f"{self._left_out:,} files that may be logs were not read, since there are so many.")
        return found

    @property
    def sees_the_end(self) -> bool:
        """Whether each curve ends as it would with no limit. The cut part of one log could follow on from another."""
        logs = [log for log in (*self._logs.values(), self._printed) if log.cut or log.table.series]
        return self.is_whole or (len(logs) == 1 and len(self._printed.tables) == 1)

    @property
    def is_whole(self) -> bool:
        """Whether no file was longer than the limit."""
        return not any(log.cut for log in (*self._logs.values(), self._printed))

    def update(self, files: Mapping[str, str], log: str, attempts: Sequence[Attempt], succeeded: bool) -> None:
        """`files` gives the place on disk of each path among the job's results, and `log` that of the script's log."""
        likely = [path for path in files if metric_logs.may_hold_metrics(path)]
        overrides = {path: files[path] for path in likely if path.endswith(metric_logs.OVERRIDES)}
        self._hydra_runs = sorted(_hydra_runs(overrides))
        events = [path for path in likely if tensorboard.is_event_file(path)]
        texts = _latest_checkpoints(sorted({*likely} - {*events, *overrides}))
        texts.sort(key=lambda path: (posixpath.basename(path) != metric_logs.RESULTS, path.count("/")))
        self._left_out = len(texts[MAX_TEXT_FILES:])
        self._logs = {path: self._logs.get(path) or self._open(path) for path in (*events, *texts[:MAX_TEXT_FILES])}
        for path, each in self._logs.items():
            each.update(files[path], succeeded)
        if self._printed.patterns:
            self._printed.update(log, succeeded)
        self._last_began = attempts[-1]["began"] if len(attempts) > 1 else -math.inf

    def look_at(self, job: JobFolder) -> list[RunMetrics]:
        """The runs of a job on this node."""
        state = job.saved_state()  # First, so that the files of a job that has succeeded are whole.
        files = {path: source for path, (source, _) in results.saved(job).items()}
        self.update(files, str(job.folder / "log.txt"), state.get("attempts", []), state.get("state") == "succeeded")
        return self.runs()

    def _open(self, path: str) -> LogFile:
        if tensorboard.is_event_file(path):
            return EventFile(path, self.limit, self.decode)
        return TextLog(path, min(self.limit, metric_logs.MAX_BYTES))

    def runs(self) -> list[RunMetrics]:
        """One or more, the one that logged last at the end."""
        sources, printed = self._sources(), self._printed.tables
        groups = _by_run(sources, [each.place for each in self._hydra_runs], self._last_began)
        if len(groups) == 1 and len(printed) > 2:  # A multirun that only prints.
            groups = {each.place: [] for each in {run.place[-1]: run for run in self._hydra_runs}.values()} or groups
        own_results = [each for each in sources if each.results and each.path.count("/") == 1]
        if len(groups) == 1 or own_results:  # A job that sums up its runs, such as folds, has given its own result.
            return [self._run([*list(groups.values())[-1], *own_results, self._printed_source(list(printed)[-1])])]
        runs: list[RunMetrics] = []
        for place, group in groups.items():
            modified = max((each.modified for each in group), default=math.inf)
            hydra = self._hydra_run(place, modified)
            if hydra and hydra.place[-1] in printed:
                group.append(self._printed_source(hydra.place[-1]))
            elif len(runs) + 1 == len(groups):
                group.append(self._printed_source(""))
            run = self._run(group)
            run.folder, run.superseded = "/".join(place), modified < self._last_began
            run.overrides = hydra.overrides if hydra else []
            runs.append(run)
        return runs

    def _sources(self) -> list[_Source]:
        """The oldest first."""
        hydra_places, sources = {each.place for each in self._hydra_runs}, []
        for path, log in self._logs.items():
            folder = tuple(path.split("/")[:-1])
            numbers = log.results if len(folder) == 1 or folder in hydra_places else {}
            series = {tag: each for tag, each in log.table.series.items() if each and tag not in ("epoch", "hp_metric")}
            if series or numbers:
                form = _EVENTS if isinstance(log, EventFile) else ""
                sources.append(_Source(path, form, log.modified, series, numbers))
        _place(sources)
        return sorted(sources, key=lambda source: (source.modified, source.path))

    def _hydra_run(self, place: tuple[str, ...], modified: float) -> _HydraRun | None:
        """That whose folder it is, or else that which was running when the place was last written."""
        begun = [each for each in self._hydra_runs if each.began <= modified]
        return next((each for each in self._hydra_runs if each.place == place), begun[-1] if begun else None)

    def _printed_source(self, number: str) -> _Source:
        series = {tag: each for tag, each in self._printed.tables[number].series.items() if each}
        return _Source("log.txt", _PRINTED, self._printed.modified, series, {})

    def _run(self, sources: list[_Source]) -> RunMetrics:
        run = RunMetrics()
        for name in dict.fromkeys(name for source in sources for name in source.series):
            having = [source for source in sources if name in source.series]
            best = max(having, key=lambda each: (each.modified >= self._last_began, *_preference(each, name)))
            attempts = sorted((each for each in having if each.form == best.form), key=lambda each: _age(each, name))
            series = Series.joined([each.series[name] for each in attempts])
            logged = series.times[-1] if series.times else attempts[-1].modified
            run.curves[name] = LoggedCurve(posixpath.dirname(attempts[-1].path), series, logged)
        _sum_losses(run.curves)
        went_on = any(source.series and source.modified >= self._last_began for source in sources)
        for source in sorted(sources, key=lambda each: each.path.startswith("outputs/")):
            if source.results and not (went_on and source.modified < self._last_began):
                run.results = source.results
        return run


@functools.lru_cache(maxsize=64)
def reader_of(folder: str, patterns: tuple[tuple[str, str], ...], limit: float) -> Reader:
    """One reader for each job's folder, for as long as a client stays connected."""
    return Reader(dict(patterns), limit)


def latest_run(job: JobFolder, limit: float = math.inf) -> RunMetrics:
    """What a job on this node has logged so far. Of several runs, the last."""
    patterns = tuple(job.request["about"].get("metrics", {}).items())
    return reader_of(str(job.folder), patterns, limit).look_at(job)[-1]


def _hydra_runs(files: Mapping[str, str]) -> Iterator[_HydraRun]:
    """Hydra lists each run's arguments in a file as that run begins."""
    for path, source in files.items():
        with contextlib.suppress(OSError), open(source, encoding="utf-8", errors="replace") as file:
            overrides = [line[2:].strip().strip("'") for line in file if line.startswith("- ")]
            yield _HydraRun(os.fstat(file.fileno()).st_mtime, tuple(path.split("/")[:-2]), overrides)


def _latest_checkpoints(paths: list[str]) -> list[str]:
    """Each of the Trainer's checkpoints holds all the history before it, so only the last one is read."""
    numbered = sorted(paths, key=lambda path: [int(number) for number in re.findall(r"/checkpoint-(\d{1,18})/", path)])
    return list({re.sub(r"/checkpoint-\d+/", "/checkpoint/", path): path for path in numbered}.values())


def _preference(source: _Source, name: str) -> tuple[bool, bool, int]:
    """Only TensorBoard says when a point was logged, and what is printed is rounded."""
    return source.form == _EVENTS, source.form != _PRINTED, len(source.series[name])


def _age(source: _Source, name: str) -> float:
    times = source.series[name].times
    return times[0] if times else source.modified


def _place(sources: list[_Source]) -> None:
    """Give each source its place, and its names the split that only its folder or file name says.

    Keras writes to `train/` and `validation/`, and PyTorch's `add_scalars` to `Loss_train/` and `Loss_val/`. But a
    folder called `train` or `test` with no other beside it is only the name of an experiment.
    """

    def word_of(source: _Source) -> str:
        parts = source.path.split("/")[1:]
        word = metric_names.split_word(" ".join(parts[-2:-1] if source.form == _EVENTS else parts[-2:]))
        named = {metric_names.meaning(tag).split for tag in source.series}
        return word if named <= {metric_names.UNSAID, metric_names.meaning(word).split} else ""

    said = [word_of(source) for source in sources]
    mixed = len({metric_names.meaning(word).split for word, each in zip(said, sources) if each.series}) > 1
    for source, word in zip(sources, said):
        path = posixpath.dirname(source.path) if source.form == _EVENTS else source.path
        if word and (mixed or metric_names.meaning(word).split == metric_names.VALIDATION):
            source.series = {metric_names.with_split(word, tag): series for tag, series in source.series.items()}
            path = re.sub(rf"(?i)(.*){word}", r"\1", path)
        source.place = tuple(filter(None, _PART_OF_A_RUN.sub("", path).split("/")))
        source.form = source.form or re.sub(r"\d+", "#", source.place[-1])


def _by_run(
    sources: list[_Source], hydra_runs: list[tuple[str, ...]], last_began: float
) -> dict[tuple[str, ...], list[_Source]]:
    """The sources of each run by its place, the one that logged last at the end.

    Hydra marks each run's folder. Elsewhere, two places that hold the same metric in the same form are two runs.
    """
    roots = set(hydra_runs)
    rivals: dict[tuple[str, str], set[tuple[str, ...]]] = {}
    for source in sources:
        if not any(source.place[: len(root)] == root for root in hydra_runs):
            for name in (name for name in source.series if not metric_names.meaning(name).bookkeeping):
                rivals.setdefault((source.form, name), set()).add(source.place)
    for places in {tuple(sorted(places)) for places in rivals.values()}:
        for at, place in enumerate(places):  # Of sorted paths, the neighbours have most in common.
            neighbours = [*places[max(0, at - 1) : at], *places[at + 1 : at + 2]]
            if neighbours:
                roots.add(place[: 1 + max(_in_common(place, other) for other in neighbours)])

    def root_of(source: _Source) -> tuple[str, ...]:
        prefixes = (source.place[:length] for length in range(len(source.place), 0, -1))
        return next((prefix for prefix in prefixes if prefix in roots), ())

    groups: dict[tuple[str, ...], list[_Source]] = {}
    for source in sources:
        groups[root_of(source)] = [*groups.pop(root_of(source), []), source]
    shared = groups.pop((), [])
    groups = _with_attempts_joined(groups, last_began) or {(): []}
    list(groups.values())[-1].extend(shared)
    return groups


def _in_common(one: Sequence[str], other: Sequence[str]) -> int:
    return next((at for at, pair in enumerate(zip(one, other)) if pair[0] != pair[1]), min(len(one), len(other)))


def _with_attempts_joined(
    groups: dict[tuple[str, ...], list[_Source]], last_began: float
) -> dict[tuple[str, ...], list[_Source]]:
    """A run of an earlier attempt goes on in the next whose folder differs only by a date or a version."""
    joined: dict[tuple[str, ...], list[_Source]] = {}
    unfinished: dict[str, tuple[str, ...]] = {}
    for place, sources in groups.items():
        pattern = _NAMED_AT_THE_START.sub("", "/".join(place))
        earlier = joined.pop(unfinished.pop(pattern)) if pattern in unfinished else []
        joined[place] = [*earlier, *sources]
        if all(source.modified < last_began for source in sources):
            unfinished[pattern] = place
    return joined


def _sum_losses(curves: dict[str, LoggedCurve]) -> None:
    """Add up a loss that is logged only in parts, such as `val/box_loss` and `val/cls_loss`, as `val/summed_loss`."""
    losses: dict[str, list[str]] = {}
    for name in curves:
        if metric_names.meaning(name).kind == metric_names.LOSS:
            losses.setdefault(metric_names.split_word(name), []).append(name)
    has_total = {metric_names.role(name) for name in curves}
    for word, names in losses.items():
        total = f"{word}/summed_loss" if word else "summed_loss"
        parts = [curves[name].series for name in names]
        measures = [metric_names.meaning(name).measure for name in names]
        if metric_names.role(total) in has_total or len(set(measures)) < max(2, len(names)):
            continue
        if any(_ADVERSARIAL.intersection(measure) for measure in measures):  # Their sum need not fall.
            continue
        length = min(map(len, parts))  # While it runs, one part can be a point ahead.
        if all(part.steps[:length] == parts[0].steps[:length] for part in parts):
            series = Series()
            series.per_epoch = parts[0].per_epoch
            sums = [sum(values) for values in zip(*(part.values for part in parts))]
            series.add(sums, parts[0].steps[:length], times=parts[0].times[:length])
            curves[total] = curves[names[0]]._replace(series=series)
