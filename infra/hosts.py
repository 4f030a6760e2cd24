"""The `ssh` backend's resources: a claim on each host, whose deletion cleans up there. `up` never connects."""

import posixpath
from functools import partial

import pulumi

from gpuherd.agent.protocol.advice import remove_config, set_config
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.backends.hosts import route_to
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.limits import limits_for
from gpuherd.core.spec import ClusterSpec
from gpuherd.core.ssh.link import settings

from .dynamic import Owned, declare_hook


def host_node(index: int, host: str, known: dict[str, str], work_dir: str) -> Node:
    """`host` is as the user wrote it, and `known` what OpenSSH makes of that."""
    return Node(
        name=f"node{index}",
        host=known["hostname"],
        port=int(known["port"]),
        user=known["user"],
        private_address=known["hostname"],
        id=host,
        work_dir=work_dir,
    )


class HostsBlueprint:
    machine = "Host"

    def __init__(self, spec: ClusterSpec) -> None:
        if not spec.hosts:
            raise ConfigError("The ssh backend needs hosts.", f"Run: {set_config('hosts', 'user@host')}")
        if "nodes" in spec.model_fields_set and not spec.preset and spec.nodes != len(spec.hosts):
            raise ConfigError(
                f"Config nodes is {spec.nodes}, but hosts names {len(spec.hosts)}.",
                f"Run: {remove_config('nodes')}",
            )
        self.spec = spec
        self.limits = limits_for(spec, len(spec.hosts), spec.hourly_usd or 0)
        self.settings = [dict(settings(route_to(host))) for host in spec.hosts]

    def declare(self, name: str, cluster: pulumi.Output[str], parent: pulumi.Resource) -> pulumi.Output[Inventory]:
        if self.spec.notify:
            declare_hook(name, self.spec.notify.get_secret_value(), "", parent)
        claims = []
        machines = [f"{known['hostname']}:{known['port']}" for known in self.settings]
        for index, host in enumerate(self.spec.hosts):
            folder = cluster.apply(partial(self._folder, index=index))
            given = {"host": host, "work_dir": folder, "machine": machines[index], "machines": machines}
            claims.append(Owned(f"{name}-node{index}", "host", given, parent).id)
        return pulumi.Output.all(cluster, *claims).apply(lambda got: self._inventory(got[0]))

    def _folder(self, cluster: str, index: int) -> str:
        """A node's folder on its host. One for each node, since the hosts of a lab often share their home folders."""
        return posixpath.join(self.spec.work_dir, cluster, f"node{index}")

    def _inventory(self, cluster: str) -> Inventory:
        nodes = [
            host_node(index, host, known, self._folder(cluster, index))
            for index, (host, known) in enumerate(zip(self.spec.hosts, self.settings, strict=True))
        ]
        hourly = (self.spec.hourly_usd or 0) * len(nodes)
        return Inventory(
            backend="ssh",
            hourly_usd=hourly,
            cluster=cluster,
            nodes=nodes,
            limits=self.limits._asdict(),
            sends_hook=bool(self.spec.notify),
        )
