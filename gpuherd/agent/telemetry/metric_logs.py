"""Read curves from text: CSV logs, JSON lines, the Hugging Face Trainer's state, and what a script prints.

None of these says when a point was logged. Each step counts once, whatever number of ranks or attempts wrote it.
"""

from __future__ import annotations

import contextlib
import csv
import json
import os
import re
import signal
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

MAX_BYTES = 100_000_000
"""Of a longer file only the end is read."""
MAX_FILES = 200
_PATTERN_SECONDS = 2.0
"""For each pattern and every 10 MB."""
_STEPS = ("global_step", "_step", "step", "steps", "iter", "iter_num", "iteration", "update", "epoch")
_NOT_CURVES = (*_STEPS, "rank", "time", "timestamp", "_timestamp", "wall_time", "")
_LIKELY = re.compile(r"\.(csv|tsv|jsonl|ndjson)$|(log|metric|histor|stat|result|train)[^/]*\.(json|log|txt)$", re.I)
_PRINTED_STEP = re.compile(r"\b(?:step|iter(?:ation)?|update)s?[\s:=#\[]*(\d+(?:,\d{3})*)", re.I)
_PRINTED_EPOCH = re.compile(r"\bepoch[\s:=#\[]*(\d+)", re.I)

# Patterns are written from healthy lines, and would pass over a NaN or an exponent.
_NOT_FINITE, _STAND_IN = re.compile(r"\b(?:nan|NaN|NAN|inf|Inf|Infinity)\b"), "7.0707070707"
_EXPONENT = re.compile(r"\d*(?:\.\d+)?[eE][-+]?\d+")
_HELD_OUT = re.compile(r"(?i)(?<![a-z])(?:val|valid|validation|eval|test|dev)(?![a-z])")


class Series(NamedTuple):
    folder: str
    tag: str
    steps: list[float]
    values: list[float]
    modified: float


class Curves:
    """Gathers one node's curves. `problems` names whatever was left out."""

    def __init__(self, limit: int = MAX_BYTES) -> None:
        self.limit = limit
        self.series: list[Series] = []
        self.problems: list[str] = []

    def read_files(self, files: Mapping[str, str]) -> None:
        """Read the curves in those that are logs, the newest last.

        `files` gives the place on disk of each path among the results.
        """
        likely = sorted(filter(_LIKELY.search, files), key=lambda path: ("checkpoint-" in path, path.count("/"), path))
        times = {}
        for path in likely[:MAX_FILES]:
            with contextlib.suppress(OSError):
                times[path] = os.stat(files[path]).st_mtime
        # Each of the Trainer's checkpoints holds all the history before it.
        latest = {re.sub(r"/checkpoint-\d+(?=/)", "", path): path for path in sorted(times, key=times.__getitem__)}
        for name, path in sorted(latest.items(), key=lambda item: times[item[1]]):
            try:
                self._add(os.path.dirname(name), self._rows(path, files[path]), times[path])
            except (OSError, ValueError, RecursionError, csv.Error) as error:
                self.problems.append(f"{path} cannot be read: {error}.")

    def read_printed(self, log: str, patterns: Mapping[str, str]) -> None:
        """Read curves from the script's log.

        For the main thread, since only a signal can end a slow regular expression.
        """
        if not patterns or not os.path.exists(log):
            return
        text = _NOT_FINITE.sub(_STAND_IN, self._text("log.txt", log).rpartition("\n")[0])
        for tag, pattern in patterns.items():
            try:
                with _time_limit(_PATTERN_SECONDS * (1 + len(text) / 1e7)):
                    rows = list(_printed(text, tag, pattern))
            except (TimeoutError, re.error, IndexError) as error:
                self.problems.append(f"The pattern for {tag} under `metrics` cannot be used: {error}.")
                continue
            self._add("", rows, os.stat(log).st_mtime)
            if not rows:
                self.problems.append(f"The pattern for {tag} under `metrics` finds no number in the log.")

    def _text(self, path: str, source: str) -> str:
        with open(source, "rb") as file:
            data = file.read(self.limit)
            if file.read(1):
                self.problems.append(f"Only the last {self.limit // 10**6} MB of {path} were read.")
                file.seek(-self.limit, os.SEEK_END)
                data = data.partition(b"\n")[0] + b"\n" + file.read().partition(b"\n")[2]
        return _decode(data)

    def _rows(self, path: str, source: str) -> Iterable[Mapping[str, Any]]:
        if path.endswith("trainer_state.json"):
            state = json.loads(self._text(path, source))
            history = state.get("log_history") if isinstance(state, dict) else None
            return [row for row in history or () if isinstance(row, dict)]
        with open(source, "rb") as file:
            head = _decode(file.read(1 << 16)).lstrip().split("\n")[:10]
        if re.match(r"\[\s*\{", "".join(head)) and _is_log_row(re.findall(r'"([^"]*)"\s*:', "".join(head))):
            return [row for row in json.loads(self._text(path, source)) if isinstance(row, dict)]
        if any(line.startswith("{") for line in head):
            is_log = head[1:] and any(map(_is_log_row, map(_json_row, head)))
            return self._json_lines(path, self._text(path, source)) if is_log else ()
        for line in head:
            delimiter = max(",;\t", key=line.count)
            if delimiter in line and _is_log_row(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                text = self._text(path, source)
                return self._table(path, text[text.index(line) :], delimiter)
        return ()

    def _json_lines(self, path: str, text: str) -> Iterator[Mapping[str, Any]]:
        rows = [(number, _json_row(line)) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        for number in [number for number, row in rows if not row][:1]:
            self.problems.append(f"{path}, line {number}, is no whole JSON object. Such lines are left out.")
        return (row for _, row in rows)

    def _table(self, path: str, text: str, delimiter: str) -> Iterator[Mapping[str, Any]]:
        *lines, unfinished = text.split("\n")
        if unfinished.strip():
            self.problems.append(f"The last line of {path} has no end and may be half written, so it is left out.")
        names, *rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)) or [[]]
        if any(any(row[len(names) :]) for row in rows):
            self.problems.append(f"{path} has rows that are longer than its heading. They are left out.")
        numeric: set[str] = set()
        odd: dict[str, str] = {}
        for row in (row for row in rows if row != names and not any(row[len(names) :])):
            cells = {name: _as_written(name, cell, delimiter) for name, cell in zip(names, row) if cell.strip()}
            numeric.update(name for name, cell in cells.items() if _number(cell))
            odd.update({name: cell for name, cell in cells.items() if not _number(cell)})
            yield cells
        for name in sorted(numeric & odd.keys())[:1]:
            self.problems.append(f"{path} has {odd[name][:20]!r} under {name}. What is no number is left out.")

    def _add(self, folder: str, rows: Iterable[Mapping[str, Any]], modified: float) -> None:
        points: dict[str, dict[tuple[float, float], float]] = {}
        for row in rows:
            numbers = {name.strip(): value for name, cell in row.items() for value in _number(cell)}
            axes = {name.lower(): value for name, value in numbers.items() if abs(value) < float("inf")}
            step = next((axes[name] for name in _STEPS if name in axes), None)
            for tag in (tag for tag in numbers if tag.lower() not in _NOT_CURVES):
                known = points.setdefault(tag, {})
                known[axes.get("epoch", 0), len(known) + 1 if step is None else step] = numbers[tag]
        for tag, known in points.items():
            places = sorted(known)
            steps = [step for _, step in places]
            if steps != sorted(set(steps)):  # Counted anew in each epoch.
                steps = list(range(1, len(steps) + 1))
            self.series.append(Series(folder, tag, steps, [known[place] for place in places], modified))


