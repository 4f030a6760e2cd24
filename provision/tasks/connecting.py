"""Open the cluster for a task, ours or the user's own. Imports wait until then, to keep `fab --list` quick."""

import atexit
import re
from typing import TYPE_CHECKING, Any

from invoke.context import Context
from invoke.exceptions import Exit

from gpuherd.agent.protocol.errors import HerdError, UsageError

from .views import console

if TYPE_CHECKING:
    from ..api import Cluster, Job
    from ..cluster import nodes
    from ..cluster.stack import Stack


def stack_named(name: str) -> "Stack":
    from .terminal import TerminalStack

    return TerminalStack(name)


def connect(context: Context | None = None, stack: str = "") -> "Cluster":
    """As `gpuherd.connect`, with progress on the terminal. With a task's context, connections heed Fabric's flags."""
    from ..api import Cluster

    if context is None:
        return Cluster(stack_named(stack))
    return Cluster(stack_named(stack), context.config, getattr(context, "host", ""))


def choose(cluster: "Cluster", job: str, name: str, every: bool = False) -> "list[Job]":
    """The jobs that `--job`, `--name` or `--all` picks."""
    if job and name:
        raise UsageError("--job and --name both pick jobs.", "Keep one of the two.")
    return cluster.jobs(name) if name or every else [cluster.job(job)]


def open_nodes(stack: str, or_destroyed: bool = False) -> "nodes.Nodes":
    """For a task that the API has no method for."""
    from ..cluster import destroyed, nodes

    return (destroyed.open_cluster if or_destroyed else nodes.Nodes)(stack_named(stack))


def connection_to(given: dict[str, Any], config: Any) -> Any:
    """For `fab -H node1 TASK`, the connection to that node. None for any other host, which is left to Fabric."""
    options = dict(given)
    if not re.fullmatch(r"node\d+", host := options.pop("host")):
        return None
    atexit.register((cluster := connect()).close)
    try:
        return cluster.connection(host, **{**options, "config": config})
    except HerdError as error:
        if error.code not in ("no-project", "no-stack", "no-cluster", "no-node"):
            raise Exit(f"Error: {error}", 1) from None
        console.warn(f"{error.cause} Taking {host} for the name of a host.")
        return None
