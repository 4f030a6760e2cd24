"""The recipe for a class in docs/shared-account.md, and the rest of what someone else's account asks for."""

import json
import os

import pytest
from botocore.exceptions import ClientError

from tests.rehearsal.fixtures import instances, launch, leftovers, tags
from tests.rehearsal.policy import ADMINISTRATOR, POLICY, Evaluator, published

CLASS, BOUNDARY = published("class-policy.json"), published("class-boundary.json")
BOUNDARY_ARN = "arn:aws:iam::123456789012:policy/class-boundary"
BUCKET = "gpuherd-123456789012-us-east-1"
GROUPS = "arn:aws:autoscaling:us-east-1:123456789012:autoScalingGroup"
ANN = "ann-0123abcd"


@pytest.fixture
def classroom(cloud):
    """The stack of `aws_project` is called test, so that is its student's name."""
    cloud.client("iam").create_policy(PolicyName="class-boundary", PolicyDocument=json.dumps(BOUNDARY))
    cloud.arrange(users={name: {"name": name, "policies": [POLICY, CLASS]} for name in ("test", "ann")})


def listed(labels):
    return [{"Key": key, "Value": value} for key, value in labels.items()]


@pytest.mark.heavy
def test_a_student_s_cluster_lives_under_the_class_policy_and_the_account_s_own_rules(aws_project, cloud, classroom):
    project, iam = aws_project, cloud.client("iam")
    project.env["AWS_ACCESS_KEY_ID"] = "test"
    account = {
        "aws:defaultTags": '{"tags": {"course": "nlp", "team": 0}}',
        "aws:ignoreTags": '{"keyPrefixes": ["it:"]}',
    }
    project.configure(**account, **{"aws:allowedAccountIds": '["999999999999"]'})
    assert "which aws:allowedAccountIds rules out" in project.refused("pulumi", "preview")
    project.configure(**{"aws:allowedAccountIds": "[123456789012]"})
    project.up(permissionsBoundary=BOUNDARY_ARN, tags="team=3", keepResults="none", notify="https://example.org/T0KEN")
    node, roles = instances(cloud)["node0"], leftovers(cloud)["roles"]
    assert {"course": "nlp", "team": "3", "gpuherd:owner": "user/test"}.items() <= tags(node).items()
    assert [role["PermissionsBoundary"]["PermissionsBoundaryArn"] for role in roles] == [BOUNDARY_ARN] * 2
    state = project.pulumi("stack", "export").stdout
    assert "it:" in state and "T0KEN" not in state
    hook = cloud.client("s3").get_object(Bucket=BUCKET, Key=f"{project.inventory()['cluster']}/config/notify.json")
    assert json.load(hook["Body"])["url"] == "https://example.org/T0KEN"

    cloud.advance(3600)
    assert instances(cloud)["node0"]["State"]["Name"] == "stopped", "the boundary lets the schedule do its work"
    project.up(spot="true")
    assert instances(cloud)["node0"]["InstanceLifecycle"] == "spot"
    cloud.advance(3600)
    assert not instances(cloud), "and the lease of a spot node"
    project.fab("start")
    patching = iam.create_policy(PolicyName="patching", PolicyDocument=json.dumps(ADMINISTRATOR))["Policy"]["Arn"]
    iam.attach_role_policy(RoleName=roles[0]["RoleName"], PolicyArn=patching)
    project.fab("down", "--force")
    assert leftovers(cloud) == {}
    assert {why.split()[7] for why in cloud.refusals()} == {
        f"s3:Put{what}"
        for what in ("BucketPublicAccessBlock", "BucketTagging", "EncryptionConfiguration", "LifecycleConfiguration")
    }


