"""Read the metrics in one file: TensorBoard's events, CSV, JSON lines, a JSON document or what a script prints.

Each reader remembers how far it has come, so that another look at a growing file reads only what is new.
"""

from __future__ import annotations

import codecs
import contextlib
import csv
import json
import math
import os
import re
import signal
import threading
from typing import IO, Any, Callable, Dict, Iterator, Mapping, Tuple

from . import metric_names, metric_table, tensorboard
from .metric_series import Series
from .metric_table import Table

RESULTS = "metrics.json"
OVERRIDES = ".hydra/overrides.yaml"
MAX_BYTES = 100_000_000
"""Of a longer text file only the end is read."""
_TEXT_BLOCK, _EVENT_BLOCK, _HEAD, _SEAM = 1 << 18, 1 << 22, 1 << 16, 256
_PATTERN_SECONDS = 2.0
"""For each pattern and block of the log."""
_LIKELY = re.compile(
    r"\.(csv|tsv|jsonl|ndjson)$|(log|metric|histor|stat|result|train|scalar|progress)[^/]*\.(json|log|txt)$", re.I
)
_PRINTED_STEP = re.compile(r"\b(?:step|iter(?:ation)?|update)s?[\s:=#\[]*(\d+(?:,\d{3})*)", re.I)
_PRINTED_EPOCH = re.compile(r"\bepoch[\s:=#\[]*(\d+)", re.I)
_HYDRA_RUN = re.compile(r"\[\S*HYDRA\S*\]\s+#(\d+) : .*\n")
_THOUSANDS = re.compile(r"\s*\d{1,3}([,.'\s]\d{3})+\s*")

# Patterns are written from healthy lines, and would pass over a NaN or an exponent.
_NOT_FINITE, _STAND_IN = re.compile(r"\b(?:nan|NaN|NAN|inf|Inf|Infinity)\b"), "7.0707070707"
_EXPONENT = re.compile(r"\d*(?:\.\d+)?[eE][-+]?\d+")
_HELD_OUT_BEFORE = re.compile(r"(?i)(?<![a-z])(?:val|valid|validation|eval|test|dev)[ _/-]$")
_CONTEXT = 1000
"""The characters on each side of a printed number in which its step is looked for."""

EventDecoder = Callable[[bytes], Tuple[Dict[str, tensorboard.Points], int]]


def may_hold_metrics(path: str) -> bool:
    """Whether a file that a job saved is looked at for its curves and results."""
    return tensorboard.is_event_file(path) or bool(_LIKELY.search(path)) or path.endswith(OVERRIDES)


def check_pattern(pattern: str) -> None:
    """Raise `ValueError` unless this can find a metric in a log."""
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if groups != 1:
        raise ValueError("put one pair of brackets around the number, and write any others as (?:...)")


class LogFile:
    """What has been read of one file."""

    def __init__(self, path: str, limit: float) -> None:
        self.path, self.limit = path, limit
        self.modified = 0.0
        self._looked_at: tuple[int, int, bool] | None = None
        self._start_over()

    def _start_over(self) -> None:
        self.table = Table()
        self.results: dict[str, float] = {}
        """The numbers that are no curves."""
        self.cut = False
        """Whether the file was longer than the limit, so that only its end was read."""
        self._problems: dict[str, str] = {}
        self._offset = 0
        self._seams = (b"", b"")

    @property
    def problems(self) -> list[str]:
        """Sentences on what was left out."""
        return list(self._problems.values())

    def update(self, source: str, complete: bool) -> None:
        """Read what is new in `source`. Once it is `complete`, a last line counts even if it has no end."""
        try:
            with open(source, "rb") as file:
                status = os.fstat(file.fileno())
                if self._looked_at == (status.st_size, status.st_mtime_ns, complete):
                    return
                self._looked_at, self.modified = (status.st_size, status.st_mtime_ns, complete), status.st_mtime
                if self._offset and self._seams != self._read_seams(file):  # Lightning does so for each new column.
                    self._start_over()
                self._read(file, status.st_size, complete)
                self._seams = self._read_seams(file)
        except FileNotFoundError:  # It is being moved or replaced.
            return
        except (OSError, ValueError, RecursionError, OverflowError, csv.Error) as error:
            self._start_over()
            self._problems["unreadable"] = f"{self.path} cannot be read: {error}."

    def _read_seams(self, file: IO[bytes]) -> tuple[bytes, bytes]:
        """The first and the last bytes that were read, which tell a file that grew from one that was written anew."""
        size = min(_SEAM, self._offset)
        return os.pread(file.fileno(), size, 0), os.pread(file.fileno(), size, self._offset - size)

    def _read(self, file: IO[bytes], size: int, complete: bool) -> None:
        raise NotImplementedError


