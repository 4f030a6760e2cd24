"""Wait for a running node's guard to copy all that the node has to the store."""

from time import monotonic, sleep

from gpuherd.agent.store.objects import Store
from gpuherd.core.backends import only_copies
from gpuherd.core.backends.interface import LiveNode, Progress
from gpuherd.core.inventory import Inventory

_POLL_SECONDS = 3.0
_STALLED_SECONDS = 120.0
"""With no new part in the store for so long, a mirror is not going to finish."""


def await_mirror(store: Store, inventory: Inventory, found: LiveNode, progress: Progress) -> str:
    """Returns what the store still lacks once the mirror has stalled, in words. Empty if it has everything."""

    def lacking() -> str:
        return only_copies.of_node(store, inventory.guarded, found.node.name, found.node.id, running=True)

    if not lacking():
        return ""
    progress(f"Waiting until the store has all of {found.node.name}")
    seen, since = only_copies.growth(store), monotonic()
    while lacking():
        sleep(_POLL_SECONDS)
        if monotonic() > since + _STALLED_SECONDS:
            before, seen, since = seen, only_copies.growth(store), monotonic()
            if seen == before:
                return lacking()
    return ""
