"""Spot nodes on the pretend AWS: their groups replace them, and nothing rents again once it has been told to stop.

No node here has a guard, so each is one that never boots.
"""

import json
from dataclasses import replace

import boto3
import pytest
from botocore.exceptions import ClientError

from gpuherd.agent.boot import BootReporter
from gpuherd.agent.guard.ledgers import read_ledgers
from gpuherd.agent.guard.stop_schedule import emptying
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store.aws_client import Client, S3Store
from gpuherd.core.backends.aws.account import Account
from gpuherd.core.backends.aws.planning.preflight import Preflight
from gpuherd.core.backends.interface import backend_for
from gpuherd.core.inventory import Inventory
from gpuherd.core.spec import ClusterSpec
from gpuherd.core.ssh.keys import client_public_key, ensure_key
from tests.rehearsal.fixtures import group_sizes, groups, instances, launch, leftovers, node_labels
from tests.rehearsal.identities import NODE

pytestmark = pytest.mark.heavy


def backend_of(project):
    return backend_for(Inventory.from_output(project.inventory()))


def state(backend):
    (found,) = backend.live_nodes()
    return found.state, found.has_disk


def place(cloud):
    node = instances(cloud)["node0"]
    return f"{node['InstanceType']} {node['Placement']['AvailabilityZone']}"


def lose(cloud, node="node0"):
    cloud.reclaim(instances(cloud)[node]["InstanceId"])


def as_node(cloud, service):
    """A client with the credentials that any job on the first node can get."""
    token = instances(cloud)["node0"]["InstanceId"]
    keys = {"aws_access_key_id": NODE.access_key, "aws_secret_access_key": NODE.secret_key, "aws_session_token": token}
    return boto3.client(service, "us-east-1", endpoint_url=cloud.url, **keys)


def check_its_key_is_verified(backend, cloud, monkeypatch, folder):
    """The present instance publishes a new key, as its boot service would."""
    instance, key = instances(cloud)["node0"], ensure_key(folder / "host")
    (folder / "host.pub").write_text(key)
    (folder / ".ssh").mkdir()
    (folder / ".ssh" / "authorized_keys").write_text(client_public_key())
    with monkeypatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", cloud.metadata_url(instance["InstanceId"]))
        store = S3Store(Client("us-east-1"), backend.inventory.store)
        reporter = BootReporter(store, instance["InstanceId"], folder, folder / "host.pub")
        reporter.report({"stage": "ready", "driver_problem": ""})
        patch.setattr(Account, "stand_in", None)
        node = backend.live_nodes()[0].node
        route = backend.route(node, print)
    assert (node.host, node.private_address) == (instance["PublicIpAddress"], instance["PrivateIpAddress"])
    assert instance["InstanceId"] in repr(route) and instance["PublicIpAddress"] in repr(route)


def check_a_job_can_rent_nothing(cloud, cluster):
    scaling, ec2, scheduler = (as_node(cloud, name) for name in ("autoscaling", "ec2", "scheduler"))
    group, image = groups(cloud)["node0"]["AutoScalingGroupName"], instances(cloud)["node0"]["ImageId"]
    named = {"AutoScalingGroupName": group}
    forbidden = [
        lambda: scaling.set_desired_capacity(**named, DesiredCapacity=1),
        lambda: scaling.update_auto_scaling_group(**named, MaxSize=2),
        lambda: scaling.put_scaling_policy(**named, PolicyName="stop", ScalingAdjustment=1),
        lambda: scaling.create_auto_scaling_group(AutoScalingGroupName=f"{group}0", MinSize=1, MaxSize=1),
        lambda: scaling.execute_policy(**emptying("gpuherd-other-0123abcd-node0")),
        lambda: ec2.run_instances(ImageId=image, InstanceType="g4dn.xlarge", MinCount=1, MaxCount=1),
    ]
    for attempt in forbidden:
        with pytest.raises(ClientError, match="not authorized"):
            attempt()
    assert len(cloud.refusals()) == len(forbidden)

    # A job may write schedules, since the guard does. Their role can no more rent than the node's own.
    lease = cloud.client("scheduler").get_schedule(GroupName=f"gpuherd-{cluster}", Name="stop-node0")
    target = lease["Target"] | {"Input": json.dumps(named | {"DesiredCapacity": 1})}
    target["Arn"] = target["Arn"].replace("executePolicy", "setDesiredCapacity")
    own = {"Name": "rent", "GroupName": lease["GroupName"]}
    when = {"ScheduleExpression": "at(2020-01-01T00:00:00)", "FlexibleTimeWindow": {"Mode": "OFF"}}
    scheduler.create_schedule(**own, **when, Target=target)
    scaling.execute_policy(**emptying(group))
    cloud.advance(60)
    assert group_sizes(cloud) == {"node0": 0} and not instances(cloud)
    assert ["autoscaling:SetDesiredCapacity" in why for why in cloud.refusals()] == [True]
    cloud.client("scheduler").delete_schedule(**own)


