import json

import pytest

from gpuherd.agent.guard.ledgers import read_ledgers
from gpuherd.agent.protocol.budget import StoredLedger
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import objects
from gpuherd.core.backends.interface import backend_for
from gpuherd.core.inventory import Inventory
from gpuherd.provision.cluster.nodes import Nodes
from gpuherd.provision.cluster.stack import Stack
from gpuherd.provision.operations.down import bring_home
from tests.rehearsal.command import NEW_ACCOUNT
from tests.rehearsal.fixtures import instances, leftovers


def places(cloud):
    return [(each["InstanceType"], each["Placement"]["AvailabilityZone"]) for each in instances(cloud).values()]


def test_quota_files_one_request_for_what_the_stack_lacks(aws_project, cloud):
    cloud.arrange(quotas={"L-3819A6DF": 0})
    aws_project.configure(preset="distributed-nmt", spot="true")
    assert "Asked for 96 spot G vCPUs in us-east-1" in aws_project.fab("quota", "--request").text
    [row] = [row for row in aws_project.json("quota", "--request") if row["needed"]]
    assert (row["code"], row["limit"], row["needed"], row["request"]["status"]) == ("L-3819A6DF", 0, 96, "PENDING")
    assert cloud.calls().count("servicequotas:RequestServiceQuotaIncrease") == 1


@pytest.mark.heavy
def test_a_new_account_is_led_from_no_quota_to_enough(aws_project, cloud):
    cloud.arrange(**NEW_ACCOUNT)
    aws_project.configure()
    assert "fab quota --request" in aws_project.refused("fab", "doctor")
    assert "Asked for 4 on-demand G vCPUs" in aws_project.fab("quota", "--request").text
    cloud.advance(NEW_ACCOUNT["grant_seconds"])
    [row] = [row for row in aws_project.json("quota") if row["needed"]]
    assert (row["limit"], row["request"]["status"]) == (4, "APPROVED")
    aws_project.fab("doctor")


def test_prices_need_no_stack_or_account_and_say_where_they_come_from(project):
    table = project.fab("prices", "--gpus", "8", "--gpu-memory", "80GB").stdout.splitlines()
    assert [line.split()[0] for line in table[1:-1]] == ["p4de.24xlarge", "p5.48xlarge", "p5en.48xlarge"]
    assert "built-in table (us-east-1, 2026-11)" in table[-1]
    assert "Did you mean us-east-1?" in project.refused("fab", "prices", "--region", "us-esat-1")
    assert "--gpus takes a number" in project.refused("fab", "prices", "--gpus", "many")


def test_prices_and_quota_compare_the_account_s_regions(aws_project, cloud):
    listed = {"us-east-1": {"p4d.24xlarge": 22}, "us-west-2": {"p4d.24xlarge": 21}}
    cloud.arrange(regions=list(listed), prices=listed, quotas={"us-east-1 L-417A185B": 0})
    aws_project.configure(gpu="a100:8")
    first = aws_project.fab("prices", "--gpu", "a100").stdout.splitlines()[1].split()
    assert (first[0], first[6], first[-1]) == ("p4d.24xlarge", "21.000", "us-west-2")
    shown = aws_project.fab("quota", "--regions")
    assert [(row.split()[0], row.split()[-1]) for row in shown.stdout.splitlines()[1:]] == [
        ("us-west-2", "yes"),
        ("us-east-1", "no"),
    ]
    assert "pulumi config set fallbackRegions us-west-2" in shown.stderr


@pytest.mark.heavy
def test_up_takes_a_new_cluster_past_regions_without_capacity_or_quota_and_it_stays_there(aws_project, cloud):
    cloud.arrange(
        capacity={"* us-west-1a": 1, "* us-west-1?": 0},
        quotas={"eu-west-1 L-DB2E81BA": 0},
        errors={"ec2:RunInstances": ["UnfulfillableCapacity"]},
    )
    aws_project.configure(gpu="t4", nodes=2, region="us-west-1", fallbackRegions="eu-west-1,us-west-2")
    said = aws_project.fab("up").text
    assert "g4dn.xlarge is the cheapest type with 1 or more T4 in us-west-2" in said
    assert "Tried: g4dn.xlarge in us-west-1a, g4dn.xlarge in us-west-1" in said and "Passing over eu-west-1" in said
    assert "The cluster is in us-west-2, not us-west-1: g4dn.xlarge x 2 at $1.09 an hour" in said
    inventory, s3, first = aws_project.inventory(), cloud.client("s3"), {"Bucket": "gpuherd-123456789012-us-west-1"}
    left = leftovers(cloud, "us-west-1")
    assert left.keys() == {"roles", "profiles", "objects"} and len(left["roles"]) == 2, "those belong to no region"
    assert s3.list_objects_v2(**first)["KeyCount"] == 0
    assert [rule["ID"] for rule in s3.get_bucket_lifecycle_configuration(**first)["Rules"]] == ["unfinished-uploads"]

    cloud.arrange(capacity={}, prices={"us-west-2": {"g4dn.2xlarge": 0.1, "g4dn.xlarge": 0.526}})
    aws_project.pulumi("preview", "--expect-no-changes")
    assert inventory["region"] == aws_project.json("quota")[0]["region"] == "us-west-2"


