"""The sink that library code reports progress to, since it never prints by itself."""

import logging
import threading
import time

from gpuherd.agent.protocol.advice import addressed
from gpuherd.agent.protocol.replies import LogFrame

logger = logging.getLogger("gpuherd")
logger.addHandler(logging.NullHandler())


class LogStream:
    """Receives one node's logs as they arrive: the script's `log.txt`, and `setup.txt`. This one drops them."""

    def take(self, message: LogFrame, data: bytes) -> None:
        self.feed(message["log"], data)

    def feed(self, log: str, data: bytes) -> None:
        pass

    def close(self) -> None:
        pass


class Sink:
    """Receives progress, from several threads. This one hands it to the logger `gpuherd`."""

    def say(self, text: str) -> None:
        logger.info(text)

    def warn(self, text: str) -> None:
        logger.warning(text)

    def transfer(self, verb: str, done: int, total: int, seconds: float) -> None:
        """Hear of a transfer. Called a few times a second while bytes are read, sent or fetched."""

    def logs(self, label: str) -> LogStream:
        """A receiver for one node's logs.

        `label` is the node's name when the logs of several arrive together, and otherwise empty.
        """
        return LogStream()


QUIET = Sink()


class StackSink(Sink):
    """Passes progress on, with the commands that it suggests aimed at one stack."""

    def __init__(self, sink: Sink, stack: str) -> None:
        self.sink, self.stack = sink, stack

    def say(self, text: str) -> None:
        self.sink.say(addressed(text, self.stack))

    def warn(self, text: str) -> None:
        self.sink.warn(addressed(text, self.stack))

    def transfer(self, verb: str, done: int, total: int, seconds: float) -> None:
        self.sink.transfer(verb, done, total, seconds)

    def logs(self, label: str) -> LogStream:
        return self.sink.logs(label)


class Meter:
    """Counts the bytes moved by any number of threads. It stays silent through a transfer that is over in a second."""

    def __init__(self, verb: str, sink: Sink = QUIET) -> None:
        self.verb, self.sink = verb, sink
        self.total = self.done = 0
        self._lock, self._began = threading.Lock(), time.monotonic()
        self._due = self._began + 1

    def expect(self, size: int) -> None:
        with self._lock:
            self.total += size

    def advance(self, size: int) -> None:
        with self._lock:
            self.done += size
        if (now := time.monotonic()) >= self._due:
            self._due = now + 0.2
            self.sink.transfer(self.verb, self.done, self.total, now - self._began)
