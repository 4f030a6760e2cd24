"""What the user sees. Results go to standard output; progress, warnings and errors to standard error."""

import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

from gpuherd.agent.protocol.advice import addressed

from .wrapping import wrapped

if TYPE_CHECKING:
    from gpuherd.core.checks import Check

_lock = threading.Lock()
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


def _width(stream: TextIO) -> int | None:
    """That of the terminal, if the stream leads to one that knows it."""
    with suppress(OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns or None
    return None


def fitted(text: str, stream: TextIO, hang: int = 0) -> str:
    """On a terminal, with its long lines broken between words."""
    width = _width(stream)
    return wrapped(text, width, hang) if width else text


def show(text: str) -> None:
    """A line of a task's result that may suggest a command."""
    print(fitted(aimed(text), sys.stdout))


def show_labelled(label: str, text: str) -> None:
    """Like `show`. If the text needs more lines, they stay to the right of the label."""
    print(fitted(label + aimed(text), sys.stdout, hang=len(label)))


def say(text: str, end: str = "\n") -> None:
    """A line of progress. On a terminal it replaces any meter that was showing."""
    quote(fitted(aimed(text), sys.stderr), end)


def quote(text: str, end: str = "\n") -> None:
    """Like `say`, for another program's words, which stay as they are."""
    with _lock:
        try:
            sys.stderr.write(("\r\033[K" if sys.stderr.isatty() else "") + text + end)
            sys.stderr.flush()
        except BrokenPipeError:  # As in `fab down 2>&1 | head -1`. The work must go on with nobody reading.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def warn(text: str) -> None:
    say(f"Warning: {text}")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], drop: Sequence[str] = (), fold: Sequence[str] = ()
) -> None:
    """A pipe gets every column, and one line for each row. For `drop` and `fold`, see `tables.layout`."""
    from .tables import layout

    print("\n".join(layout(headings, rows, _width(sys.stdout), drop, fold)))


def print_checks(checks: Iterable["Check"]) -> None:
    for check in checks:
        show_labelled(f"{check.status:<5} ", f"{check.name}: {check.detail}")
        if check.remedy and check.status != "ok":
            show_labelled(" " * 6, check.remedy)
