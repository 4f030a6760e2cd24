"""Search an account for what gpuherd has made, by its tags and names alone, and for other running GPU instances.

The findings come in an order in which they can be deleted.
"""

import json
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import objects
from gpuherd.core import history
from gpuherd.core.audit_findings import RESULTS, AuditFinding, Survey, stored_size
from gpuherd.core.backends.aws import groups, prices, tags
from gpuherd.core.backends.aws.account import Account, AwsError, filters, ignoring
from gpuherd.core.backends.aws.bucket import bucket_arguments, bucket_name, store_address
from gpuherd.core.backends.aws.instances import await_shutdowns, ended_nodes
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.backends.aws.searching.spend import by_owner
from gpuherd.core.backends.interface import Progress, StackSettings
from gpuherd.core.units import HOURS_A_MONTH

S3_USD_PER_GB_MONTH = 0.023
SPOT_GROUP = "spot group"
_PREFIX = "gpuherd-"
_PAGE = 100
"""Without a size EC2 does not page, and a large listing fails. This is the most that all of them take."""
_STALE_SECONDS = 30
_ALIVE = ["pending", "running", "stopping", "stopped"]
_GPU_TYPE = re.compile(r"(g|gr|p)\d")
# Kind -> EC2's name for it, and the field that its deletion takes. None of them costs anything.
_FREE = {
    "launch template": ("LaunchTemplate", "LaunchTemplateId"),
    "key pair": ("KeyPair", "KeyName"),
    "placement group": ("PlacementGroup", "GroupName"),
    "security group": ("SecurityGroup", "GroupId"),
    "subnet": ("Subnet", "SubnetId"),
    "route table": ("RouteTable", "RouteTableId"),
    "internet gateway": ("InternetGateway", "InternetGatewayId"),
    "vpc": ("Vpc", "VpcId"),
}


def survey_for(stack: StackSettings, results: bool) -> Survey:
    """Search the account that the stack's config names, or the default one: an audit needs no stack and no Pulumi."""
    needed, region, profile = True, None, None
    try:
        spec = stack.spec()
        needed, region, profile = spec.backend == "aws", spec.region, stack.aws_profile()
    except HerdError as error:
        if stack.given:
            stack.sink.warn(f"{error.cause} Going by the default AWS profile.")
    try:
        account = Account(region, profile)
        caller = account.identity.owner
        found, problems = survey(account, results, stack.sink.say)
    except HerdError as error:
        if needed or error.code != "no-credentials":
            return Survey(problems={"AWS": [" ".join(str(error).split())]})
        stack.sink.say("There are no AWS credentials, so only this machine is searched.")
        return Survey()
    return Survey(
        found,
        "in any region",
        problems,
        caller,
        kept_at=partial(_kept_at, account, found),
        spending=partial(by_owner, account, stack.sink.warn),
    )


def _kept_at(account: Account, found: list[AuditFinding], cluster: str) -> str | None:
    """See `Survey.kept_at`."""
    regions = {each.place for each in found if each.cluster == cluster} - {"global"}
    for region in sorted(regions):
        try:
            owner = account.identity.account_id
            store = Objects(account.in_region(region), store_address(bucket_name(owner, region), cluster), owner)
            if settings := objects.read_intact(store, store_keys.SETTINGS):
                return str(settings.get("state", ""))
        except HerdError as error:
            if error.code != "NoSuchBucket":
                return ""
    return None


def survey(
    account: Account, results: bool = True, progress: Progress = lambda _: None
) -> tuple[list[AuditFinding], dict[str, list[str]]]:
    """What was found, and for each place that could not be searched in full, why not.

    Listing everybody's stored `results` can take minutes. `progress` hears of the waits in later deletions.
    """
    searches: list[tuple[str, Callable[[], Iterator[AuditFinding]]]] = [
        (region.name, search)
        for region in (_Region(account, name, progress) for name in account.enabled_regions())
        for search in (
            region.spot_groups,
            region.machines,
            region.schedules,
            region.network,
            *[region.results] * results,
        )
    ]
    problems: dict[str, list[str]] = {}

    def run(place: str, search: Callable[[], Iterator[AuditFinding]]) -> list[AuditFinding]:
        found: list[AuditFinding] = []
        try:
            for finding in search():
                found.append(finding)  # What came before a refusal still counts.
        except AwsError as error:
            problems.setdefault(place, []).append(error.cause)
        return found

    with ThreadPoolExecutor(32) as pool:
        each = pool.map(lambda pair: run(*pair), [*searches, ("global", partial(_roles, account))])
        findings = [finding for found in each for finding in found]
    # All charges are ended before any deletion waits for a shutdown, and a group goes before what it would replace.
    order = {SPOT_GROUP: 0, "spot request": 1, "instance": 1}
    return sorted(findings, key=lambda found: order.get(found.kind, 2)), problems


