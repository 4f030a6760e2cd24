"""Logs on the terminal, with each node's lines kept whole and labelled."""

import re
import sys
import threading

from gpuherd.agent.jobs.results import LOGS

from ...progress import LogStream

_LONGEST_LINE = 1 << 16
_printing = threading.Lock()


class LogPrinter(LogStream):
    """One node's logs. The script's goes to standard output, and the set-up's to standard error."""

    def __init__(self, label: str) -> None:
        """With a label, which tells nodes apart, only whole lines are printed."""
        self._label = f"{label} | ".encode() if label else b""
        self._held = dict.fromkeys(LOGS, b"")
        self._in_mid_line = False

    def feed(self, log: str, data: bytes) -> None:
        if self._label:
            data = self._held[log] + data
            # A progress bar ends its lines with CR. The last byte waits, as it may be half of a CRLF.
            cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            if len(data) - cut > _LONGEST_LINE:
                data, cut = data + b"\n", len(data) + 1
            data, self._held[log] = data[:cut], data[cut:]
            if data:
                body = data[:-1].replace(b"\n", b"\n" + self._label)
                if b"\r" in body:
                    body = re.sub(rb"\r(?!\n|\Z)", b"\r" + self._label, body)
                data = self._label + body + data[-1:]
        stream = sys.stdout if log == "log.txt" else sys.stderr
        with _printing:
            stream.buffer.write(data)
            stream.buffer.flush()
        if data:
            self._in_mid_line = not data.endswith(b"\n")

    def close(self) -> None:
        for log in LOGS:
            if self._held[log]:
                self.feed(log, b"\n")
        # On a terminal, the next message would replace a last line that has no end.
        if self._in_mid_line and sys.stderr.isatty():
            print(file=sys.stderr)
