"""Read a user's edge list. Where a file has two readings, stop and name the setting that decides.

A file is a text table, the output of NetworkX's `write_edgelist`, Matrix Market or Parquet. Text is UTF-8, and may be
packed with gzip, bzip2, xz or zip. Columns are found by `KNOWN_NAMES`, and otherwise the first two are taken. With no
header, a third column is the weight. Names stay as written, so `007` is not `7`, and `NA` is a vertex.
"""

import lzma
import re
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import dropwhile, islice
from pathlib import Path

import weights
from graph import Graph
from settings import Layout
from table import NOT_UTF8, SAMPLE, Row, Table, Unreadable

KNOWN_NAMES = {
    "source": re.compile(r"(source|src|from|origin|sender|follower)(node|vertex)?(id|name)?|(node|vertex|id)(id)?1"),
    "target": re.compile(
        r"(target|dst|dest|destination|to|receiver|recipient|followe[de])(node|vertex)?(id|name)?"
        r"|(node|vertex|id)(id)?2"
    ),
    "weight": re.compile(r"(edge)?(weights?|wgt|w|value|count|strength)"),
}
NETWORKX_WEIGHT = re.compile(r"'weight': (?:np\.\w+\()?([^,})]+)")
MOST_DECLARED = 100_000_000  # Vertices of a Matrix Market file.
FEW_LINES = 10


@dataclass(frozen=True)
class Columns:
    header: list[str]  # Empty if the file has none.
    source: int
    target: int
    weight: int | None

    def __str__(self) -> str:
        def name(index: int | None) -> str:
            if index is None:
                return "none"
            return repr(self.header[index]) if self.header else f"column {index + 1}"

        return f"source {name(self.source)}, target {name(self.target)}, weight {name(self.weight)}"


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def named_column(header: list[str], role: str, layout: Layout) -> int | None:
    asked = getattr(layout, role)
    for index, name in enumerate(map(plain, header)):
        if name == plain(asked) if asked and not asked.isdecimal() else KNOWN_NAMES[role].fullmatch(name):
            return index
    return None


def find_header(start: list[Row], layout: Layout, width: int, separator: str) -> tuple[list[str], int]:
    """The header, if there is one, and the first line that can hold an edge. Titles are passed over."""
    for number, cells in start[:10] if layout.header is not False else []:
        sentence = separator == " " and len(cells) != width  # "Flights from Oslo to Rome"
        if not sentence and all(named_column(cells, role, layout) is not None for role in ("source", "target")):
            return cells, number + 1

    def is_title(row: Row) -> bool:
        return len(row[1]) < min(width, 2) and not weights.is_number(row[1][0])

    rows = list(dropwhile(is_title, without_comments(start)))
    if not rows:
        return [], 0
    (number, first), below = rows[0], [cells for _, cells in rows[1:] if len(cells) >= width]
    words_over_numbers = not any(map(weights.is_number, first)) and any(
        all(map(weights.is_number, column)) for column in zip(*below, strict=False)
    )
    is_header = words_over_numbers and len(first) == width if layout.header is None else layout.header
    return (first, number + 1) if is_header else ([], number)


def find_columns(header: list[str], width: int, layout: Layout) -> Columns:
    def find(role: str) -> int | None:
        asked = getattr(layout, role)
        if asked.isdecimal() and 1 <= int(asked) <= width:
            return int(asked) - 1
        index = None if asked.isdecimal() else named_column(header, role, layout)
        if asked and index is None:
            names = f"one of {header}" if header else "a name, with HEADER=yes"
            raise Unreadable(f"it has no column {asked!r}. Set {role.upper()} to 1 to {width}, or to {names}")
        return index

    weighted = layout.weight.lower() != "none"
    source, target, weight = find("source"), find("target"), find("weight") if weighted else None
    # A column with no name, or `#`, numbers the rows.
    named = [at for at in range(width) if not header or header[at] not in ("", "#")]
    free = [at for at in named if at not in (source, target, weight)]
    if header and None in (source, target) and len(free) > (source, target).count(None) + 1:
        raise Unreadable(f"its columns are {header}. Set SOURCE and TARGET to the two that an edge joins")
    source, target = (free.pop(0) if index is None and free else index for index in (source, target))
    if source is None or target is None or source == target:
        raise Unreadable("an edge needs two columns. Separate them by commas, tabs or spaces")
    if weighted and weight is None and not header and free and not (layout.source or layout.target):
        weight = free[0]
    return Columns(header, source, target, weight)


def is_comment(cells: list[str]) -> bool:
    """`#note` is one, and so is an edge that is commented out, but not an edge between two hashtags."""
    mark = cells[0][:1]
    return mark in ("#", "%") and not (len(cells) > 1 and cells[1].startswith(mark))


def without_comments(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if not is_comment(row[1]))


def with_networkx_weights(rows: Iterable[Row]) -> Iterator[Row]:
    """`write_edgelist` ends each line with a dictionary of attributes."""
    for number, cells in rows:
        start = next((at for at, cell in enumerate(cells) if at > 1 and cell.startswith("{")), len(cells))
        found = NETWORKX_WEIGHT.search(" ".join(cells[start:]))
        yield number, [*cells[:start], found[1] if found else "1"]


def vertex_name(cell: str) -> str:
    if cell.endswith(".0") and cell[:-2].isdecimal():  # pandas writes 7 so in a column that once had a gap.
        return cell[:-2]
    return unicodedata.normalize("NFC", cell)