class EventFile(LogFile):
    def __init__(self, path: str, limit: float, decode: EventDecoder) -> None:
        super().__init__(path, limit)
        self.decode = decode

    def _read(self, file: IO[bytes], size: int, complete: bool) -> None:
        if not self._offset and size > self.limit:
            self._offset, self.cut = int(size - self.limit), True
        file.seek(self._offset)
        rest = b""
        while more := file.read(max(_EVENT_BLOCK, len(rest))):
            data = rest + more
            found, used = self.decode(data)
            for tag, points in found.items():
                self.table.series.setdefault(tag, Series()).add_timed(*points)
            self._offset, rest = self._offset + used, data[used:]


class _Lines(LogFile):
    """A file that is read in blocks of whole lines."""

    def _start_over(self) -> None:
        super()._start_over()
        self._decoder: codecs.IncrementalDecoder | None = None
        self._unfinished = ""

    def _read_lines(self, file: IO[bytes], size: int, complete: bool, take: Callable[[str], None]) -> None:
        torn = False
        if not self._decoder:
            head = os.pread(file.fileno(), _HEAD, 0)
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(head))(errors="replace")
            if size > self.limit:
                self._decoder.decode(head[:4])  # The byte order mark.
                self._offset, self.cut, torn = int(size - self.limit) // 4 * 4, True, True
                self._problems["cut"] = f"Only the last {self.limit / 1e6:g} MB of {self.path} were read."
        file.seek(self._offset)
        while data := file.read(max(_TEXT_BLOCK, len(self._unfinished))):
            self._offset += len(data)
            lines, end, self._unfinished = (self._unfinished + _one_line_end(self._decoder.decode(data))).rpartition(
                "\n"
            )
            if end:
                take((lines + end).partition("\n")[2] if torn else lines + end)
                torn = False
        if complete and self._unfinished and not torn:
            take(self._unfinished + "\n")
            self._unfinished = ""


class TextLog(_Lines):
    """CSV, JSON lines or a JSON document, as its first lines show. Any other file has no metrics."""

    def _start_over(self) -> None:
        super()._start_over()
        self._take: Callable[[str], None] | None = None
        self._heading: list[str] = []
        self._delimiter = ","
        self._before_heading = False

    @property
    def problems(self) -> list[str]:
        found = super().problems
        if self._unfinished.strip():
            found.append(f"The last line of {self.path} has no end and may be half written, so it is left out.")
        for name in sorted(self.table.not_numbers.keys() & self.table.series.keys())[:1]:
            cell = self.table.not_numbers[name][:20]
            found.append(f"{self.path} has {cell!r} under {name}. What is no number is left out.")
        return found

    def _read(self, file: IO[bytes], size: int, complete: bool) -> None:
        if not self._take:
            self._start_over()
            head = _text(os.pread(file.fileno(), _HEAD, 0)).lstrip()
            if self._is_document(head):
                self._take_document(file, size)
                return
            self._recognise(head.split("\n")[: None if complete else -1][:10], whole=size <= self.limit)
        if self._take:
            self._read_lines(file, size, complete, self._take)

    def _is_document(self, head: str) -> bool:
        if self.path.endswith("trainer_state.json"):
            return True
        if re.match(r"\[\s*\{", head):
            return metric_table.is_log(re.findall(r'"([^"]*)"\s*:', head[:1000]))
        first, _, rest = head.partition("\n")
        is_json_lines = _json_row(first) and rest.strip()
        return os.path.basename(self.path) == RESULTS and head.startswith("{") and not is_json_lines

    def _take_document(self, file: IO[bytes], size: int) -> None:
        if size > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES // 10**6} MB")
        document = json.loads(_text(file.read()))
        rows = document.get("log_history") if isinstance(document, dict) else document
        if isinstance(rows, list):
            self.table.add_rows([row for row in rows if isinstance(row, dict)])
        elif os.path.basename(self.path) == RESULTS:
            for name, value in metric_table.flattened(document):
                with contextlib.suppress(ValueError):
                    if not isinstance(value, bool):  # Strict JSON writes NaN as null.
                        self.results[name] = math.nan if value is None else float(value)

    def _recognise(self, lines: list[str], whole: bool) -> None:
        if any(line.startswith("{") for line in lines):
            is_settings = self.path.endswith(".json") and len(list(filter(None, lines))) == 1
            if not is_settings and any(metric_table.is_log(_json_row(line)) for line in lines):
                self._take = self._take_json_lines
            return
        for line in lines:
            delimiter = max(",;\t", key=line.count)
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if delimiter in line and metric_table.is_log(names):
                self._heading, self._delimiter, self._before_heading = names, delimiter, whole
                self._take = self._take_table
                return

    def _take_json_lines(self, text: str) -> None:
        lines = list(filter(None, text.split("\n")))
        try:
            rows = json.loads(f"[{','.join(lines)}]")
        except (ValueError, RecursionError):
            rows = []
        if len(rows) != len(lines) or set(map(type, rows)) - {dict}:
            rows = [_json_row(line) for line in lines]
            for line in [line for line, row in zip(lines, rows) if line.strip() and not row][:1]:
                said = f"{self.path} has a line that is no whole JSON object, {line[:30]!r}. Such lines are left out."
                self._problems.setdefault("torn", said)
        self.table.add_rows(rows)

    def _take_table(self, text: str) -> None:
        rows = list(csv.reader(text[:-1].split("\n"), delimiter=self._delimiter, skipinitialspace=True))
        names, width = self._heading, len(self._heading)
        if self._before_heading:
            self._before_heading = names not in rows
            del rows[: len(rows) if self._before_heading else rows.index(names) + 1]
        if names in rows or set(map(len, rows)) != {width}:
            if any(any(row[width:]) for row in rows):
                self._problems["long"] = f"{self.path} has rows that are longer than its heading. They are left out."
            rows = [(row + [""] * width)[:width] for row in rows if row != names and not any(row[width:])]
        columns = dict(zip(names, zip(*rows)))
        if self._delimiter != "," or re.search("[\"' ]", text):
            columns = {name: _as_written(name, cells, self._delimiter) for name, cells in columns.items()}
        self.table.add_columns(columns)


