"""`fab audit` and `fab down` on the pretend AWS."""

import json
import shutil
import signal

import pytest

from gpuherd.agent.system import processes
from gpuherd.core.audit_findings import AuditFinding, judge
from gpuherd.provision.operations.audit import Audit, deletable
from tests.rehearsal.fixtures import instances, launch, leftovers
from tests.rehearsal.policy import uncovered
from tests.rig import until

LIVE = {"up": {"i-1"}}


def finding(kind, cluster, owner="me", **more):
    return AuditFinding(kind, f"{kind} of {cluster}", "us-east-1", cluster, "p/s", owner, delete=print, **more)


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        (finding("instance", "up", machine="i-1"), "live"),
        (finding("vpc", "up"), "live"),
        (finding("instance", "up", machine="i-2"), "orphan"),
        (finding("volume", "up", machine=""), "orphan"),
        (finding("instance", "gone", machine="i-3"), "orphan"),
        (finding("instance", "gone", owner="colleague"), "colleague"),
        (finding("instance", "gone", owner=""), "colleague"),
        (finding("instance", "unasked"), "unverified"),
        (finding("results", "gone"), "results"),
        (finding("instance", "", owner=""), "other"),
    ],
)
def test_only_the_callers_things_that_no_stack_holds_are_orphans(found, verdict):
    assert judge(found, "me", LIVE, {"unasked"}) == verdict


@pytest.mark.parametrize(
    ("running", "results", "expected"),
    [
        (False, False, ["volume of stopped"]),
        (True, False, ["volume of stopped", "instance of hot", "schedules of hot"]),
        (False, True, ["volume of stopped", "results of stopped"]),
    ],
)
def test_running_nodes_and_results_each_need_their_own_flag(running, results, expected):
    found = [
        finding("volume", "stopped"),
        finding("instance", "hot", running=True),
        finding("schedules", "hot"),
        *(finding("results", cluster) for cluster in ("stopped", "hot", "up", "unasked")),
        finding("results", "theirs", owner="colleague"),
        finding("instance", "theirs", owner="colleague"),
        finding("volume", "unasked"),
    ]
    done = Audit("me", [(each, judge(each, "me", LIVE, {"unasked"})) for each in found], {"up", "unasked"})
    assert [each.id for each in deletable(done, running, results)] == expected


def verdicts(report, kind):
    return sorted((each["verdict"], each["place"]) for each in report["found"] if each["kind"] == kind)


@pytest.mark.heavy
def test_it_finds_and_deletes_what_a_deleted_state_left_and_nothing_else(aws_project, cloud):
    aws_project.up(region="eu-west-1", nodes=2)
    inventory = aws_project.inventory()
    s3, bucket = cloud.client("s3", "eu-west-1"), "gpuherd-123456789012-eu-west-1"
    s3.put_object(Bucket=bucket, Key=f"{inventory['cluster']}/results/part", Body=b"weights")
    owner = json.dumps({"version": 1, "owner": "user/moto", "stack": "gpuherd/test"})
    s3.put_object(Bucket=bucket, Key=f"{inventory['cluster']}/nodes/owner.json", Body=owner)
    aws_project.pulumi("stack", "init", "other")
    aws_project.pulumi("up", "--yes", "--skip-preview")
    launch(cloud, labels={"gpuherd:cluster": "theirs-1", "gpuherd:owner": "user/colleague"})
    launch(cloud, "g5.xlarge")
    launch(cloud, "t3.micro")
    report = aws_project.json("audit")
    assert [verdict for verdict, _ in verdicts(report, "instance")] == ["colleague", "live", "live", "live", "other"]

    aws_project.pulumi("stack", "rm", "--force", "--yes", "test")
    shutil.rmtree(aws_project.home)
    report = aws_project.json("audit", status=1)
    for kind, count in {"instance": 2, "volume": 2, "schedules": 1, "vpc": 1}.items():
        assert verdicts(report, kind).count(("orphan", "eu-west-1")) == count, kind
    orphan = next(each for each in report["found"] if (each["verdict"], each["kind"]) == ("orphan", "instance"))
    assert orphan["usd_per_month"] == pytest.approx((0.526 * 1.75 + 0.005) * 730)

    before, others = leftovers(cloud, "eu-west-1").keys(), instances(cloud).keys()
    assert "Called off" in aws_project.refused("fab", "audit", "--delete", "--running")
    assert "add --running" in aws_project.fab("audit", "--delete", "--yes", status=1).text
    assert leftovers(cloud, "eu-west-1").keys() == before
    aws_project.fab("audit", "--delete", "--running", input="y\n")
    left = leftovers(cloud, "eu-west-1")
    assert left.keys() == {"objects", "roles", "profiles"} and inventory["cluster"] not in str(left["roles"])
    assert s3.list_objects_v2(Bucket=bucket, Prefix=f"{inventory['cluster']}/results/")["KeyCount"] == 1
    aws_project.fab("audit", "--delete", "--results", "--yes")
    assert s3.list_objects_v2(Bucket=bucket)["KeyCount"] == 0
    assert instances(cloud).keys() == others
    assert uncovered(cloud.calls()) == set()


