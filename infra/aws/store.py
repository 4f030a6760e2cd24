"""What a node finds in the store when it boots: the agent, and the cluster's settings and limits."""

import base64
from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core import notify
from gpuherd.core.backends.aws import prices, tags
from gpuherd.core.backends.aws.account import Account
from gpuherd.core.backends.aws.bucket import bucket_arguments, prepare_store, store_address
from gpuherd.core.limits import as_stored
from gpuherd.core.pulumi_state import own_state_identity
from gpuherd.core.ssh.agent_bundle import bundle

from .roles import Roles
from .scope import Scope


@dataclass(frozen=True)
class StoreResources:
    address: pulumi.Output[str]
    lifelines: list[pulumi.Resource]


def declare_store(scope: Scope, account: Account, roles: Roles, limits: Limits) -> StoreResources:
    plan, name = scope.plan, bucket_arguments(account)["Bucket"]

    def prepared(cluster: str) -> str:
        """Prepare the bucket, and return its name.

        The bucket is no resource of the stack, since it and its expiry rules must outlive the stack.
        """
        try:
            keep, only_fetched = limits.keep_results or limits.keep_fetched, limits.keep_results is None
            if not pulumi.runtime.is_dry_run() and (
                warning := prepare_store(account, cluster, keep, plan.spec.tags, only_fetched)
            ):
                pulumi.log.warn(warning)
        except HerdError as error:
            raise pulumi.RunError(f"Could not prepare the bucket {name}. {error}") from None
        return name

    bucket = scope.cluster.apply(prepared)
    settings: dict[str, object] = {
        "version": store_keys.VERSION,
        "cluster": scope.cluster,
        "stack": scope.own_tags[tags.STACK],
        "owner": scope.owner,
        "state": own_state_identity(),
        "user": plan.login,
        "gpus": plan.machine.gpus,
        "spot": plan.spec.spot,
        "schedule_group": roles.schedule_group,
        "scheduler_role": roles.scheduler_role_arn,
    }
    if plan.spec.spot:
        settings["groups"] = {node: scope.aws_name(f"-{node}") for node in plan.node_names}
        settings["extras_hourly_usd"] = plan.price.disk + plan.price.address
    if plan.stand_ins:
        listed = {kind: prices.list_price(account, kind) for kind in (plan.machine.name, *plan.stand_ins)}
        settings["list_prices"] = {kind: price[0] for kind, price in listed.items() if price}

    def upload(
        label: str, key: str, content: pulumi.Input[str] | None = None, encoded: str | None = None
    ) -> pulumi.Resource:
        return aws.s3.BucketObjectv2(
            f"{scope.name}-{label}",
            bucket=bucket,
            key=pulumi.Output.concat(scope.cluster, "/", key),
            content=content,
            content_base64=encoded,
            tags=scope.own_tags,  # An object takes ten tags at most, so the user's stay on the bucket.
            opts=scope.options(),
        )

    objects = [
        upload("agent", store_keys.AGENT, encoded=base64.b64encode(bundle()).decode()),
        upload("settings", store_keys.SETTINGS, pulumi.Output.json_dumps(settings)),
        upload("limits", store_keys.LIMITS, as_stored(limits)),
    ]
    if hook := plan.spec.notify:
        text = notify.as_stored(hook.get_secret_value(), f"{pulumi.get_project()}/{pulumi.get_stack()}")
        objects.append(upload("notify", store_keys.NOTIFY, pulumi.Output.secret(text)))
    return StoreResources(scope.cluster.apply(lambda cluster: store_address(name, cluster)), objects)