def test_a_lone_node_comes_back_elsewhere_until_it_is_stopped(aws_project, cloud, monkeypatch, tmp_path):
    cloud.arrange(capacity={"* us-east-1a": 0})
    aws_project.up(spot="true", fallbackTypes="g5.xlarge,g5.12xlarge")
    backend = backend_of(aws_project)
    assert place(cloud) == "g4dn.xlarge us-east-1b" and instances(cloud)["node0"]["InstanceLifecycle"] == "spot"
    assert 1.006 < backend.inventory.guarded.hourly_usd < 1.1, "the dearest type with as many GPUs counts"

    cloud.arrange(capacity={"g4dn.xlarge *": 0, "g5.xlarge *": 0})
    lose(cloud)
    assert state(backend) == ("pending", False) and not instances(cloud)
    cloud.arrange(capacity={"g4dn.xlarge *": 0})
    cloud.advance(60)
    assert state(backend) == ("running", True) and place(cloud) == "g5.xlarge us-east-1a"
    assert backend.hardware()["instance_type"] == "g5.xlarge"
    check_its_key_is_verified(backend, cloud, monkeypatch, tmp_path)
    aws_project.pulumi("preview", "--refresh", "--expect-no-changes")
    assert {each["verdict"] for each in aws_project.json("audit")["found"]} == {"live"}

    cloud.advance(1800)
    assert state(backend) == ("stopped", False) and not instances(cloud), "the lease covers the replacement"
    aws_project.up(budget=50, tags="team=3")
    assert group_sizes(cloud) == {"node0": 0}, "new settings rent nothing"

    spent = replace(backend.inventory, limits={**backend.inventory.limits, "budget": 0.01})
    with pytest.raises(HerdError, match="No node was rented"):
        backend_for(spent).start(print)
    cloud.arrange(capacity={"*": 0})
    with pytest.raises(HerdError, match="no spot instance for node0"):
        backend.start(print)
    assert group_sizes(cloud) == {"node0": 0}
    cloud.arrange(capacity={}, boot_seconds=300, look_seconds=100)
    backend.start(print)
    cloud.arrange(boot_seconds=0)
    cloud.advance(900)
    assert state(backend) == ("running", True), "a start renews the lease"
    check_a_job_can_rent_nothing(cloud, backend.inventory.cluster)

    backend.start(print)
    assert "given back" in aws_project.fab("stop", "--force").text
    cloud.advance(7200)
    assert not instances(cloud) and not any(each.ledger.running for each in read_ledgers(backend.store()).values())

    backend.start(print)
    aws_project.pulumi("stack", "rm", "--force", "--yes")
    found = aws_project.json("audit", status=1)["found"]
    assert (found[0]["kind"], found[0]["verdict"]) == ("spot group", "orphan")
    aws_project.fab("audit", "--delete", "--running", "--yes")
    assert leftovers(cloud).keys() <= {"objects"}


def test_several_nodes_are_rented_together_in_one_zone_or_not_at_all(aws_project, cloud):
    def zones():
        return {name: node["Placement"]["AvailabilityZone"] for name, node in instances(cloud).items()}

    cloud.arrange(capacity={"* us-east-1c": 1})
    aws_project.configure(spot="true", nodes=2, fallbackTypes="g5.xlarge")
    assert "Giving back" in aws_project.fab("up").text
    assert zones() == {"node0": "us-east-1b", "node1": "us-east-1b"}
    on_demand = Preflight(Account(), ClusterSpec(nodes=2), aws_project.inventory()["cluster"])
    assert "Changing spot deletes node" in str(on_demand.refusal())

    cloud.arrange(capacity={"g4dn.xlarge us-east-1b": 0})
    lose(cloud, "node1")
    assert zones() == {"node0": "us-east-1b"}, "no rank gets another zone or another GPU"
    cloud.advance(1800)
    cloud.arrange(capacity={"g4dn.xlarge us-east-1b": 1})
    assert "fab up" in aws_project.refused("fab", "start")
    assert group_sizes(cloud) == {"node0": 0, "node1": 0} and not instances(cloud)

    aws_project.fab("up")
    assert zones() == {"node0": "us-east-1c", "node1": "us-east-1c"}
    aws_project.destroy()
    assert leftovers(cloud) == {}


def test_a_spot_node_that_a_release_rented_is_not_changed_in_place(cloud, account):
    assert Preflight(account, ClusterSpec(spot=True), "own-1").plan
    launch(cloud, labels=node_labels(), InstanceMarketOptions={"MarketType": "spot"})
    assert "fab down && fab up" in str(Preflight(account, ClusterSpec(spot=True), "own-1").refusal())
