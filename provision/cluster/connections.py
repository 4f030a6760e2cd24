"""A stack's nodes as they are now, and the means to work on all of them side by side."""

from collections.abc import Callable, Iterable
from typing import Self, TypeVar

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.backends.interface import LiveNode, backend_for
from gpuherd.core.errors import suggest
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.ssh.link import Link
from gpuherd.core.ssh.login_node import BehindLogin

from .parallel import all_or_raise, side_by_side
from .stack import Stack

Result = TypeVar("Result")


class Connections:
    """A cluster's nodes and the links to them, with no regard to money. It serves one call at a time."""

    destroyed = False

    def __init__(self, stack: Stack, inventory: Inventory | None = None) -> None:
        self.stack, self.sink = stack, stack.sink
        self.inventory = inventory or stack.inventory()
        self.backend = backend_for(self.inventory)
        self._links: dict[str, Link] = {}
        self._live: dict[str, LiveNode] | None = None
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, *_: object) -> None:
        if error and not isinstance(error, HerdError):  # Such as Ctrl-C, after which threads still use the links.
            while self._links:
                self._links.popitem()[1].hang_up()
        self.refresh()

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.sink.warn(text)

    def say_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.sink.say(text)

    def refresh(self) -> None:
        """Forget connections, states and addresses."""
        while self._links:
            self._links.popitem()[1].close()
        self._live = None

    def look_again(self) -> None:
        """Forget the nodes' states, and the connections that have ended."""
        for name in [name for name, link in self._links.items() if not link.is_open]:
            self._links.pop(name).close()
        self._live = None

    def still_connected(self) -> bool:
        """Whether every node was running, and no connection to one has ended since."""
        return self.running == self.names and all(link.is_open for link in self._links.values())

    def is_silent(self, name: str) -> bool:
        """Whether a connection to that node has been tried, and has failed or ended."""
        return name in self._links and not self._links[name].is_open

    @property
    def live(self) -> dict[str, LiveNode]:
        """The nodes by name, as the backend last gave them.

        It is no `cached_property`, whose one lock in Python 3.11 would let a silent cluster hold up all others.
        """
        live = self._live
        if live is None:
            live = self._live = {found.node.name: found for found in self.backend.live_nodes()}
            self._on_new_states(live)
        return live

    def _on_new_states(self, live: dict[str, LiveNode]) -> None:
        """Called each time that the backend has been asked."""

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.inventory.nodes]

    @property
    def running(self) -> list[str]:
        return [name for name, found in self.live.items() if found.state == "running"]

    def first(self, count: int) -> list[str]:
        """The names that a job on so many nodes has for them. Fewer if the cluster is too small."""
        return [f"node{rank}" for rank in range(count)] if self.backend.allots() else self.names[:count]

    def known(self, name: str) -> str:
        """A node's name, which may be given as its number."""
        name = f"node{name}" if name.isdigit() else name
        if name not in self.names:
            raise HerdError(f"The cluster has no node {name!r}.", suggest(name, self.names), "no-node")
        return name

    def node(self, name: str) -> Node:
        """The node with its present address, provided that it runs."""
        found = self.live[self.known(name)]
        if found.state != "running":
            remedy = fab("up" if found.state == "gone" else "start")
            why = f": {found.reason.rstrip('.')}" if found.reason else ""
            raise HerdError(f"{found.node.name} is {found.state}{why}.", f"Run: {remedy}", "not-running")
        return found.node

    def link(self, name: str) -> Link:
        if self.backend.allots() and name not in self.names:
            return BehindLogin(name, self.link(self.names[0]))
        if name not in self._links:
            keep_for = self.inventory.cluster if self.stack.keep_connections else ""
            self._links.setdefault(name, self.backend.link(self.node(name), self.sink.say, keep_for))
        return self._links[name]

    def attempt(self, work: Callable[[Link], Result], names: Iterable[str]) -> list[Result | HerdError]:
        _ = self.live  # Once, not in every thread.
        return side_by_side(lambda name: work(self.link(name)), names)

    def each(self, work: Callable[[Link], Result], names: Iterable[str]) -> list[Result]:
        return all_or_raise(self.attempt(work, names))
