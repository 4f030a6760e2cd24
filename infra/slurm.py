"""The `slurm` backend's resource: a claim on a shared folder, whose deletion cancels its jobs. `up` never connects."""

import posixpath

import pulumi

from gpuherd.agent.protocol.advice import fab, remove_config, set_config
from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.protocol.errors import ConfigError
from gpuherd.core.backends.hosts import route_to
from gpuherd.core.inventory import Inventory
from gpuherd.core.spec import ClusterSpec
from gpuherd.core.ssh.link import settings

from .dynamic import Owned
from .hosts import host_node


class SlurmBlueprint:
    machine = "Login node"
    limits = Limits("slurm", nodes=1, hourly_usd=0)  # Like a free host, it has no guard.

    def __init__(self, spec: ClusterSpec) -> None:
        if len(spec.hosts) != 1:
            raise ConfigError(
                "The slurm backend needs one host: the login node.", f"Run: {set_config('hosts', 'login.example.edu')}"
            )
        for key, value, instead in (
            ("hourlyUsd", spec.hourly_usd, f"For GPU-hours, see: {fab('cost')}."),
            ("idleTimeout", spec.idle_timeout, "`hang_timeout` in workload.yaml ends a job that does nothing."),
            ("notify", spec.notify, "For Slurm's own mail, add mail-type=END,FAIL to slurmOptions."),
        ):
            if value:
                raise ConfigError(
                    f"Config {key} needs a guard, and on Slurm no process stays to be one.",
                    f"{instead} Run: {remove_config(key)}",
                )
        self.spec, self.host = spec, spec.hosts[0]
        self.known = dict(settings(route_to(self.host)))

    def declare(self, name: str, cluster: pulumi.Output[str], parent: pulumi.Resource) -> pulumi.Output[Inventory]:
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
            slurm={"options": self.spec.slurm_options, "nodes": self.spec.nodes},
        )
