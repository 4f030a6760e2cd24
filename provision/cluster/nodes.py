"""A stack's nodes for a command to work on: it is told what stopped ones cost, and can start them within the budget."""

from gpuherd.core.backends.interface import LiveNode
from gpuherd.core.inventory import Inventory

from . import spending
from .connections import Connections
from .stack import Stack


class Nodes(Connections):
    """What the library's functions work on. Users have the API's `Cluster`, which lends one to each call."""

    def __init__(self, stack: Stack, inventory: Inventory | None = None) -> None:
        super().__init__(stack, inventory)
        self._seen_stopped: set[str] = set()
        self.woken = False
        """`wake` has started it, and its queue has not been told yet."""

    def _on_new_states(self, live: dict[str, LiveNode]) -> None:
        stopped = [name for name, found in live.items() if found.state == "stopped" and found.has_disk]
        if set(stopped) - self._seen_stopped:
            self._seen_stopped.update(stopped)
            spending.warn_of_kept_disks(self, stopped)

    def wake(self, names: list[str]) -> None:
        """Start the cluster if one of these nodes is stopped."""
        for name in names:
            if self.live[name].state == "gone":
                self.node(name)
        if set(names) - set(self.running):
            spending.check_start(self)
            if any(found.state in ("stopped", "stopping") for found in self.live.values()):
                self.sink.say("The cluster is stopped; starting it")
            self.backend.start(self.sink.say)
            self.refresh()
            self.woken = True
