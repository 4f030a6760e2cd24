"""A backend's live operations. This interface is all that tasks know about where nodes come from."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gpuherd.agent.protocol.records import Hardware
from gpuherd.agent.store.objects import Store
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.ssh.link import Link
from gpuherd.core.ssh.route import Route

Progress = Callable[[str], None]


class ReadableStore(Store, Protocol):
    def address(self, key: str) -> str:
        """Where a node can download the object with no rights of its own."""


@dataclass(frozen=True)
class LiveNode:
    """A node as it is now. Its address can differ from the stack's, which is as old as the last `up`."""

    node: Node
    state: str
    """`running`, `pending`, `stopping`, `stopped` or `gone`."""
    reason: str = ""
    """Why it is not running, where that is known."""


class Backend(ABC):
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory

    @abstractmethod
    def live_nodes(self) -> list[LiveNode]:
        """Every node of the inventory, in order, with its present state and address."""

    @abstractmethod
    def route(self, node: Node, progress: Progress) -> Route:
        """The way to a running node, waiting for its first boot if need be. Called from several threads."""

    @abstractmethod
    def unreachable_remedy(self, node: Node) -> str:
        """What to do when a running node does not answer."""

    @abstractmethod
    def stop(self, progress: Progress) -> None:
        """Stop all nodes and keep their disks."""

    @abstractmethod
    def start(self, progress: Progress) -> None:
        """Start the stopped nodes and wait until they run."""

    def link(self, node: Node, progress: Progress, keep_for: str) -> Link:
        return Link(
            node.name, self.route(node, progress), node.work_dir, lambda: self.unreachable_remedy(node), keep_for
        )

    def allots(self) -> int | None:
        """Where the cluster's own scheduler gives each job its nodes: how many, unless the job says.

        The inventory then has only the login node, whose agent answers for all nodes of every job.
        """
        return None

    def check_stoppable(self) -> None:  # noqa: B027
        """Raise if `stop` would refuse, so that no job is interrupted for nothing."""

    def store(self) -> ReadableStore | None:
        """The cluster's part of the results store. It needs no node, and works after `destroy`."""
        return None

    def ledger_copies(self) -> list[Path]:
        """The guards' own copies of the ledgers, where this machine can read them with the nodes stopped."""
        return []

    def limits_to_send(self, rank: int) -> dict[str, object] | None:
        """The limits, for a node whose guard has no store to read them from."""
        return None

    def machine(self, node: Node) -> str:
        """A name for the node's machine. Equal for nodes that are the same machine, and so have to divide its GPUs."""
        return f"{node.host}:{node.port}"

    def hardware(self) -> Hardware:
        """What a job's record should say about the machines that it ran on."""
        return {}

    def job_variables(self) -> dict[str, str]:
        """Defaults for every job's environment on this kind of node."""
        return {}


# By name, so that a task on a local cluster never pays for importing boto3.
_BACKENDS = {
    "aws": ("gpuherd.core.backends.aws.backend", "AwsBackend"),
    "local": ("gpuherd.core.backends.local.backend", "LocalBackend"),
    "ssh": ("gpuherd.core.backends.hosts", "HostsBackend"),
    "slurm": ("gpuherd.core.backends.slurm", "SlurmBackend"),
}


def backend_for(inventory: Inventory) -> Backend:
    module, name = _BACKENDS[inventory.backend]
    backend: Backend = getattr(importlib.import_module(module), name)(inventory)
    return backend