def _finding(kind: str, id_: str, place: str, labels: dict[str, str], **more: Any) -> AuditFinding:
    cluster, stack, owner = (labels.get(key, "") for key in (tags.CLUSTER, tags.STACK, tags.OWNER))
    return AuditFinding(kind, id_, place, cluster, stack, owner, **more)


def _machine(instance: dict[str, Any]) -> str:
    """What an inventory knows an instance by: its Auto Scaling group if it has one, and else its id."""
    return tags.tags_of(instance).get("aws:autoscaling:groupName") or str(instance["InstanceId"])


def _snake(name: str) -> str:
    return re.sub("(?<!^)(?=[A-Z])", "_", name).lower()


class _Region:
    def __init__(self, account: Account, name: str, progress: Progress) -> None:
        self.account, self.name, self.progress = account.in_region(name), name, progress
        self.margin = prices.regional_margin(name)

    def _ec2(self, operation: str, **arguments: Any) -> dict[str, Any]:
        return self.account.call("ec2", operation, **arguments)

    def _all(self, noun: str, **wanted: Any) -> list[dict[str, Any]]:
        operation, key = f"describe_{_snake(noun)}", noun
        arguments = {"Filters": filters({name.replace("_", "-"): value for name, value in wanted.items()})}
        if self.account.client("ec2").can_paginate(operation):
            key = "Reservations" if noun == "Instances" else key
            return self.account.pages("ec2", operation, key, PaginationConfig={"PageSize": _PAGE}, **arguments)
        return list(self._ec2(operation, **arguments)[key])

    def _delete(self, operation: str, **arguments: Any) -> None:
        try:
            self._ec2(operation, **arguments)
        except AwsError as error:
            if not error.code.endswith("NotFound"):  # It went with its instance.
                raise

    def spot_groups(self) -> Iterator[AuditFinding]:
        try:
            found = groups.all_groups(self.account, {"tag-key": tags.CLUSTER})
        except AwsError as error:
            # An account whose policy is from before there were groups has none, and so no template for one.
            if error.denied and not self._all("LaunchTemplates", tag_key=tags.NODE):
                return
            raise
        for group in found:
            delete = partial(
                self.account.call,
                "autoscaling",
                "delete_auto_scaling_group",
                AutoScalingGroupName=group.name,
                ForceDelete=True,
            )
            yield _finding(
                SPOT_GROUP,
                group.name,
                self.name,
                group.labels,
                detail="replaces its node" if group.size else "empty",
                usd_per_month=None if group.size else 0.0,  # It may yet rent a machine.
                machine=group.name,
                running=group.size > 0 and group.members == group.leaving,  # Otherwise its instance says so.
                delete=delete,
            )

    def machines(self) -> Iterator[AuditFinding]:
        """Instances, and what is attached to them. That is ours if it is tagged, or its instance is."""
        instances = [
            each for group in self._all("Instances", instance_state_name=_ALIVE) for each in group["Instances"]
        ]
        labels_of = {_machine(each): tags.tags_of(each) for each in instances}
        known_as = {each["InstanceId"]: _machine(each) for each in instances}

        def attached(kind: str, id_: str, item: dict[str, Any], machine: str, **more: Any) -> Iterator[AuditFinding]:
            machine = known_as.get(machine, machine)
            own = tags.tags_of({"Tags": item.get("Tags") or item.get("TagSet") or []})
            if tags.CLUSTER in own:
                yield _finding(kind, id_, self.name, own, machine=machine, **more)
            elif tags.CLUSTER in (inherited := labels_of.get(machine, {})):
                yield _finding(kind, id_, self.name, inherited, machine=machine, **{**more, "delete": None})

        for request in self._all("SpotInstanceRequests"):
            if request["State"] in ("open", "active"):
                id_ = request["SpotInstanceRequestId"]
                cancel = partial(self._delete, "cancel_spot_instance_requests", SpotInstanceRequestIds=[id_])
                cost = None if request["State"] == "open" else 0.0  # An open one may yet rent a machine.
                machine = request.get("InstanceId", "")
                yield from attached("spot request", id_, request, machine, usd_per_month=cost, delete=cancel)
        yield from filter(None, map(self._instance, instances))
        for address in self._all("Addresses"):
            release = partial(self._delete, "release_address", AllocationId=address.get("AllocationId"))
            cost, machine = prices.ADDRESS_USD_PER_HOUR * HOURS_A_MONTH, address.get("InstanceId", "")
            yield from attached("address", address["PublicIp"], address, machine, usd_per_month=cost, delete=release)
        for card in self._all("NetworkInterfaces"):
            id_, machine = card["NetworkInterfaceId"], card.get("Attachment", {}).get("InstanceId", "")
            delete = partial(self._unless_gone, "NetworkInterface", id_, tags.tags_of({"Tags": card.get("TagSet", [])}))
            yield from attached("interface", id_, card, machine, delete=delete)
        for volume in self._all("Volumes"):
            id_, size = volume["VolumeId"], volume["Size"]
            machine = next((each["InstanceId"] for each in volume.get("Attachments", ())), "")
            cost = size * prices.GP3_USD_PER_GB_MONTH * self.margin
            delete = partial(self._unless_gone, "Volume", id_, tags.tags_of(volume))
            if volume["State"] not in ("deleting", "deleted"):
                yield from attached(
                    "volume", id_, volume, machine, detail=f"{size} GB", usd_per_month=cost, delete=delete
                )

    def _instance(self, instance: dict[str, Any]) -> AuditFinding | None:
        id_, kind, labels = instance["InstanceId"], instance["InstanceType"], tags.tags_of(instance)
        running = instance["State"]["Name"] in ("pending", "running")
        if tags.CLUSTER not in labels and not (running and _GPU_TYPE.match(kind)):
            return None
        cost: float | None = 0.0
        if running:
            listed = prices.list_price(self.account, kind)
            address = prices.ADDRESS_USD_PER_HOUR if instance.get("PublicIpAddress") else 0
            cost = (listed[0] + address) * HOURS_A_MONTH if listed else None
        name = "" if tags.CLUSTER in labels else labels.get("Name", "")
        detail = f"{kind} {instance['State']['Name']} {name}".strip()
        found = _finding("instance", id_, self.name, labels, detail=detail, running=running, usd_per_month=cost)
        return replace(
            found,
            machine=_machine(instance),
            delete=partial(self._terminate, id_, found.cluster) if found.cluster else None,
        )

    def _terminate(self, id_: str, cluster: str) -> None:
        """Terminate an instance.

        Returns once the listings show that the shutdown has begun, so that later deletions know to wait for it.
        """
        self._ec2("terminate_instances", InstanceIds=[id_])
        deadline = time.monotonic() + _STALE_SECONDS
        while id_ not in ended_nodes(self.account, cluster, "terminated") and time.monotonic() < deadline:
            time.sleep(1)

    def _unless_gone(self, noun: str, id_: str, labels: dict[str, str]) -> None:
        """What goes with its instance loses its tags, and the policy would refuse to delete it then."""
        await_shutdowns(self.account, labels[tags.CLUSTER], self.progress)
        found = self._all(f"{noun}s", **{f"{_snake(noun)}_id": id_})
        if any(each.get("State") not in ("deleting", "deleted") for each in found):
            self._delete(f"delete_{_snake(noun)}", **{f"{noun}Id": id_})

    def schedules(self) -> Iterator[AuditFinding]:
        """A cluster's schedules are in a group of its own, and are deleted with it."""
        call = partial(self.account.call, "scheduler")
        for group in self.account.pages("scheduler", "list_schedule_groups", "ScheduleGroups"):
            if (name := group["Name"]).startswith(_PREFIX) and group.get("State") != "DELETING":
                with ignoring("ResourceNotFoundException"):  # Deleted since the listing.
                    labels = tags.tags_of(call("list_tags_for_resource", ResourceArn=group["Arn"]))
                    inside = self.account.pages("scheduler", "list_schedules", "Schedules", GroupName=name)
                    detail = ", ".join(each["Name"] for each in inside)
                    delete = partial(call, "delete_schedule_group", Name=name)
                    if tags.CLUSTER in labels:
                        yield _finding("schedules", name, self.name, labels, detail=detail, delete=delete)

    def network(self) -> Iterator[AuditFinding]:
        for kind, (noun, field) in _FREE.items():
            for item in self._all(f"{noun}s", tag_key=tags.CLUSTER):
                if tags.CLUSTER in (labels := tags.tags_of(item)):
                    yield _finding(kind, item[field], self.name, labels, delete=partial(self._free, noun, field, item))

    def _free(self, noun: str, field: str, item: dict[str, Any]) -> None:
        await_shutdowns(self.account, tags.tags_of(item)[tags.CLUSTER], self.progress)
        for each in item["Attachments"] if noun == "InternetGateway" else ():
            self._ec2("detach_internet_gateway", InternetGatewayId=item[field], VpcId=each["VpcId"])
        for each in item["Associations"] if noun == "RouteTable" else ():
            self._delete("disassociate_route_table", AssociationId=each["RouteTableAssociationId"])
        try:
            self._delete(f"delete_{_snake(noun)}", **{field: item[field]})
        except AwsError as error:
            if error.code != "DependencyViolation" or not (users := self._users(noun, item[field])):
                raise
            raise AwsError(f"It is in use by {', '.join(users)}. Delete that first.", code=error.code) from None

    def _users(self, noun: str, id_: str) -> list[str]:
        """What others have put in a cluster's network, such as GuardDuty's endpoint and group."""
        place = {{"Subnet": "subnet_id", "SecurityGroup": "group_id"}.get(noun, "vpc_id"): id_}
        cards = self._all("NetworkInterfaces", **place)
        groups = self._all("SecurityGroups", **place) if noun == "Vpc" else []
        return [f"{card['NetworkInterfaceId']} ({card.get('Description') or 'no description'})" for card in cards] + [
            f"{group['GroupId']} ({group['GroupName']})" for group in groups if group["GroupName"] != "default"
        ]

    def results(self) -> Iterator[AuditFinding]:
        bucket = bucket_arguments(self.account)
        by_cluster: dict[str, dict[str, int]] = {}
        with ignoring("NoSuchBucket"):
            for item in self.account.pages("s3", "list_objects_v2", "Contents", **bucket):
                by_cluster.setdefault(item["Key"].partition("/")[0], {})[item["Key"]] = item["Size"]
        for cluster, sizes in by_cluster.items():
            if any(key.startswith(f"{cluster}/{store_keys.RESULTS}") for key in sizes):
                labels = {tags.CLUSTER: cluster}
                with suppress(AwsError, ValueError, KeyError):
                    reply = self.account.call("s3", "get_object", **bucket, Key=f"{cluster}/{store_keys.OWNER}")
                    told = json.load(reply["Body"])
                    labels |= {tags.STACK: told["stack"], tags.OWNER: told["owner"]}
                size, delete = sum(sizes.values()), partial(self._drop, bucket, cluster, list(sizes))
                cost = size / 2**30 * S3_USD_PER_GB_MONTH * self.margin
                address = store_address(bucket["Bucket"], cluster)
                yield _finding(
                    RESULTS, address, self.name, labels, detail=stored_size(sizes), usd_per_month=cost, delete=delete
                )

    def _drop(self, bucket: dict[str, str], cluster: str, keys: list[str]) -> None:
        # Last, so that a second try still knows whose they are.
        keys.sort(key=lambda key: key.endswith(store_keys.OWNER))
        for start in range(0, len(keys), 1000):
            batch = {"Objects": [{"Key": key} for key in keys[start : start + 1000]], "Quiet": True}
            for problem in self.account.call("s3", "delete_objects", **bucket, Delete=batch).get("Errors", ()):
                raise AwsError(f"Could not delete {problem['Key']}: {problem['Message']}")
        history.forget(cluster)


