"""The scheduler's workers: those that have joined it, and those that it waits for."""

from __future__ import annotations

import socket
import time
from typing import Iterable

from ..protocol.budget import PLATFORMS
from ..queue.booking import NodeSize
from . import messages

_REJOIN_SECONDS = 5.0
"""For which a worker that has dropped out is waited for, and for which jobs are kept back for one that is expected."""
_JOIN_SECONDS = 90.0
"""For which a job that cannot do without a node waits for it. A worker first asks the driver, which can hang."""

_REPLACEMENT_SECONDS = max(platform.silence for platform in PLATFORMS.values())
"""For which a spot node is waited for. After that its lease has ended, and no other machine comes."""


class Crew:
    def __init__(self) -> None:
        self.connections: dict[str, socket.socket] = {}
        self.sizes: dict[str, NodeSize] = {}
        """Of the nodes that take jobs, in their order in the cluster."""
        self._expected: dict[str, float] = {}
        """For each worker that is expected, the time at which we stop waiting for it."""
        self._open_until = time.monotonic() + _REJOIN_SECONDS
        """A scheduler that has been started again does not know who will come, and until then expects anyone."""
        self._hold_until = 0.0
        self.is_spot = False
        """A node that goes is replaced."""

    def expect(self, nodes: Iterable[str]) -> None:
        """A client is about to start these nodes' workers."""
        self._expected.update(dict.fromkeys(nodes, self._after(_JOIN_SECONDS)))
        self._hold_until = time.monotonic() + _REJOIN_SECONDS
        self._open_until = 0

    def join(self, node: str, connection: socket.socket) -> None:
        if node in self.connections:
            self.connections[node].close()
        self.connections[node] = connection
        if self.is_gathering:  # On a large cluster they come one by one.
            self._hold_until = time.monotonic() + _REJOIN_SECONDS

    def update(self, node: str, size: NodeSize, paused: bool) -> None:
        self.sizes.pop(node, None)
        if paused and self.is_spot:
            self._expected[node] = self._after(_REJOIN_SECONDS)
        if not paused:
            self._expected.pop(node, None)
            self.sizes = dict(sorted({**self.sizes, node: size}.items(), key=lambda item: (len(item[0]), item[0])))

    def drop(self, node: str) -> None:
        self.connections.pop(node).close()
        self.sizes.pop(node, None)
        self._expected[node] = self._after(_REJOIN_SECONDS)

    def _after(self, seconds: float) -> float:
        """Until when a worker is waited for that should come within so many seconds."""
        return time.monotonic() + (_REPLACEMENT_SECONDS if self.is_spot else seconds)

    def node_of(self, connection: socket.socket) -> str | None:
        return next((node for node, each in self.connections.items() if each is connection), None)

    def tell(self, node: str, order: messages.Order) -> bool:
        """Whether there was anyone to tell."""
        if node in self.connections:
            messages.tell(self.connections[node], order)
        return node in self.connections

    def is_expected(self, node: str) -> bool:
        return time.monotonic() < max(self._expected.get(node, 0), self._open_until)

    def is_heard(self, node: str) -> bool:
        """A node that has gone silent is asked about its jobs when it is back. Until then they hold up nothing."""
        return node in self.connections or self.is_expected(node)

    def heard(self) -> set[str]:
        """The nodes that have joined, or that are expected by name."""
        return {*self.connections, *filter(self.is_expected, self._expected)}

    @property
    def is_open(self) -> bool:
        """Whether it has just been started, and has yet to hear from a client."""
        return time.monotonic() < self._open_until

    @property
    def expects_any(self) -> bool:
        return time.monotonic() < max([self._open_until, *self._expected.values()])

    @property
    def is_gathering(self) -> bool:
        """Whether to start no job yet, since it would not be spread over the nodes that are about to join."""
        return time.monotonic() < self._hold_until and any(map(self.is_expected, self._expected))
