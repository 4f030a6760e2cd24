"""Lay a table out for a screen of some width, without breaking a word, a number or an id."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

_GAP = "  "
_NARROWEST_PROSE = 24
_AMOUNT = re.compile(r"[-$]?[\d,.]+(e[-+]\d+|[%x]| ?[kMGT]?B)?|(\d+[dhms])+|n/a|\?|")


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: list[str]
    folds: bool
    """Its cells may go on in the next line, after a space."""

    @cached_property
    def width(self) -> int:
        return max(map(_width, [self.heading, *self.cells]))

    @cached_property
    def least_width(self) -> int:
        if not self.folds:
            return self.width
        words = (word for cell in self.cells for word in cell.split())
        return min(self.width, max(_NARROWEST_PROSE, _width(self.heading), *map(_width, words)))

    @cached_property
    def holds_amounts(self) -> bool:
        return all(map(_AMOUNT.fullmatch, self.cells))

    def padded(self, text: str, width: int) -> str:
        room = " " * (width - _width(text))
        return room + text if self.holds_amounts else text + room


def layout(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    width: int | None,
    drop: Sequence[str] = (),
    fold: Sequence[str] = (),
) -> list[str]:
    """The lines of a table. A column with nothing in it is left out, and with no `width` no other is.

    To fit, the cells under the headings in `fold` take several lines, and the columns in `drop` go, the first first.
    """
    cells = [[_text(cell) for cell in row] for row in rows]
    columns = [
        _Column(heading, [row[index] for row in cells], heading in fold) for index, heading in enumerate(headings)
    ]
    columns = [column for column in columns if any(column.cells) or not cells]
    if width:
        columns = _those_that_fit(columns, width, drop)
    widths = _share(columns, width) if width else [column.width for column in columns]
    lines, all_fit = [], widths == [column.width for column in columns]
    for row in zip(*([column.heading, *column.cells] for column in columns), strict=True):
        if all_fit:
            lines.append(_GAP.join(map(_Column.padded, columns, row, widths)).rstrip())
            continue
        parts = [_folded(text, room) for text, room in zip(row, widths, strict=True)]
        for index in range(max(map(len, parts))):
            texts = (part[index] if index < len(part) else "" for part in parts)
            lines.append(_GAP.join(map(_Column.padded, columns, texts, widths)).rstrip())
    return lines


def _those_that_fit(columns: list[_Column], width: int, drop: Sequence[str]) -> list[_Column]:
    """A column that is the same in every row is the least useful of all."""

    def worth(column: _Column) -> tuple[bool, int]:
        return len(set(column.cells)) > 1, drop.index(column.heading)

    spare = width - _spanned(column.least_width for column in columns if column.heading not in drop)
    dropped = set()
    for column in sorted((column for column in columns if column.heading in drop), key=worth, reverse=True):
        if column.least_width + len(_GAP) <= spare:
            spare -= column.least_width + len(_GAP)
        else:
            dropped.add(column.heading)
    return [column for column in columns if column.heading not in dropped]


def _share(columns: list[_Column], width: int) -> list[int]:
    """Each column's width. Those that fold share the room that is left."""
    widths = [column.least_width for column in columns]
    for _ in range(width - _spanned(widths)):
        if cramped := [index for index, column in enumerate(columns) if widths[index] < column.width]:
            widths[min(cramped, key=widths.__getitem__)] += 1
    return widths


def _spanned(widths: Iterable[int]) -> int:
    return sum(width + len(_GAP) for width in widths) - len(_GAP)


def _folded(text: str, width: int) -> list[str]:
    if _width(text) <= width:
        return [text]
    lines: list[str] = []
    for word in text.split():
        if lines and _width(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _text(cell: object) -> str:
    """On one line, and with nothing that a terminal would obey."""
    text = "" if cell is None else str(cell)
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else " " if letter.isspace() else "?" for letter in text)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
