"""The nodes' role, and the schedule group and role with which AWS can stop them."""

from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from . import policies
from .scope import Scope


@dataclass(frozen=True)
class Roles:
    instance_profile: pulumi.Output[str]
    schedule_group: pulumi.Output[str]
    scheduler_role_arn: pulumi.Output[str]
    lifelines: list[pulumi.Resource]


def declare_roles(scope: Scope) -> Roles:
    name, plan, opts = scope.name, scope.plan, scope.options()
    group = aws.scheduler.ScheduleGroup(f"{name}-schedules", name=scope.aws_name(), tags=scope.tags(), opts=opts)
    scheduler, may_stop = _role(
        scope,
        "scheduler",
        group.name.apply(lambda named: policies.scheduler_trust(plan, named)),
        scope.cluster.apply(lambda cluster: policies.scheduler_policy(plan, cluster)),
    )
    node, may_save = _role(
        scope,
        "node",
        policies.node_trust(),
        pulumi.Output.all(scope.cluster, group.name, scheduler.arn).apply(lambda got: policies.node_policy(plan, *got)),
    )
    profile = aws.iam.InstanceProfile(
        f"{name}-profile", name=scope.aws_name("-node"), role=node.name, tags=scope.tags("-node"), opts=opts
    )
    return Roles(profile.name, group.name, scheduler.arn, [may_stop, may_save])


def _role(
    scope: Scope, label: str, trust: pulumi.Input[str], policy: pulumi.Input[str]
) -> tuple[aws.iam.Role, aws.iam.RolePolicy]:
    boundary = scope.plan.spec.permissions_boundary
    role = aws.iam.Role(
        f"{scope.name}-{label}-role",
        name=scope.aws_name(f"-{label}"),
        assume_role_policy=trust,
        permissions_boundary=boundary,
        force_detach_policies=True,  # Some accounts attach a policy of their own to each instance role.
        tags=scope.tags(f"-{label}"),
        # A boundary is never taken away: it may be the account's doing.
        opts=scope.options(ignore_changes=None if boundary else ["permissionsBoundary"]),
    )
    return role, aws.iam.RolePolicy(
        f"{scope.name}-{label}-policy", name="gpuherd", role=role.name, policy=policy, opts=scope.options()
    )
