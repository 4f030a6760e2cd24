"""Connections to a stack's nodes, lent to one call at a time so that several threads can share a `Cluster`."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gpuherd.agent.protocol.errors import UsageError
from gpuherd.core.errors import explained

from ..cluster.destroyed import is_destroyed, open_cluster
from ..cluster.nodes import Nodes
from ..cluster.stack import Stack

_FRESH_SECONDS = 5
"""An older session is not lent again: its nodes may have been restarted or replaced since."""


class Sessions:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self._idle: list[tuple[float, Nodes]] = []
        self._lock, self._closed = threading.Lock(), False

    @contextmanager
    def borrow(self, or_destroyed: bool = False) -> Iterator[Nodes]:
        """Lend a cluster for one call.

        With `or_destroyed`, a cluster that is gone is opened too, for what its store knows.
        """
        with explained(self.stack.given), ExitStack() as closing:
            cluster = self._reuse() or (open_cluster if or_destroyed else Nodes)(self.stack)
            yield closing.enter_context(cluster)
            with self._lock:
                if not (self._closed or is_destroyed(cluster)):
                    self._idle.append((time.monotonic(), cluster))
                    closing.pop_all()

    def keep(self, cluster: Nodes) -> None:
        """Take a session that was opened elsewhere, to lend it next."""
        with self._lock:
            self._idle.append((time.monotonic(), cluster))

    def _reuse(self) -> Nodes | None:
        with self._lock:
            if self._closed:
                raise UsageError("The cluster has been closed.", "Connect again with gpuherd.connect().")
            while self._idle:
                returned, cluster = self._idle.pop()
                if time.monotonic() - returned < _FRESH_SECONDS and cluster.still_connected():
                    return cluster
                cluster.refresh()
        return None

    def close(self) -> None:
        """Close the idle sessions. Sessions that other threads are using close when those return them."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop()[1].refresh()