@pytest.mark.heavy
def test_up_gives_back_half_a_cluster_and_settles_in_the_next_zone(aws_project, cloud):
    cloud.arrange(capacity={"* us-east-1a": 1})
    aws_project.configure(nodes=2)
    said = aws_project.fab("up").text
    assert "Giving back the nodes that did start" in said and "2 nodes are up" in said
    assert places(cloud) == [("g4dn.xlarge", "us-east-1b")] * 2
    assert {kind: len(leftovers(cloud)[kind]) for kind in ("volumes", "subnets", "placements")} == {
        "volumes": 2,
        "subnets": 1,
        "placements": 1,
    }
    aws_project.pulumi("preview", "--expect-no-changes")
    store = backend_for(Inventory.from_output(aws_project.inventory())).store()
    assert sorted(entry.ledger.running for entry in read_ledgers(store).values()) == [False, True, True]


@pytest.mark.heavy
@pytest.mark.checkpoints
def test_the_node_that_a_failed_first_up_left_running_has_its_stop_and_is_named(aws_project, cloud):
    # The program is still waiting out these refusals when Pulumi kills it.
    cloud.arrange(capacity={"*": 1}, errors={"scheduler:CreateSchedule": ["ValidationException"] * 3})
    aws_project.configure(nodes=2)
    aws_project.refused("pulumi", "up", "--yes", "--skip-preview")
    ((node, rented),) = instances(cloud).items()
    schedules = cloud.client("scheduler").list_schedules()["Schedules"]
    assert [each["Name"] for each in schedules] == [f"stop-{rented['InstanceId']}"]
    assert f"it rented {node}, and the charges go on" in aws_project.refused("fab", "status")
    assert f"still has {node}" in aws_project.refused("fab", "up")
    aws_project.fab("down")
    assert leftovers(cloud) == {}


@pytest.mark.heavy
def test_down_does_not_take_the_store_s_word_for_a_node_whose_guard_has_gone_quiet(aws_project, monkeypatch):
    aws_project.up()
    aws_project.enter(monkeypatch)
    cluster = Nodes(Stack(), Inventory.from_output(aws_project.inventory()))
    ((key, entry),) = read_ledgers(store := cluster.backend.store()).items()
    objects.write(store, key, entry.ledger._replace(boot="first")._asdict())
    monkeypatch.setattr(StoredLedger, "heard", lambda *_: False)
    with pytest.raises(HerdError, match="node0 is not a real machine"):
        bring_home(cluster, print)


@pytest.mark.heavy
def test_a_renamed_stack_keeps_its_cluster(aws_project, cloud):
    aws_project.up()
    before = instances(cloud)["node0"]["InstanceId"]
    aws_project.pulumi("stack", "rename", "thesis")
    assert {each["verdict"] for each in aws_project.json("audit")["found"]} <= {"live", "results"}
    aws_project.fab("up")
    assert instances(cloud)["node0"]["InstanceId"] == before


@pytest.mark.heavy
def test_up_falls_back_on_types_in_order_and_plain_pulumi_keeps_the_result(aws_project, cloud):
    cloud.arrange(capacity={"g4dn.xlarge *": 0}, quotas={"L-417A185B": 0})
    aws_project.configure(zone="us-east-1b", fallbackTypes="p5.4xlarge,g5.xlarge,g6.xlarge")
    assert "InsufficientInstanceCapacity" in aws_project.refused("pulumi", "up", "--yes", "--skip-preview")
    said = aws_project.fab("up").text
    assert "Passing over p5.4xlarge" in said and "g5.xlarge x 1 costs $1.03" in said
    assert "quota --request" not in said
    assert places(cloud) == [("g5.xlarge", "us-east-1b")]
    aws_project.pulumi("preview", "--expect-no-changes")

    cloud.arrange(capacity={"*": 1})
    before = instances(cloud)
    aws_project.configure(nodes=3)
    assert "Tried: g5.xlarge in us-east-1b." in aws_project.refused("fab", "up")
    assert instances(cloud) == before and len(aws_project.inventory()["nodes"]) == 1


@pytest.mark.heavy
def test_up_goes_on_to_the_next_zone_and_later_starts_from_the_zone_that_last_worked(aws_project, cloud):
    aws_project.configure(region="us-east-2")
    cloud.arrange(capacity={"* us-east-2a": 0})
    aws_project.fab("up")
    lost = instances(cloud, "us-east-2")["node0"]["InstanceId"]
    cloud.client("ec2", "us-east-2").terminate_instances(InstanceIds=[lost])
    assert "us-east-2a" not in aws_project.fab("up").text
    assert aws_project.inventory()["nodes"][0]["id"] == instances(cloud, "us-east-2")["node0"]["InstanceId"]


@pytest.mark.heavy
def test_up_does_not_retry_a_failure_that_another_zone_would_not_mend(aws_project, cloud):
    aws_project.configure()
    cloud.arrange(denied=["ec2:RunInstances"])
    assert "docs/iam-policy.json" in aws_project.refused("fab", "up")
    assert cloud.calls().count("ec2:RunInstances") == 1 and leftovers(cloud) == {}


@pytest.mark.heavy
def test_up_works_on_local_nodes_and_leaves_the_selected_stack_selected(project):
    project.configure(backend="local")
    project.pulumi("stack", "init", "other")
    try:
        assert "1 node is up" in project.fab("up", "--stack", "test").stdout
        assert [
            each["name"] for each in json.loads(project.pulumi("stack", "ls", "--json").stdout) if each["current"]
        ] == ["other"]
    finally:
        project.configure()