class PrintedLog(_Lines):
    """The script's log, in which each of the `patterns` finds a metric."""

    def __init__(self, limit: float, patterns: Mapping[str, str]) -> None:
        self.patterns = patterns
        super().__init__("log.txt", limit)

    def _start_over(self) -> None:
        super()._start_over()
        self.tables = {"": self.table}
        """By the number of the run in a Hydra multirun. Any other script has one, under no number."""
        self._last_lines: dict[str, str] = {}

    @property
    def problems(self) -> list[str]:
        found = {tag for table in self.tables.values() for tag in table.series} | self._problems.keys()
        fruitless = [f"The pattern for {tag} finds no number in the log." for tag in self.patterns if tag not in found]
        return [*super().problems, *(fruitless if self.modified else ())]

    def _read(self, file: IO[bytes], size: int, complete: bool) -> None:
        self._read_lines(file, size, complete, self._take)

    def _take(self, text: str) -> None:
        first, *later = _HYDRA_RUN.split(text) if "HYDRA" in text else [text]
        self._match(first)
        for number, part in zip(later[::2], later[1::2]):
            self.table = self.tables.setdefault(number, Table())
            self._match(part)

    def _match(self, text: str) -> None:
        if "nan" in text.lower() or "inf" in text.lower():
            text = _NOT_FINITE.sub(_STAND_IN, text)
        for tag in (tag for tag in self.patterns if tag not in self._problems):
            try:
                with _time_limit(_PATTERN_SECONDS):
                    rows = list(self._rows(text, tag))
            except (TimeoutError, re.error, IndexError) as error:
                self._problems[tag] = f"The pattern for {tag} cannot be used: {error}."
                continue
            self.table.add_columns(dict(zip((tag, "step", "epoch"), zip(*rows))))

    def _rows(self, text: str, tag: str) -> Iterator[tuple[str, str, str]]:
        """Each number that a pattern finds, with the step and the epoch that its line names."""
        # `loss` also matches `val loss`.
        avoid_held_out = not metric_names.split_word(tag) and any(
            word in text.lower() for word in ("val", "test", "dev")
        )
        has_epochs, last_line = "epoch" in text.lower(), self._last_lines.get(tag)
        for found in re.finditer(self.patterns[tag], text, re.MULTILINE):
            first, last = found.span()
            near = first - _CONTEXT if first > _CONTEXT else 0
            start, end = text.rfind("\n", near, first) + 1 or near, text.find("\n", last, last + _CONTEXT)
            line = text[start : end if end >= 0 else last + _CONTEXT]
            if avoid_held_out and _HELD_OUT_BEFORE.search(text, max(start, first - 12), first):
                continue
            if line == last_line:  # With no step, ranks are known only by printing the same.
                continue
            self._last_lines[tag] = last_line = line
            exponent = _EXPONENT.match(text, found.end(1)) if found[1] else None
            number = (found[1] or "").rstrip(".,") + (exponent[0] if exponent else "")
            step, epoch = _PRINTED_STEP.search(line), has_epochs and _PRINTED_EPOCH.search(line)
            if _STAND_IN in number:
                number = "nan"
            yield number, step[1].replace(",", "") if step else "", epoch[1] if epoch else ""


def _one_line_end(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _text(data: bytes) -> str:
    return _one_line_end(data.decode(json.detect_encoding(data), errors="replace"))


def _as_written(name: str, cells: tuple[str, ...], delimiter: str) -> tuple[str, ...]:
    """A spreadsheet's numbers as Python reads them. A step is whole, so what parts its digits is no decimal point."""
    if name.strip().lower() in metric_table.STEPS and not "".join(cells).isdigit():
        cells = tuple(re.sub(r"\D", "", cell) if _THOUSANDS.fullmatch(cell) else cell for cell in cells)
    return cells if delimiter == "," else tuple(cell.replace(",", ".") for cell in cells)


def _json_row(line: str) -> Mapping[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        row = json.loads(line)
        return row if isinstance(row, dict) else {}
    return {}


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Only a signal can end a slow regular expression, and only in the main thread."""

    def too_slow(*_: object) -> None:
        raise TimeoutError("it is too slow")

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGVTALRM, too_slow)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