@pytest.mark.heavy
@pytest.mark.checkpoints
def test_it_finds_what_a_killed_up_left(aws_project, cloud):
    aws_project.configure(nodes=8)
    up = aws_project.spawn("pulumi", "up", "--yes", "--skip-preview", "--parallel=1", start_new_session=True)
    until(lambda: "ec2:RunInstances" in cloud.calls())
    processes.send(processes.family(None, [up.pid]), signal.SIGKILL)  # Its plugins are in groups of their own.
    up.communicate()
    # A kill while Pulumi rewrites one of these leaves it empty. The state is then unreadable, and rightly "unverified".
    for sidecar in (aws_project.root / "state").rglob("*.attrs"):
        if not sidecar.stat().st_size:
            sidecar.unlink()
    until(lambda: instances(cloud))
    assert set(verdicts(aws_project.json("audit", status=1), "instance")) == {("orphan", "us-east-1")}
    aws_project.fab("audit", "--delete", "--running", "--yes")
    assert leftovers(cloud).keys() <= {"objects"}


@pytest.mark.heavy
def test_down_destroys_and_audits_and_a_search_that_was_refused_is_not_a_clean_bill(aws_project, cloud):
    aws_project.up()
    assert aws_project.json("cost")["idle_usd"] > 0, "no node has to answer"
    assert "Nothing billable is left without a stack in any region" in aws_project.fab("down").stdout
    assert leftovers(cloud) == {}
    assert uncovered(cloud.calls()) == set()
    cloud.arrange(denied=["ec2:DescribeVolumes"])
    assert "No permission to call ec2:DescribeVolumes" in aws_project.fab("audit", status=2).stderr


@pytest.mark.heavy
def test_a_stray_address_and_spot_request_are_found_and_only_ours_are_removed(aws_project, cloud):
    aws_project.configure()
    ec2 = cloud.client("ec2", "us-east-1")
    ours = {"gpuherd:cluster": "lost-1", "gpuherd:stack": "gpuherd/test", "gpuherd:owner": "user/moto"}

    def address(labels):
        listed = [{"Key": key, "Value": value} for key, value in labels.items()]
        return ec2.allocate_address(TagSpecifications=[{"ResourceType": "elastic-ip", "Tags": listed}])["AllocationId"]

    address(ours)
    theirs = address({**ours, "gpuherd:cluster": "theirs-1", "gpuherd:owner": "user/colleague"})
    launch(cloud, labels=ours, InstanceMarketOptions={"MarketType": "spot"})

    report = aws_project.json("audit", status=1)
    assert verdicts(report, "address") == [("colleague", "us-east-1"), ("orphan", "us-east-1")]
    assert {each["owner"]: each["running"] for each in report["owners"]} == {"user/moto": 1, "user/colleague": 0}
    assert verdicts(report, "spot request") == [("orphan", "us-east-1")]
    aws_project.fab("audit", "--delete", "--running", "--yes")
    assert [each["AllocationId"] for each in ec2.describe_addresses()["Addresses"]] == [theirs]
    assert [each["State"] for each in ec2.describe_spot_instance_requests()["SpotInstanceRequests"]] == ["closed"]
