"""The `slurm` backend's resource: a claim on a shared folder, whose deletion cancels its jobs. `up` never connects."""

import posixpath

import pulumi

from gpuherd.agent.protocol.advice import remove_config, set_config
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.backends.hosts import route_to
from gpuherd.core.inventory import Inventory
from gpuherd.core.limits import limits_for
from gpuherd.core.spec import ClusterSpec
from gpuherd.core.ssh.link import settings

from .dynamic import Owned, declare_hook
from .hosts import host_node


class SlurmBlueprint:
    machine = "GPU"

    def __init__(self, spec: ClusterSpec) -> None:
        if len(spec.hosts) != 1:
            raise ConfigError(
                "The slurm backend needs one host: the login node.", f"Run: {set_config('hosts', 'login.example.edu')}"
            )
        if spec.idle_timeout:
            raise ConfigError(
                "Config idleTimeout needs a guard, and on Slurm no process stays to be one.",
                f"`hang_timeout` in workload.yaml ends a job that does nothing. Run: {remove_config('idleTimeout')}",
            )
        if spec.budget and "budget" in spec.model_fields_set and spec.hourly_usd is None:
            pulumi.log.warn(f"The budget bounds nothing until a GPU-hour has a price: {set_config('hourlyUsd', 1)}")
        self.limits = limits_for(spec, 1, spec.hourly_usd or 0)
        """The price is that of a GPU-hour."""
        self.spec, self.host = spec, spec.hosts[0]
        self.known = dict(settings(route_to(self.host)))

    def declare(self, name: str, cluster: pulumi.Output[str], parent: pulumi.Resource) -> pulumi.Output[Inventory]:
        if self.spec.notify:
            declare_hook(name, self.spec.notify.get_secret_value(), "", parent)
        claim = Owned(f"{name}-login", "login", {"host": self.host, "work_dir": cluster.apply(self._folder)}, parent)
        return pulumi.Output.all(cluster, claim.id).apply(lambda got: self._inventory(got[0]))

    def _folder(self, cluster: str) -> str:
        return posixpath.join(self.spec.work_dir, cluster, "shared")

    def _inventory(self, cluster: str) -> Inventory:
        return Inventory(
            backend="slurm",
            hourly_usd=0,
            cluster=cluster,
            nodes=[host_node(0, self.host, self.known, self._folder(cluster))],
            limits=self.limits._asdict(),
            sends_hook=bool(self.spec.notify),
            slurm={"options": self.spec.slurm_options, "nodes": self.spec.nodes},
        )
