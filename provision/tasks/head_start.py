"""Connect for `fab deploy`. The SSH session to the first node opens while the API is being loaded."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuherd.agent.protocol.errors import HerdError

from ..cluster.nodes import Nodes
from ..cluster.stack import Stack

if TYPE_CHECKING:
    from ..api import Cluster


def connect_for_job(stack: Stack) -> "Cluster":
    with ThreadPoolExecutor(1) as meanwhile:
        opening = meanwhile.submit(_early_session, stack)
        from ..api import Cluster

    cluster = Cluster(stack)
    if session := opening.result():
        cluster.sessions.keep(session)
    return cluster


def _early_session(stack: Stack) -> Nodes | None:
    """Only over a login that is still open, and with no cloud to ask: the workload has not been checked yet."""
    with suppress(HerdError, OSError):  # The deploy meets the same trouble, and explains it.
        session = Nodes(stack)
        if not session.inventory.guarded.platform.rented and session.running == session.names:
            link = session.link(session.names[0])
            if link.has_login:
                link.open()
                return session
    return None
