"""The search of an account and its deletions. Whose a finding is, is tested with `fab audit`."""

import json

import pytest

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.budget import Ledger
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import objects
from gpuherd.core.audit_findings import Spend
from gpuherd.core.backends.aws import instances as waiting
from gpuherd.core.backends.aws.bucket import prepare_store
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.backends.aws.searching.audit import survey
from gpuherd.core.backends.aws.searching.spend import by_owner
from tests.rehearsal.fixtures import launch, leftovers, node_labels
from tests.rehearsal.policy import ADMINISTRATOR

OURS = [{"Key": "gpuherd:cluster", "Value": "own-1"}]


@pytest.fixture
def subnet(cloud, monkeypatch):
    monkeypatch.setattr(waiting, "_POLL_SECONDS", 0)
    cloud.arrange(regions=["us-east-1"])
    ec2 = cloud.client("ec2")
    vpc = ec2.create_vpc(CidrBlock="10.1.0.0/16")["Vpc"]["VpcId"]
    made = ec2.create_subnet(VpcId=vpc, CidrBlock="10.1.0.0/24")["Subnet"]
    ec2.create_tags(Resources=[vpc, made["SubnetId"]], Tags=OURS)
    return made


def test_all_nodes_are_ended_before_one_wait_and_a_role_gives_up_what_was_attached(cloud, account, subnet):
    nodes = [launch(cloud, labels=node_labels(f"node{index}"), SubnetId=subnet["SubnetId"]) for index in range(3)]
    iam, lines = cloud.client("iam"), []
    iam.create_role(RoleName="gpuherd-own-1-node", AssumeRolePolicyDocument="{}", Tags=OURS)
    attached = iam.create_policy(PolicyName="patching", PolicyDocument=json.dumps(ADMINISTRATOR))["Policy"]["Arn"]
    iam.attach_role_policy(RoleName="gpuherd-own-1-node", PolicyArn=attached)
    cloud.arrange(shutdown_seconds=300, paged=True)
    cloud.client("ec2").terminate_instances(InstanceIds=[nodes[2]["InstanceId"]])

    found, problems = survey(account, progress=lambda line: (lines.append(line), cloud.advance(300)))
    assert problems == {} and [each.kind for each in found].count("volume") == 3
    for each in found:
        if each.delete:
            each.delete()
    assert len(lines) == 1 and "node0, node1, node2" in lines[0]
    assert leftovers(cloud) == {}


def test_what_another_service_put_in_the_network_is_named(cloud, account, subnet):
    made = cloud.client("ec2").create_vpc_endpoint(
        VpcId=subnet["VpcId"],
        ServiceName="com.amazonaws.us-east-1.guardduty-data",
        VpcEndpointType="Interface",
        SubnetIds=[subnet["SubnetId"]],
    )
    (found,) = [each for each in survey(account)[0] if each.kind == "subnet"]
    with pytest.raises(HerdError, match=f"in use by {made['VpcEndpoint']['NetworkInterfaceIds'][0]}"):
        found.delete()


def test_what_is_deleted_during_the_search_is_no_problem_and_results_can_be_left_out(cloud, account, subnet):
    cloud.client("iam").create_role(RoleName="gpuherd-own-1-node", AssumeRolePolicyDocument="{}", Tags=OURS)
    cloud.client("scheduler").create_schedule_group(Name="gpuherd-own-1", Tags=OURS)
    gone = {"iam:GetRole": ["NoSuchEntity"], "scheduler:ListTagsForResource": ["ResourceNotFoundException"]}
    cloud.arrange(errors=gone)
    found, problems = survey(account, results=False)
    assert ([each.kind for each in found], problems) == (["subnet", "vpc"], {})
    assert "s3:ListBucket" not in cloud.calls()


def test_spending_is_summed_by_owner_and_what_cannot_be_read_is_said(cloud, account):
    prepare_store(account, "a-1", None, {})
    for cluster, owner, usd in [("a-1", "user/ann", 2), ("a-2", "user/ann", 3), ("b-1", "user/bob", 7)]:
        store = Objects(account, f"s3://gpuherd-123456789012-us-east-1/{cluster}", "123456789012")
        objects.write(store, store_keys.OWNER, {"owner": owner})
        objects.write(store, store_keys.ledger("i-1"), Ledger("node0", 0, usd=usd, running=False)._asdict())
    warnings = []
    assert by_owner(account, warnings.append) == [Spend("user/bob", 1, 7), Spend("user/ann", 2, 5)] and not warnings
    cloud.arrange(denied=["s3:GetObject"])
    assert by_owner(account, warnings.append) == [] and "leaves out 3" in warnings[0]
