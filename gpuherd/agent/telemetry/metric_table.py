"""Turn the rows of a text log into curves. It works on whole columns, since a log can have millions of rows."""

from __future__ import annotations

import itertools
import math
from array import array
from typing import Any, Iterable, Iterator, Mapping, Sequence

from . import metric_names
from .metric_series import Series

STEPS = (
    *("global_step", "trainer/global_step", "_step", "step", "steps", "iter", "iter_num", "iteration", "update"),
    *("num_updates", "training_iteration", "time/total_timesteps", "batch_idx"),
)
EPOCHS = ("epoch", "epochs")
_SPLIT_COLUMNS = ("mode", "split", "phase", "stage", "set", "subset", "dataset", "type")
_NAME_COLUMNS = ("metric", "name", "tag", "key")
"""In a table with a row for each point, whose number is under `value`."""
_NOT_CURVES = {*STEPS, *EPOCHS, "rank", "time", "timestamp", "_timestamp", "wall_time", "wall time", ""}
Columns = Mapping[str, Sequence[Any]]


def is_log(names: Iterable[str]) -> bool:
    """Whether these are the columns of a log. Tables of predictions and data sets have neither a step nor a loss."""
    return any(name.strip().lower() in (*STEPS, *EPOCHS) or metric_names.words(name)[-1:] == ["loss"] for name in names)


def flattened(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested value is named like `test.bleu`. COCO's list of scores stands for its first, which is the AP."""
    for key, value in row.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        elif not isinstance(value, list):
            yield prefix + key, value
        elif value and _is_list_of_scores(prefix + key):
            yield prefix + key, value[0]


def _is_list_of_scores(name: str) -> bool:
    said = metric_names.meaning(name)
    return bool(said.kind and said.kind.name == "map") and "class" not in said.measure


class Table:
    """The curves of one log."""

    def __init__(self) -> None:
        self.series: dict[str, Series] = {}
        self.not_numbers: dict[str, str] = {}
        """For each column that has one, a cell that is no number."""
        self._placed: set[str] = set()

    def add_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        columns = _columns(rows)
        if any(not {dict, list}.isdisjoint(map(type, cells)) for cells in columns.values()):
            columns = _columns([dict(flattened(row)) for row in rows])
        self.add_columns({name: cells for name, cells in columns.items() if bool not in set(map(type, cells))})

    def add_columns(self, columns: Columns, split: str = "") -> None:
        """Add rows, in which an empty cell is None or empty text. `split` goes before each name that has none."""
        by_heading = {name.strip().lower(): name for name in columns}
        for name in (by_heading[each] for each in _SPLIT_COLUMNS if each in by_heading):
            if any(metric_names.split_word(str(cell)) for cell in set(columns[name])):
                for label, part in _grouped(columns, name):
                    self.add_columns(part, label if metric_names.split_word(label) else "")
                return
        for name in (by_heading[each] for each in _NAME_COLUMNS if each in by_heading and "value" in by_heading):
            for label, part in _grouped(columns, name):
                part[label] = part.pop(by_heading["value"])
                self.add_columns(part, split)
            return
        step_axes = [_axis(columns[by_heading[each]]) for each in STEPS if each in by_heading]
        epoch_axes = [_axis(columns[by_heading[each]]) for each in EPOCHS if each in by_heading]
        for heading, name in by_heading.items():
            if heading not in _NOT_CURVES:
                self._add(metric_names.with_split(split, name.strip()), columns[name], step_axes, epoch_axes)

    def _add(
        self, tag: str, cells: Sequence[Any], step_axes: list[array[float]], epoch_axes: list[array[float]]
    ) -> None:
        values, present, odd = _numbers(cells)
        if odd:
            self.not_numbers[tag] = odd
        if not values:
            return
        steps, epochs = _first_known(step_axes, present), _first_known(epoch_axes, present)
        series = self.series.setdefault(tag, Series())
        places = steps or epochs
        # Among rows with steps, one with none, such as a line of totals, is no point.
        if places:
            self._placed.add(tag)
        elif tag in self._placed:
            return
        series.per_epoch = bool(epochs and not steps)
        if not math.isfinite(sum(places)):
            known = list(map(math.isfinite, places))
            values, places, epochs = (array("d", itertools.compress(each, known)) for each in (values, places, epochs))
        series.add(values, places, epochs if steps else ())


def _columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    return {name: [row.get(name) for row in rows] for name in names}


def _grouped(columns: Columns, by: str) -> Iterator[tuple[str, dict[str, Sequence[Any]]]]:
    """For each value of the column `by`, the other columns of the rows that have it."""
    places: dict[str, list[int]] = {}
    for place, cell in enumerate(columns[by]):
        places.setdefault(str(cell or "").strip(), []).append(place)
    for label, rows in places.items():
        yield label, {name: [cells[row] for row in rows] for name, cells in columns.items() if name != by}


def _numbers(cells: Sequence[Any]) -> tuple[array[float], list[bool] | None, str]:
    """The numbers among some cells, which cells they are unless they are all, and a cell that is no number."""
    try:
        return array("d", map(float, cells)), None, ""
    except (ValueError, TypeError, OverflowError):
        present = [cell is not None and cell != "" for cell in cells]
    values, odd = array("d"), ""
    for place in itertools.compress(itertools.count(), present):
        try:
            values.append(float(cells[place]))
        except (ValueError, TypeError, OverflowError):
            present[place], odd = False, str(cells[place]).strip() or odd
    return values, present, odd


def _axis(cells: Sequence[Any]) -> array[float]:
    """A column of steps or epochs, with NaN where it has none."""
    values, present, _ = _numbers(cells)
    if present is None:
        return values
    known = iter(values)
    return array("d", (next(known) if there else math.nan for there in present))


def _first_known(axes: list[array[float]], present: list[bool] | None) -> array[float]:
    """The first of the axes that the `present` rows have."""
    for axis in axes:
        places = axis if present is None else array("d", itertools.compress(axis, present))
        if any(map(math.isfinite, places)):
            return places
    return array("d")
