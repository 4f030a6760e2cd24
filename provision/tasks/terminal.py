"""The terminal as the library's sink, and a stack that reports to it."""

import sys
import time
from dataclasses import dataclass

from gpuherd.core.units import format_size

from ..cluster.stack import Stack
from ..progress import LogStream, Sink
from .views import console
from .views.logs import LogPrinter


class Terminal(Sink):
    _next_line = 0.0

    def say(self, text: str) -> None:
        console.say(text)

    def warn(self, text: str) -> None:
        console.warn(text)

    def transfer(self, verb: str, done: int, total: int, seconds: float) -> None:
        if (live := sys.stderr.isatty()) or time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + 5
            rate = format_size(done / seconds)
            console.say(f"{verb} {format_size(done)} of {format_size(total)}, {rate}/s", end="" if live else "\n")

    def logs(self, label: str) -> LogStream:
        return LogPrinter(label)


TERMINAL = Terminal()


@dataclass(frozen=True)
class TerminalStack(Stack):
    sink: Sink = TERMINAL
    keep_connections: bool = True
