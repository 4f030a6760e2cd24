"""All that the rest of gpuherd knows about where nodes come from.

What a backend has to decide is abstract, so that a new one cannot lack it unnoticed. What the agent has to know of it
is in `Platform`.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.records import Hardware
from gpuherd.agent.store.objects import Store
from gpuherd.core.checks import Check
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.pulumi_state import update_failed
from gpuherd.core.ssh.link import Link
from gpuherd.core.ssh.route import Route

if TYPE_CHECKING:
    from gpuherd.core.audit_findings import Survey
    from gpuherd.core.spec import ClusterSpec

Progress = Callable[[str], None]
Resources = list[dict[str, Any]]
"""The resources in a Pulumi stack's state."""


class Messages(Protocol):
    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...


class StackSettings(Protocol):
    """What a backend may ask of the stack that a command is for. The methods run Pulumi, and so take time."""

    @property
    def given(self) -> str:
        """The stack's name, if the user gave one."""

    @property
    def sink(self) -> Messages: ...

    def spec(self) -> "ClusterSpec": ...

    def aws_profile(self) -> str | None: ...

    def resources(self) -> Resources: ...


class Updates(Protocol):
    """Changes a stack through Pulumi. Each method returns Pulumi's output if it failed, and else nothing."""

    def up(self, variables: Mapping[str, str]) -> str:
        """It refreshes first, so that lost nodes are made again. The program gets `variables` in its environment."""

    def destroy(self, urns: list[str]) -> str:
        """Destroy these resources, or with none given, all."""


class ReadableStore(Store, Protocol):
    def address(self, key: str) -> str:
        """Where a node can download the object with no rights of its own."""


class PastCluster(NamedTuple):
    inventory: Inventory
    began: float


@dataclass(frozen=True)
class LiveNode:
    """A node as it is now. Its address can differ from the stack's, which is as old as the last `up`."""

    node: Node
    state: str
    """`running`, `pending`, `stopping`, `stopped` or `gone`."""
    reason: str = ""
    """Why it is not running, where that is known."""
    diskless: bool = False
    """No machine stands behind it now, as with a spot node that is stopped or is being replaced."""

    @property
    def has_disk(self) -> bool:
        """Whether what was written on the node may still be there."""
        return self.state != "gone" and not self.diskless


class Backend(ABC):
    """One cluster's nodes. The class methods are for when there may be no cluster: before it, and after it."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory

    @classmethod
    @abstractmethod
    def preflight(cls, stack: StackSettings, spec: "ClusterSpec", inventory: Inventory | None) -> Iterable[Check]:
        """What `pulumi up` would check before it makes anything. `inventory` is the stack's, if its cluster is up."""

    @classmethod
    def bring_up(cls, stack: StackSettings, spec: "ClusterSpec", updates: Updates, agree: Progress) -> None:
        """Bring the stack's cluster up. A backend that rents tells `agree` the price first, which raises to refuse."""
        if failure := updates.up({}):
            raise update_failed(failure, f"Check the stack with: {fab('doctor')}")

    @classmethod
    @abstractmethod
    def rented_in(cls, resources: Resources) -> list[str]:
        """The names of this backend's nodes in a stack's state that cost money, even if the `up` never finished."""

    @classmethod
    def destroy_options(cls, resources: Resources) -> list[str]:
        """What `pulumi destroy` needs for this backend's part of a stack. Raises if it must not run."""
        return []

    @classmethod
    @abstractmethod
    def survey(cls, stack: StackSettings, results: bool) -> "Survey":
        """Search, without Pulumi, for all that clusters have left. With `results`, also for what they have stored."""

    @classmethod
    def past_clusters(cls, stack: StackSettings, project: str, name: str) -> list[PastCluster]:
        """The stack's destroyed clusters, where the backend itself knows of their stores."""
        return []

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
        """Stop all nodes. They keep their disks, unless they are spot nodes."""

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

    def guard_log(self, node: Node) -> str:
        """Where a user finds the log of a guard that is always on."""
        return f"the system log of {node.name}"

    def console(self) -> str:
        """Where a user can see, without gpuherd, whether the nodes exist."""
        return "the list of your machines"

    def check_stoppable(self) -> None:  # noqa: B027
        """Raise if `stop` would refuse, so that no job is interrupted for nothing."""

    def await_store(self, progress: Progress) -> None:  # noqa: B027
        """Where `stop` deletes the disks: wait until the store has all that is on them. Raises if it will not."""

    def store(self) -> ReadableStore | None:
        """The cluster's part of the results store. It needs no node, and works after `destroy`."""
        return None

    def let_expire(self, keys: Iterable[str]) -> None:  # noqa: B027
        """Note that these objects of the store have been fetched, where that makes them expire."""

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


class _Registration(NamedTuple):
    """Where a backend is. It is loaded on first use, so that a task on a local cluster never pays for boto3."""

    module: str
    attribute: str
    provider: str | None
    """The Pulumi provider of its resources, unless all of them are gpuherd's own."""


_BACKENDS = {
    "aws": _Registration("gpuherd.core.backends.aws.backend", "AwsBackend", provider="aws"),
    "local": _Registration("gpuherd.core.backends.local.backend", "LocalBackend", provider=None),
    "ssh": _Registration("gpuherd.core.backends.hosts", "HostsBackend", provider=None),
    "slurm": _Registration("gpuherd.core.backends.slurm", "SlurmBackend", provider=None),
}


def backend_named(name: str) -> type[Backend]:
    entry = _BACKENDS[name]
    kind: type[Backend] = getattr(importlib.import_module(entry.module), entry.attribute)
    return kind


def all_backends() -> list[type[Backend]]:
    return [backend_named(name) for name in _BACKENDS]


def backends_in(resources: Resources) -> list[type[Backend]]:
    """The backends whose Pulumi provider has resources in a stack's state."""
    providers = {each["type"].partition(":")[0] for each in resources}
    return [backend_named(name) for name, entry in _BACKENDS.items() if entry.provider in providers]


def backend_for(inventory: Inventory) -> Backend:
    return backend_named(inventory.backend)(inventory)
