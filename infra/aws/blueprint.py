"""The `aws` backend: preflight, then network, roles, store and nodes."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import pulumi
import pulumi_aws as aws

from gpuherd.agent.protocol.errors import HerdError, PulumiError
from gpuherd.core.backends.aws import stop_schedule
from gpuherd.core.backends.aws.inventory import AwsFacts
from gpuherd.core.backends.aws.planning.plan import replacing_keys
from gpuherd.core.backends.aws.planning.preflight import Preflight, account_for
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.backends.aws.stack_state import ATTEMPT_VARIABLE, Origin, export_resources, origin_of
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.limits import limits_for
from gpuherd.core.spec import ClusterSpec

from .arm_on_failure import stand_by
from .network import Network, declare_network
from .nodes import declare_nodes
from .provider_config import ProviderConfig
from .roles import Roles, declare_roles
from .scope import Scope
from .spot_nodes import declare_spot_nodes
from .store import StoreResources, declare_store

DeclareDisk = Callable[[str, pulumi.Output[str], pulumi.Output[str], pulumi.Resource], None]
DeclareRental = Callable[
    [str, pulumi.Output[str], pulumi.Output[str], bool, pulumi.Resource, Sequence[pulumi.Resource]],
    pulumi.Output[dict[str, Any]],
]
_MAX_RETRIES = 5
"""The provider's own 25 turn a sold-out zone into 50 minutes of silence."""


