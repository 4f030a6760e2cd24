"""The `local` backend's resources: one OpenSSH server on loopback for each node."""

import os
import pwd
from typing import Any

import pulumi

from gpuherd.core.backends.local.node import LOOPBACK, check_machine
from gpuherd.core.home import home_folder
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.limits import as_stored, limits_for
from gpuherd.core.spec import ClusterSpec

from .dynamic import Owned, declare_hook


class LocalBlueprint:
    machine = "Local node"

    def __init__(self, spec: ClusterSpec) -> None:
        check_machine()
        self.spec = spec
        self.limits = limits_for(spec, spec.nodes, spec.hourly_usd or 0)

    def declare(self, name: str, cluster: pulumi.Output[str], parent: pulumi.Resource) -> pulumi.Output[Inventory]:
        limits = Owned(f"{name}-limits", "local-limits", {"cluster": cluster, "text": as_stored(self.limits)}, parent)
        if self.spec.notify:
            declare_hook(name, self.spec.notify.get_secret_value(), limits.id, parent)
        nodes = []
        for index in range(self.spec.nodes):
            given = {"cluster": cluster, "name": f"node{index}"}
            server = Owned(f"{name}-node{index}", "local-node", given, parent, after=[limits])
            nodes.append(pulumi.Output.all(f"node{index}", server.id, server.made).apply(lambda got: _node(*got)))
        return pulumi.Output.all(cluster, *nodes).apply(
            lambda got: Inventory(
                backend="local",
                hourly_usd=(self.spec.hourly_usd or 0) * self.spec.nodes,
                cluster=got[0],
                store=str(home_folder("store") / got[0]),
                limits=self.limits._asdict(),
                nodes=list(got[1:]),
            )
        )


def _node(name: str, folder: str, made: dict[str, Any]) -> Node:
    return Node(
        name=name,
        host=LOOPBACK,
        port=int(made["port"]),
        user=pwd.getpwuid(os.getuid()).pw_name,
        private_address=LOOPBACK,
        id=folder,
        work_dir=f"{folder}/home/.gpuherd",
    )