def named_edges(rows: Iterable[Row], columns: Columns, width: int, decimal: str) -> Iterator[tuple[str, str, float]]:
    for number, cells in rows:
        if cells == columns.header:  # Files that were joined repeat it.
            continue
        try:
            if len(cells) > width:
                raise Unreadable(f"{cells} has more than {width} cells. Quote a name that holds the separator")
            cells += [""] * (width - len(cells))
            source, target = cells[columns.source], cells[columns.target]
            if not source or not target:
                raise Unreadable(f"{cells} lacks a source or a target. Complete the line, or delete it")
            weight = 1.0 if columns.weight is None else weights.parse(cells[columns.weight], decimal)
        except Unreadable as error:
            raise Unreadable(f"line {number}: {error}") from None
        yield vertex_name(source), vertex_name(target), weight


def refuse_possible_header(graph: Graph) -> None:
    """Taken for an edge, a header joins two words that occur nowhere else."""
    first, rest = graph.names[:2], graph.edges[["source", "target"]].to_numpy()[1:]
    if len(rest) and rest.min() > 1 and not any(map(weights.is_number, first)):
        raise Unreadable(f"its first row, {first}, may be an edge or a header. Set HEADER to yes or no")


def with_declared_vertices(graph: Graph, size: list[str]) -> Graph:
    """A Matrix Market file begins with its rows, columns and entries. Each row is a vertex, with edges or without."""
    if len(size) != 3 or not all(map(str.isdecimal, size)) or size[0] != size[1]:
        raise Unreadable(f"its size is {' '.join(size)}. A graph needs a square matrix in the coordinate format")
    vertices, _, entries = map(int, size)
    if vertices > MOST_DECLARED:
        raise Unreadable(f"it declares {vertices:,} vertices, and the limit is {MOST_DECLARED:,}. Use a smaller graph")
    if entries != len(graph.edges):
        raise Unreadable(f"it declares {entries:,} entries and holds {len(graph.edges):,}. Get a whole copy")
    linked = set(graph.names)
    lone = [name for name in map(str, range(1, vertices + 1)) if name not in linked]
    if len(linked) + len(lone) != vertices:
        raise Unreadable(f"it has entries outside rows 1 to {vertices:,}. Mend them, or its size")
    return replace(graph, names=[*graph.names, *lone])


def refuse_marked_edges(marked: list[int], edges: int) -> None:
    """A few lines like `#a,b` are edges that were commented out. Many may be edges from hashtags."""
    if len(marked) > max(FEW_LINES, edges / 100):
        raise Unreadable(
            f"{len(marked):,} lines, from line {marked[0]} on, may be edges or comments. "
            "Delete them, or to keep them save the file as CSV with a header"
        )


def doubts(names: list[str]) -> Iterator[str]:
    """Names are kept as written, but some look like slips."""
    words = [name for name in names if not name.removeprefix("-").isdecimal()]
    if 0 < len(words) < len(names) / 2:
        yield f"most vertices are whole numbers, but not {words[:5]}"
    seen: dict[str, str] = {}
    for name in words:
        key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        if (other := seen.setdefault(key, name)) != name:
            yield f"{other!r} and {name!r} count as two vertices"
            return


def parse(table: Table, layout: Layout) -> Graph:
    start = list(islice(table.rows(), SAMPLE))
    from_networkx = table.separator == " " and all(cells[-1].endswith("}") for _, cells in start)
    if from_networkx:
        start = list(with_networkx_weights(start))
    matrix_market = table.banner.startswith("%%matrixmarket")
    if matrix_market:
        start = list(without_comments(start))
        size = start.pop(0)[1] if start else []
    lengths = Counter(len(cells) for _, cells in without_comments(start))
    width = max(lengths, key=lambda length: (lengths[length], length), default=0)
    header, first = (start[0][1], 1) if table.is_parquet else find_header(start, layout, width, table.separator)
    width = len(header) or width

    has_comments = not header or table.separator == " "
    marked: list[int] = []  # The lines that would be edges, but for their first character.

    def data() -> Iterator[Row]:
        marked.clear()
        for number, cells in with_networkx_weights(table.rows()) if from_networkx else table.rows():
            if has_comments and is_comment(cells):
                if len(cells) == width and not matrix_market:
                    marked.append(number)
            elif number >= first:
                yield number, cells

    if not width or not (sample := [cells for _, cells in islice(data(), SAMPLE)]):
        raise Unreadable("it holds no edges. Write one on each line, as source,target")
    columns = find_columns(header, width, layout)
    written = [cells[at] for cells in sample if (at := columns.weight) is not None and at < len(cells)]
    graph = Graph.of(
        named_edges(data(), columns, width, layout.decimal or weights.decimal_of(written, table.separator)),
        directed=not (matrix_market and "symmetric" in table.banner),
        origin=f"{table.path.name} ({columns})",
    )
    if not graph.names:
        raise Unreadable("it holds only headers. Write an edge on each line below the first")
    refuse_marked_edges(marked, len(graph.edges))
    if matrix_market:
        graph = with_declared_vertices(graph, size)
    if not header and layout.header is None and columns.weight is None:
        refuse_possible_header(graph)
    for doubt in doubts(graph.names):
        print(f"Warning: in {table.path.name}, {doubt}.")
    return graph


def read(path: Path, layout: Layout) -> Graph:
    try:
        return parse(Table(path), layout)
    except Unreadable as error:
        raise SystemExit(f"Cannot read the edge list {path.name}: {error}.") from None
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end].splitlines()[-1]
        raise SystemExit(f"Cannot read the edge list {path.name}: at {near!r}, {NOT_UTF8}.") from None
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise SystemExit(f"Cannot read the edge list {path.name}: {error}. Save it again as UTF-8 CSV.") from None
