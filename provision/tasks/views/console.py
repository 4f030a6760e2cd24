"""What the user sees. Results go to standard output; progress, warnings and errors to standard error."""

import itertools
import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gpuherd.agent.protocol.advice import addressed

if TYPE_CHECKING:
    from gpuherd.core.checks import Check

_lock = threading.Lock()
_MOST_FOLDED = 100
"""Rows. Rich folds cells to fit the screen, but takes a millisecond for each row."""
_stack = ""
"""The `--stack` of the task that is running."""


@contextmanager
def about(stack: str) -> Iterator[None]:
    """While a task runs, the commands that its messages suggest are aimed at its stack."""
    global _stack
    before, _stack = _stack, stack
    try:
        yield
    finally:
        _stack = before


def aimed(text: str) -> str:
    """The text with its commands aimed at the task's stack."""
    return addressed(text, _stack)


def show(text: str) -> None:
    """A line of a task's result that may suggest a command."""
    print(aimed(text))


def say(text: str, end: str = "\n") -> None:
    """A line of progress. On a terminal it replaces any meter that was showing."""
    with _lock:
        try:
            sys.stderr.write(("\r\033[K" if sys.stderr.isatty() else "") + aimed(text) + end)
            sys.stderr.flush()
        except BrokenPipeError:  # As in `fab down 2>&1 | head -1`. The work must go on with nobody reading.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def warn(text: str) -> None:
    say(f"Warning: {text}")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    if len(cells) > _MOST_FOLDED:
        _print_aligned([list(headings), *cells])
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, overflow="fold", no_wrap=index == 0)
    for row in cells:
        # As Text, so that brackets in a user's words are not taken for markup.
        table.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def _print_aligned(rows: list[list[str]]) -> None:
    from rich.cells import cell_len

    columns = []
    for column in itertools.zip_longest(*rows, fillvalue=""):
        texts = [text if text.isprintable() else "".join(map(_printable, text)) for text in column]
        sizes = [len(text) if text.isascii() else cell_len(text) for text in texts]
        width = max(sizes)
        columns.append([text + " " * (width - size) for text, size in zip(texts, sizes, strict=True)])
    print("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)))


def _printable(letter: str) -> str:
    return letter if letter.isprintable() else " " if letter.isspace() else "?"


def print_checks(checks: Iterable["Check"]) -> None:
    for check in checks:
        show(f"{check.status:<5} {check.name}: {check.detail}")
        if check.remedy and check.status != "ok":
            show(f"      {check.remedy}")
