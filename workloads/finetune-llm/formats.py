"""The rows of JSON lines, CSV and Parquet files, and the columns that make a row an example."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from harness.errors import UserError

JSON_SUFFIXES, CSV_SUFFIXES, PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), ".parquet"
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, PARQUET)
CHATS = (("messages",), ("conversations",), ("conversation",))
# The names of a prompt's column and of its completion's.
PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
)
PROMPTS = (("prompt",), ("instruction",), ("question",), ("input",))  # with no answer, for TASK=generate
SHAPES = 'Give each row "messages", or "prompt" and "completion", or "text".'
HEADER_WITHIN = 10  # lines, since a spreadsheet may have a title
MOST_BYTES = 2**30  # the text is held in memory while it is encoded


def read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each with its place, for messages."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path} is not JSON lines, CSV or Parquet. Give a .jsonl, .csv, .tsv or .parquet file.")
    if suffix == PARQUET:
        unit, rows = "Row", parquet_rows(path)
    else:
        unit, rows = "Line", (csv_rows if suffix in CSV_SUFFIXES else json_rows)(path, read_text(path))
    return ((f"{unit} {number:,} of {path}", row) for number, row in rows)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"Line {line:,} of {path} is not UTF-8 text. "
            "Save the file as UTF-8, or convert it: iconv -f ENCODING -t UTF-8"
        ) from None


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error} Copy or save it again.") from None


def text_size(path: Path) -> int:
    """In bytes, once unpacked."""
    if path.suffix.lower() != PARQUET:
        return path.stat().st_size
    with open_parquet(path) as file:
        return sum(file.metadata.row_group(number).total_byte_size for number in range(file.num_row_groups))


def parquet_rows(path: Path) -> Iterator[tuple[int, Any]]:
    with open_parquet(path) as file:
        rows = (row for batch in file.iter_batches() for row in batch.to_pylist(maps_as_pydicts="lossy"))
        yield from enumerate(map(without_nulls, rows), start=1)


def without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def json_rows(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Objects one after another, or in one array, each with the line on which it begins."""
    decoder = json.JSONDecoder(parse_constant=lambda _: None)  # NaN is how pandas writes an empty cell
    between = re.compile(r"[\s,\[\]\ufeff]*")
    number, start, end = 1, 0, 0
    while (gap := between.match(text, end)) and gap.end() < len(text):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"Line {number:,} of {path} does not begin valid JSON: {error}. Mend or remove that example."
            ) from None
        yield number, row


def csv_rows(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """The header is the first line that names the columns of an example, and it shows the delimiter."""
    lines = io.StringIO(text)
    top = list(islice(lines, HEADER_WITHIN))
    headers = ((at, mark, next(csv.reader([line], delimiter=mark))) for at, line in enumerate(top) for mark in ",;\t|")
    csv.field_size_limit(MOST_BYTES)
    found = next((header for header in headers if columns_of(map(tidy, header[2]))), None)
    if not found:
        raise UserError(f"{path} has no header with the columns of an example. {SHAPES}")
    skipped, delimiter, names = found
    spaced = names[-1].startswith(" ")  # as in "prompt, completion"; otherwise a cell's indent is its own
    reader = csv.reader(chain(top[skipped + 1 :], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    if twice := [name for name in map(tidy, names) if name and list(map(tidy, names)).count(name) > 1]:
        raise UserError(f"Line {skipped + 1} of {path} names the column {twice[0]} twice. Rename one.")
    number = skipped + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells under {len(names)} headings")
            if any(cell.strip() for cell in cells) and cells != names:
                yield number, dict(zip(names, cells, strict=False))
            number = skipped + 2 + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"Line {number:,} of {path} is not valid CSV: {error}. "
            f"Put text that holds {delimiter!r} or quotes inside quotes, with its own quotes doubled."
        ) from None


def tidy(name: str) -> str:
    return name.strip().strip('"').lower()


def columns_of(names: Iterable[str]) -> tuple[str, ...]:
    present = set(names)
    return next((shape for shape in (*CHATS, *PAIRS, ("text",), *PROMPTS) if present.issuperset(shape)), ())