def test_a_student_cannot_rent_other_types_or_touch_what_is_a_classmate_s(cloud, classroom):
    ec2, iam, s3, scheduler = (cloud.client(name, key="ann") for name in ("ec2", "iam", "s3", "scheduler"))
    own, other = ({"gpuherd:owner": f"user/{who}", "gpuherd:cluster": f"{who}-0123abcd"} for who in ("ann", "ann-b"))
    mine, theirs = (launch(cloud, labels=labels) for labels in (own, other))
    cloud.client("s3").create_bucket(Bucket=BUCKET)

    def rent(kind="g4dn.xlarge", labels=own):
        tagged = [{"ResourceType": each, "Tags": listed(labels)} for each in ("instance", "volume") if labels]
        ec2.run_instances(ImageId=mine["ImageId"], InstanceType=kind, MinCount=1, MaxCount=1, TagSpecifications=tagged)

    def role(name, labels=own, **more):
        iam.create_role(RoleName=f"gpuherd-{name}", AssumeRolePolicyDocument="{}", Tags=listed(labels), **more)

    rent()
    role(f"{ANN}-node", PermissionsBoundary=BOUNDARY_ARN)
    ec2.stop_instances(InstanceIds=[mine["InstanceId"]])
    s3.put_object(Bucket=BUCKET, Key=f"{ANN}/results/a")
    rules = {"Rules": [{"Status": "Enabled", "Filter": {"Prefix": ""}, "Expiration": {"Days": 1}}]}
    forbidden = [
        lambda: rent("p5.48xlarge"),
        lambda: rent(labels={}),
        lambda: rent(labels=other),
        lambda: ec2.modify_instance_attribute(InstanceId=mine["InstanceId"], InstanceType={"Value": "p5.48xlarge"}),
        lambda: ec2.delete_tags(Resources=[mine["InstanceId"]], Tags=[{"Key": "gpuherd:owner"}]),
        lambda: ec2.delete_tags(Resources=[mine["InstanceId"]]),
        lambda: ec2.terminate_instances(InstanceIds=[theirs["InstanceId"]]),
        lambda: ec2.create_tags(Resources=[theirs["InstanceId"]], Tags=listed(own)),
        lambda: s3.get_object(Bucket=BUCKET, Key="ann-b-0123abcd/results/a"),
        lambda: s3.put_object(Bucket=BUCKET, Key="ann-b-0123abcd/config/keys/ann.pub"),
        lambda: s3.put_bucket_lifecycle_configuration(Bucket=BUCKET, LifecycleConfiguration=rules),
        lambda: scheduler.delete_schedule_group(Name="gpuherd-ann-b-0123abcd"),
        lambda: role(f"{ANN}-scheduler"),
        lambda: role(f"{ANN}-scheduler", other, PermissionsBoundary=BOUNDARY_ARN),
        lambda: iam.delete_role_policy(RoleName="gpuherd-ann-b-0123abcd-scheduler", PolicyName="gpuherd"),
    ]
    for attempt in forbidden:
        with pytest.raises(ClientError, match="with an explicit deny"):
            attempt()
    assert len(cloud.refusals()) == len(forbidden)


def test_a_student_s_spot_groups_hold_one_node_of_the_allowed_types_under_their_own_name(cloud, classroom):
    admin, scaling = cloud.client("autoscaling"), cloud.client("autoscaling", key="ann")
    ec2, own = cloud.client("ec2"), {"gpuherd:owner": "user/ann", "gpuherd:cluster": ANN}
    subnet = ec2.describe_subnets()["Subnets"][0]["SubnetId"]

    def launching(kind="g4dn.xlarge", overrides=("g4dn.xlarge", "g5.xlarge"), version="1"):
        data = {
            "InstanceType": kind,
            "IamInstanceProfile": {"Name": "none"},
            "TagSpecifications": [{"ResourceType": each, "Tags": listed(own)} for each in ("instance", "volume")],
        }
        made = ec2.create_launch_template(LaunchTemplateName=os.urandom(4).hex(), LaunchTemplateData=data)
        template = {"LaunchTemplateId": made["LaunchTemplate"]["LaunchTemplateId"], "Version": version}
        launch = {"LaunchTemplateSpecification": template, "Overrides": [{"InstanceType": each} for each in overrides]}
        return {"MixedInstancesPolicy": {"LaunchTemplate": launch}}

    def group(name, client=scaling, most=1, labels=own, **more):
        sizes = {"MinSize": 0, "MaxSize": most, "VPCZoneIdentifier": subnet, "Tags": listed(labels)}
        client.create_auto_scaling_group(AutoScalingGroupName=f"gpuherd-{name}", **sizes, **launching(**more))
        return {"AutoScalingGroupName": f"gpuherd-{name}"}

    mine, theirs = group(f"{ANN}-node0"), group("ann-b-0123abcd-node0", admin)
    scaling.update_auto_scaling_group(**mine, **launching())
    scaling.set_desired_capacity(**mine, DesiredCapacity=0)
    with pytest.raises(ClientError, match="outside the limits"):
        scaling.set_desired_capacity(**mine, DesiredCapacity=2)
    forbidden = [
        lambda: group(f"{ANN}-node1", most=2),
        lambda: group(f"{ANN}-node1", kind="p5.48xlarge"),
        lambda: group(f"{ANN}-node1", overrides=["g4dn.xlarge", "p5.48xlarge"]),
        lambda: group(f"{ANN}-node1", overrides=[]),
        lambda: group(f"{ANN}-node1", version="$Latest"),
        lambda: group(f"{ANN}-node1", labels={"gpuherd:owner": "user/bob"}),
        lambda: group("bob-0123abcd-node0"),
        lambda: scaling.update_auto_scaling_group(**mine, MaxSize=2),
        lambda: scaling.update_auto_scaling_group(**mine, **launching(overrides=["p5.48xlarge"])),
        lambda: scaling.update_auto_scaling_group(**mine, **launching(overrides=[])),
        lambda: scaling.set_desired_capacity(**theirs, DesiredCapacity=1),
        lambda: scaling.delete_auto_scaling_group(**theirs),
    ]
    for attempt in forbidden:
        with pytest.raises(ClientError, match="with an explicit deny"):
            attempt()
    assert len(cloud.refusals()) == len(forbidden)


