"""The rows of a table, whatever its compression and separator."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow.parquet as pq

Row = tuple[int, list[str]]  # The number of a line, and its cells.

SAMPLE = 1000  # Lines from which the layout is judged.
COMMENT = re.compile(r"\s*[#%]+( |$)|%%Matrix")
# `a b {'weight': 2, 'colour': 'red'}` from NetworkX and `a b 0,5` hold commas that separate nothing.
SPACED = re.compile(r"[^\s,;]+ +[^\s,;]+ +(\{.*\}|[\d,]+)\s*")
NOT_UTF8 = "it is not UTF-8 text. Save the edges as CSV in UTF-8, or as Parquet"


class Unreadable(Exception):
    """What is wrong with the file, and what to do about it."""


def unpacked(path: Path) -> IO[Any] | io.BufferedIOBase:
    with path.open("rb") as file:
        start = file.read(10)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if re.match(rb"BZh\d1AY&SY", start):
        return bz2.open(path)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.open(path)
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not re.search(r"(?i)^__MACOSX|/$|readme", name)]
            if len(names) != 1:
                raise Unreadable("it is a workbook, or an archive of several files. Save the edges as one CSV file")
            return archive.open(names[0])
    return path.open("rb")


def split(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[Row]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    number = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise Unreadable(f'line {number} has a stray quote ({error}). Write a quote in a name as ""') from None


def separator_of(lines: list[str]) -> str:
    """The one that cuts the most lines into the same number of cells."""

    def agreement(separator: str) -> int:
        widths = Counter(len(cells) for _, cells in split(lines, separator) if len(cells) > 1)
        # Names hold spaces far more often than they hold the other separators.
        return max(widths.values(), default=0) * (1 if separator == " " else 2)

    if all(SPACED.fullmatch(line) for line in lines if line.strip()):
        return " "
    return max("\t;,| ", key=agreement)


class Table:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.separator = self.banner = ""
        with path.open("rb") as file:
            self.is_parquet = file.read(4) == b"PAR1"
        if not self.is_parquet:
            self.separator = separator_of(list(islice(filter(str.strip, self.lines()), SAMPLE)))

    def lines(self) -> Iterator[str]:
        """Comments and Excel's `sep=;` come as empty lines, so that the numbering holds."""
        with io.TextIOWrapper(unpacked(self.path), "utf-8") as text:  # type: ignore[type-var]
            for number, line in enumerate(text):
                if "\0" in line:
                    raise Unreadable(NOT_UTF8)
                line = line.lstrip("\ufeff").replace("\x1a", "")
                if number == 0:
                    self.banner = line.lower()
                yield "\n" if COMMENT.match(line) or (number == 0 and line.startswith("sep=")) else line

    def rows(self) -> Iterator[Row]:
        if not self.is_parquet:
            yield from split(self.lines(), self.separator, strict=True)
            return
        with pq.ParquetFile(self.path) as file:
            yield 0, file.schema_arrow.names
            batches = (zip(*batch.to_pydict().values(), strict=True) for batch in file.iter_batches())
            for number, values in enumerate(chain.from_iterable(batches), 1):
                yield number, ["" if value is None else str(value) for value in values]