def _roles(account: Account) -> Iterator[AuditFinding]:
    call = partial(account.call, "iam")

    def delete(name: str) -> None:
        """Delete a role and what hangs on it. A node's instance profile has its role's name."""
        for profile in account.pages("iam", "list_instance_profiles_for_role", "InstanceProfiles", RoleName=name):
            call("remove_role_from_instance_profile", InstanceProfileName=profile["InstanceProfileName"], RoleName=name)
            if profile["InstanceProfileName"] == name:
                call("delete_instance_profile", InstanceProfileName=name)
        for policy in account.pages("iam", "list_role_policies", "PolicyNames", RoleName=name):
            call("delete_role_policy", RoleName=name, PolicyName=policy)
        for policy in account.pages("iam", "list_attached_role_policies", "AttachedPolicies", RoleName=name):
            call("detach_role_policy", RoleName=name, PolicyArn=policy["PolicyArn"])
        call("delete_role", RoleName=name)

    for role in account.pages("iam", "list_roles", "Roles"):
        if (name := role["RoleName"]).startswith(_PREFIX):
            with ignoring("NoSuchEntity"):  # Deleted since the listing.
                labels = tags.tags_of(call("get_role", RoleName=name)["Role"])
                if tags.CLUSTER in labels:
                    yield _finding("role", name, "global", labels, delete=partial(delete, name))