def test_whatever_a_student_grants_a_role_the_boundary_keeps_it_to_its_own_cluster():
    evaluator, role = Evaluator(), f"arn:aws:iam::123456789012:role/gpuherd-{ANN}-node"

    def may(action, resource, **keys):
        resources = [(resource, {"aws:PrincipalTag/gpuherd:cluster": ANN, **keys})]
        why = evaluator.refusal(role, [ADMINISTRATOR], action, resources, BOUNDARY)
        assert "could not evaluate" not in why
        return not why

    instance = "arn:aws:ec2:us-east-1:123456789012:instance/i-1"
    for cluster in (ANN, "bob-0123abcd"):
        group = f"{GROUPS}:1:autoScalingGroupName/gpuherd-{cluster}-node0"
        schedule = f"arn:aws:scheduler:us-east-1:123456789012:schedule/gpuherd-{cluster}/stop-i-1"
        assert {
            may("s3:GetObject", f"arn:aws:s3:::{BUCKET}/{cluster}/config/agent.zip"),
            may("s3:PutObject", f"arn:aws:s3:::{BUCKET}/{cluster}/results/a"),
            may("scheduler:UpdateSchedule", schedule),
            may("iam:PassRole", f"arn:aws:iam::123456789012:role/gpuherd-{cluster}-scheduler"),
            may("ec2:StopInstances", instance, **{"aws:ResourceTag/gpuherd:cluster": cluster}),
            may("autoscaling:ExecutePolicy", group),
        } == {cluster == ANN}
        renting = ("SetDesiredCapacity", "UpdateAutoScalingGroup", "CreateAutoScalingGroup", "PutScalingPolicy")
        assert not any(may(f"autoscaling:{action}", group) for action in renting)
    assert not may("ec2:RunInstances", instance) and not may("iam:PutRolePolicy", role)

    session = [("arn:aws:ssm:us-east-1:123456789012:session/ann-1", {})]
    for action in ("ssm:ResumeSession", "ssm:TerminateSession"):
        assert not evaluator.refusal("arn:aws:iam::123456789012:user/ann", [POLICY], action, session)
    evaluator.close()


def test_a_student_made_under_a_path_can_tag_and_read_the_course_s_data():
    evaluator, instance = Evaluator(), "arn:aws:ec2:us-east-1:123456789012:instance/i-1"

    def may(action, resource, **keys):
        resources = [(resource, {"aws:username": "ann", **keys})]
        why = evaluator.refusal(
            "arn:aws:iam::123456789012:user/students/ann", [ADMINISTRATOR, CLASS], action, resources
        )
        assert "could not evaluate" not in why
        return not why

    for owner, own in (
        ("user/students/ann", True),
        ("user/ann", True),
        ("user/ann/bob", False),
        ("user/jo-ann", False),
    ):
        assert may("ec2:CreateTags", instance, **{"aws:RequestTag/gpuherd:owner": owner}) == own
        assert may("ec2:StopInstances", instance, **{"aws:ResourceTag/gpuherd:owner": owner}) == own
    assert may("s3:GetObject", "arn:aws:s3:::class-data/corpus.txt")
    evaluator.close()


@pytest.mark.parametrize("policy", [CLASS, BOUNDARY])
def test_each_fits_in_one_managed_policy(policy):
    assert len(json.dumps(policy, separators=(",", ":"))) <= 6144