class AwsBlueprint:
    def __init__(self, name: str, spec: ClusterSpec, declare_disk: DeclareDisk, declare_rental: DeclareRental) -> None:
        self.declare_disk, self.declare_rental = declare_disk, declare_rental
        self.config = config = ProviderConfig()
        spec, origin = config.with_default_tags(spec), _origin(name)
        instance_type, zone, region, *_ = *os.environ.get(ATTEMPT_VARIABLE, "").split(), None, None, None
        self.account = account_for(
            origin, region or spec.region or config.region, config.profile, spec.fallback_regions
        )
        own_cluster, waking = origin.cluster if origin else None, instance_type is not None
        preflight = Preflight(self.account, spec, own_cluster, instance_type, zone, waking)
        if preflight.checks[0].status == "ok":  # The credentials work.
            config.check_account(self.account.identity.account_id)
        for check in preflight.checks:
            if check.status == "warn":
                pulumi.log.warn(f"{check.name}: {check.detail} {check.remedy}".strip())
            elif check.name == "gpu" and check.status == "ok":
                pulumi.log.info(check.detail)
        if preflight.plan is None:
            raise preflight.refusal()
        self.plan = preflight.plan
        self.machine = " or ".join(self.plan.instance_types)
        self.limits = limits_for(spec, spec.nodes, self.plan.price.running, self.plan.price.disk)
        self.owner = origin.owner if origin else self.plan.identity.owner

    def declare(self, name: str, cluster: pulumi.Output[str], parent: pulumi.Resource) -> pulumi.Output[Inventory]:
        provider = aws.Provider(
            f"{name}-aws",
            region=self.plan.region,
            profile=self.account.profile,
            # A destroy or a refresh runs no program. In another account it would take every node for deleted.
            allowed_account_ids=[self.plan.identity.account_id],
            ignore_tags=self.config.ignore_tags,
            max_retries=_MAX_RETRIES,
            s3_use_path_style=True if self.account.stand_in else None,
            opts=pulumi.ResourceOptions(parent=parent),
        )
        scope = Scope(name, cluster, self.owner, self.plan, parent, provider)
        network, roles = declare_network(scope), declare_roles(scope)
        store = declare_store(scope, self.account, roles, self.limits)
        declare = self._declare_spot if self.plan.spec.spot else self._declare_on_demand
        return declare(scope, network, roles, store)

    def _declare_spot(
        self, scope: Scope, network: Network, roles: Roles, store: StoreResources
    ) -> pulumi.Output[Inventory]:
        plan, addresses = self.plan, {}
        renewed = {*plan.waking, *(node.name for node in plan.rented if replacing_keys(plan.spec, node))}
        for node, made in declare_spot_nodes(scope, network, roles, store).items():
            group = scope.aws_name(f"-{node}")
            alone = pulumi.Output.all(scope.cluster, store.address, node, group).apply(self._alone)
            first = self.declare_rental(
                f"{scope.name}-{node}-rental", made.group.arn, alone, node in renewed, scope.parent, [made.stop_policy]
            )
            addresses[node] = [group, first["host"], first["private_address"]]
        return pulumi.Output.all(scope.cluster, store.address, addresses).apply(lambda got: self._inventory(*got))

    def _declare_on_demand(
        self, scope: Scope, network: Network, roles: Roles, store: StoreResources
    ) -> pulumi.Output[Inventory]:
        name, cluster, parent = scope.name, scope.cluster, scope.parent
        until_armed = ExitStack()
        if not pulumi.runtime.is_dry_run():
            store.address.apply(lambda address: until_armed.callback(stand_by(self.account, address)))
        addresses = {
            node: [instance.id, instance.public_ip, instance.private_ip]
            for node, instance in declare_nodes(scope, network, roles, store).items()
        }
        for node, found in addresses.items():
            alone = pulumi.Output.all(cluster, store.address, node, found[0]).apply(self._alone)
            self.declare_disk(f"{name}-{node}-disk", found[0], alone, parent)
        # One by one, so that a node is covered even if the next cannot be had.
        armed = [pulumi.Output.all(store.address, node, found[0]).apply(self._arm) for node, found in addresses.items()]
        pulumi.Output.all(*armed).apply(lambda _: until_armed.close())
        return pulumi.Output.all(cluster, store.address, addresses, armed).apply(lambda got: self._inventory(*got[:3]))

    def _arm(self, got: list[str]) -> None:
        """Set a node's stop schedule.

        Schedules are no resources of the stack: the guard keeps moving them, and they go with their group.
        """
        address, node, instance = got
        if not pulumi.runtime.is_dry_run():
            store = Objects(self.account, address, self.plan.identity.account_id)
            stop_schedule.arm(store, self.limits, {node: instance}, pulumi.log.warn, started=False)

    def _alone(self, got: list[str]) -> str:
        """An inventory of one node, with no addresses, as text: Pulumi would make floats of its numbers."""
        cluster, store, node, instance = got
        return json.dumps(asdict(self._inventory(cluster, store, {node: [instance, "", ""]})))

    def _inventory(self, cluster: str, store: str, addresses: dict[str, Any]) -> Inventory:
        plan, spec = self.plan, self.plan.spec
        facts = AwsFacts(
            account_id=plan.identity.account_id,
            profile=self.account.profile,
            instance_type=plan.machine.name,
            zone=plan.zone,
            disk_gb=plan.disk_gb,
            disk_hourly_usd=round(plan.price.disk * spec.nodes, 6),
            spot=spec.spot,
            auto_scaling=spec.spot,
            efa=spec.efa,
            access=spec.access,
            public=plan.subnet is None or plan.subnet.public,
            allow_from=list(plan.allow_from),
            follows_caller=not spec.allow_from,
        )
        nodes = [
            Node(
                name=name,
                host=public if spec.spot else facts.host(id_, public, private),
                port=22,
                user=plan.login,
                private_address=private,
                id=id_,
            )
            for name, (id_, public, private) in addresses.items()
        ]
        return Inventory(
            backend="aws",
            hourly_usd=plan.hourly_usd,
            nodes=nodes,
            cluster=cluster,
            store=store,
            region=plan.region,
            limits=self.limits._asdict(),
            aws=facts.model_dump(),
        )


def _origin(name: str) -> Origin | None:
    """Where the stack's cluster is, if it has one.

    A program is not told what its stack already holds, so this asks the CLI.
    """
    try:
        stack = f"{pulumi.get_organization()}/{pulumi.get_project()}/{pulumi.get_stack()}"
        return origin_of(export_resources(stack), name)
    except HerdError as error:
        remedy = "Nothing was changed, since a plan that does not know the nodes could replace them. Try again."
        raise PulumiError(error.cause, remedy) from None
