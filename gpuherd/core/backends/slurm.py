"""The `slurm` backend: a cluster's login node, from which Slurm is asked for each job's nodes."""

from typing import Any

from gpuherd.core.backends.hosts import HostsBackend
from gpuherd.core.backends.interface import Progress
from gpuherd.core.inventory import Node
from gpuherd.core.ssh.link import Link
from gpuherd.core.ssh.login_node import LoginLink


class SlurmBackend(HostsBackend):
    @property
    def _settings(self) -> dict[str, Any]:
        return self.inventory.slurm or {}

    def link(self, node: Node, progress: Progress, keep_for: str) -> Link:
        route = self.route(node, progress)
        link = LoginLink(node.name, route, node.work_dir, lambda: self.unreachable_remedy(node), keep_for)
        link.arguments = [self._settings["options"], self.limits_to_send(0)]
        return link

    def allots(self) -> int:
        return int(self._settings["nodes"])

    def stop(self, progress: Progress) -> None:
        progress("Nothing is allocated between jobs, so there is nothing to stop.")

    def start(self, progress: Progress) -> None:
        progress("Slurm gives each job its nodes, so there is nothing to start.")
