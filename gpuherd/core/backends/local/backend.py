"""Live operations on local nodes."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpuherd.agent.guard import ledger_copies
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import HerdError, NodeError
from gpuherd.agent.protocol.records import Hardware
from gpuherd.agent.store.objects import Folder
from gpuherd.core.audit_findings import Survey
from gpuherd.core.backends.interface import Backend, LiveNode, Progress, Resources, StackSettings
from gpuherd.core.backends.local.node import LocalNode, check_machine
from gpuherd.core.checks import Check
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.ssh.route import Route, pinned_route

if TYPE_CHECKING:
    from gpuherd.core.spec import ClusterSpec


class LocalBackend(Backend):
    @classmethod
    def preflight(cls, stack: StackSettings, spec: "ClusterSpec", inventory: Inventory | None) -> list[Check]:
        try:
            check_machine()
        except HerdError as error:
            return [Check("local nodes", "fail", error.cause, error.remedy)]
        return []

    @classmethod
    def rented_in(cls, resources: Resources) -> list[str]:
        return []

    @classmethod
    def survey(cls, stack: StackSettings, results: bool) -> Survey:
        from gpuherd.core.backends.local import audit

        return Survey(audit.survey(), "here", kept_at=audit.kept_at)

    def _servers(self) -> list[LocalNode]:
        return [LocalNode(Path(node.id)) for node in self.inventory.nodes]

    def live_nodes(self) -> list[LiveNode]:
        live = []
        for node, server in zip(self.inventory.nodes, self._servers(), strict=True):
            if server.folder.exists():
                state = "running" if server.sshd() else "stopped"
                live.append(LiveNode(replace(node, port=server.port), state))
            else:
                live.append(LiveNode(node, "gone", f"{server.folder} was deleted"))
        return live

    def route(self, node: Node, progress: Progress) -> Route:
        server = LocalNode(Path(node.id))
        server.ensure_guard()
        alias = f"{self.inventory.cluster}-{node.name}"
        # On loopback the default post-quantum key exchange protects nothing and triples the time to connect.
        route = pinned_route(node, alias, server.host_key, KexAlgorithms="ecdh-sha2-nistp256")
        return replace(route, home=str(server.home))

    def unreachable_remedy(self, node: Node) -> str:
        return f"Its log is {node.id}/sshd.log. Restart it with: {fab('stop', force=True)} && {fab('start')}"

    def guard_log(self, node: Node) -> str:
        return f"{node.id}/guard.log"

    def stop(self, progress: Progress) -> None:
        for server in self._servers():  # All at once, since a job's ranks save together.
            server.signal_guard()
        for server in self._servers():
            server.stop()

    def start(self, progress: Progress) -> None:
        if gone := [server.folder.name for server in self._servers() if not server.folder.exists()]:
            raise NodeError(f"Cannot start what is gone: {', '.join(gone)}.", f"Run: {fab('up')}")
        for server in self._servers():
            server.start()

    def store(self) -> Folder:
        return Folder(Path(str(self.inventory.store)))

    def ledger_copies(self) -> list[Path]:
        return [server.folder / ledger_copies.COPIES_FILE for server in self._servers()]

    def hardware(self) -> Hardware:
        return {"spot": True} if self.inventory.guarded.spot else {}

    def machine(self, node: Node) -> str:
        return node.host

    def job_variables(self) -> dict[str, str]:
        """Thread counts and network interfaces.

        The nodes share this machine's cores, and talk over loopback whatever the host name resolves to.
        """
        threads = max(1, len(os.sched_getaffinity(0)) // len(self.inventory.nodes))
        return {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