def _decode(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n").replace("\r", "\n")


def _as_written(name: str, cell: str, delimiter: str) -> str:
    """A spreadsheet's number as Python reads it. A step is whole, so what separates its digits is no decimal point."""
    if name.strip().lower() in _STEPS[:-1] and re.fullmatch(r"\s*\d{1,3}([,.'\s]\d{3})+\s*", cell):
        return re.sub(r"\D", "", cell)
    return cell if delimiter == "," else cell.replace(",", ".")


def _number(cell: object) -> list[float]:
    """A cell as a number. Empty unless it is one. `nan` is."""
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(cell, (int, float, str)) and not isinstance(cell, bool):
            return [float(cell)]
    return []


def _json_row(line: str) -> Mapping[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        row = json.loads(line)
        return row if isinstance(row, dict) else {}
    return {}


def _is_log_row(names: Iterable[str]) -> bool:
    """Whether these are the columns of a log. Tables of predictions and data sets have neither a step nor a loss."""
    return any(name.strip().lower() in _STEPS or re.fullmatch(r"(?i)(\w+[_/ ])?loss", name.strip()) for name in names)


def _printed(text: str, tag: str, pattern: str) -> Iterator[Mapping[str, Any]]:
    last = None
    for found in re.finditer(pattern, text, re.MULTILINE):
        end = text.find("\n", found.end(), found.end() + 1000)
        start = max(text.rfind("\n", max(0, found.start() - 1000), found.start()) + 1, found.start() - 1000)
        line = text[start : end if end >= 0 else found.end() + 1000]
        exponent = _EXPONENT.match(text, max(0, found.end(1)))
        number = (found[1] or "").rstrip(".,") + (exponent[0] if exponent else "")
        row = {tag: "nan" if _STAND_IN in number else number}
        before = re.search(r"([A-Za-z]+)[ _/-]$", text[max(start, found.start() - 12) : found.start()])
        if before and _HELD_OUT.match(before[1]) and not _HELD_OUT.search(tag):  # `loss` also matches `val loss`.
            continue
        for name, axis in (("step", _PRINTED_STEP.search(line)), ("epoch", _PRINTED_EPOCH.search(line))):
            row.update({name: axis[1].replace(",", "")} if axis else {})
        if line != last and _number(row[tag]):  # With no step, ranks are known only by printing the same.
            yield row
        last = line


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def too_slow(*_: object) -> None:
        raise TimeoutError("it is too slow")

    before = signal.signal(signal.SIGVTALRM, too_slow)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
