"""Spot nodes. Each is a launch template and an Auto Scaling group that holds at most one instance.

A group is made empty, and its size is no part of the stack. The guard and the lease can set it to 0, and only the
owner can set it to 1.
"""

import base64
from dataclasses import dataclass
from functools import partial
from typing import Any

import pulumi
import pulumi_aws as aws

from gpuherd.agent.guard.stop_schedule import STOP_POLICY

from .network import Network
from .nodes import METADATA_OPTIONS, key_pair, node_tags, placement_group
from .roles import Roles
from .scope import Scope
from .store import StoreResources
from .user_data import user_data


@dataclass(frozen=True)
class SpotNode:
    group: aws.autoscaling.Group
    stop_policy: aws.autoscaling.Policy


def declare_spot_nodes(scope: Scope, network: Network, roles: Roles, store: StoreResources) -> dict[str, SpotNode]:
    plan = scope.plan
    shared = _launch_settings(scope, network, roles)
    lifelines = [*network.lifelines, *roles.lifelines, *store.lifelines]
    nodes = {}
    for node in plan.node_names:
        bootstrap = store.address.apply(partial(user_data, region=plan.region, login=plan.login, node=node))
        template = aws.ec2.LaunchTemplate(
            f"{scope.name}-{node}-template",
            name=scope.aws_name(f"-{node}"),
            **shared,
            user_data=bootstrap.apply(lambda text: base64.b64encode(text.encode()).decode()),
            tag_specifications=[
                {"resource_type": "instance", "tags": node_tags(scope, node)},
                {"resource_type": "volume", "tags": scope.tags(f"-{node}")},
            ],
            tags=node_tags(scope, node),
            opts=scope.options(),
        )
        group = _group(scope, node, template, network, lifelines)
        stop_policy = aws.autoscaling.Policy(
            f"{scope.name}-{node}-stop",
            name=STOP_POLICY,
            autoscaling_group_name=group.name,
            policy_type="SimpleScaling",
            adjustment_type="ExactCapacity",
            scaling_adjustment=0,
            opts=scope.options(),
        )
        nodes[node] = SpotNode(group, stop_policy)
    return nodes


def _launch_settings(scope: Scope, network: Network, roles: Roles) -> dict[str, Any]:
    plan = scope.plan
    interface: dict[str, Any] = {
        "device_index": 0,
        "security_groups": [network.group_id],
        "associate_public_ip_address": "true" if plan.subnet is None or plan.subnet.public else "false",
        "delete_on_termination": "true",
    }
    if plan.spec.efa:
        interface["interface_type"] = "efa"
    disk = {"volume_type": "gp3", "volume_size": plan.disk_gb, "encrypted": "true", "delete_on_termination": "true"}
    return {
        "image_id": plan.image.id,
        "instance_type": plan.machine.name,
        "key_name": key_pair(scope),
        "iam_instance_profile": {"name": roles.instance_profile},
        "metadata_options": METADATA_OPTIONS,
        "block_device_mappings": [{"device_name": plan.image.root_device, "ebs": disk}],
        "network_interfaces": [interface],
        "placement": {"group_name": placement_group(scope)} if plan.grouped else None,
    }


def _group(
    scope: Scope, node: str, template: aws.ec2.LaunchTemplate, network: Network, lifelines: list[pulumi.Resource]
) -> aws.autoscaling.Group:
    # Only the first keeps to the order of the types, and only the second looks at the price.
    strategy = "capacity-optimized-prioritized" if scope.plan.stand_ins else "price-capacity-optimized"
    return aws.autoscaling.Group(
        f"{scope.name}-{node}-spot",
        name=scope.aws_name(f"-{node}"),
        min_size=0,
        max_size=1,
        vpc_zone_identifiers=network.subnet_ids,
        mixed_instances_policy={
            "instances_distribution": {
                "on_demand_base_capacity": 0,
                "on_demand_percentage_above_base_capacity": 0,
                "spot_allocation_strategy": strategy,
            },
            "launch_template": {
                # IAM checks the right to rent only when a group is changed, so it must not follow `$Latest`.
                "launch_template_specification": {
                    "launch_template_id": template.id,
                    "version": template.latest_version.apply(lambda number: str(int(number))),
                },
                "overrides": [{"instance_type": name} for name in scope.plan.instance_types],
            },
        },
        # Each of these three would otherwise let a second instance start before the first has ended.
        capacity_rebalance=False,
        suspended_processes=["AZRebalance"],
        instance_maintenance_policy={"min_healthy_percentage": 0, "max_healthy_percentage": 100},
        health_check_grace_period=0,
        wait_for_capacity_timeout="0",
        force_delete=True,
        tags=[
            {"key": key, "value": value, "propagate_at_launch": False} for key, value in node_tags(scope, node).items()
        ],
        opts=scope.options(depends_on=lifelines),
    )
