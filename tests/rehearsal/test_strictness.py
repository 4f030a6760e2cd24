"""The pretend AWS is as unkind as the other tests take it to be."""

import urllib.error
import urllib.request

import pytest
from botocore.exceptions import ClientError

from tests.rehearsal.cloud import USER_KEY
from tests.rehearsal.fixtures import launch, node_labels

SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}


def refused(call, **arguments):
    with pytest.raises(ClientError) as raised:
        call(**arguments)
    return raised.value.response["Error"]["Code"]


def state(api, node):
    return api.describe_instances(InstanceIds=[node["InstanceId"]])["Reservations"][0]["Instances"][0]["State"]["Name"]


def test_an_ended_node_lingers_and_is_then_forgotten_with_its_tags_and_its_spot_request(cloud):
    cloud.arrange(shutdown_seconds=300)
    node, user = launch(cloud, labels=node_labels(), **SPOT), cloud.client("ec2", key=USER_KEY)
    ids, request = {"InstanceIds": [node["InstanceId"]]}, {"SpotInstanceRequestIds": [node["SpotInstanceRequestId"]]}
    user.terminate_instances(**ids)
    assert state(user, node) == "shutting-down" and user.describe_volumes()["Volumes"]
    cloud.advance(300)
    assert state(user, node) == "terminated" and not user.describe_volumes()["Volumes"]
    cloud.advance(3600)
    assert refused(user.describe_instances, **ids) == "InvalidInstanceID.NotFound"
    assert refused(user.terminate_instances, **ids) == "UnauthorizedOperation"
    assert "ec2:TerminateInstances on resource" in cloud.refusals()[0]
    user.cancel_spot_instance_requests(**request)
    cloud.advance(3 * 3600)
    assert refused(user.cancel_spot_instance_requests, **request) == "InvalidSpotInstanceRequestID.NotFound"


def test_the_policy_is_held_to_its_resources_and_conditions(cloud):
    ec2, iam, s3 = (cloud.client(service, key=USER_KEY) for service in ("ec2", "iam", "s3"))
    theirs = launch(cloud)["InstanceId"]
    assert refused(ec2.stop_instances, InstanceIds=[theirs]) == "UnauthorizedOperation"
    claim = [{"Key": "gpuherd:cluster", "Value": "mine"}]
    assert refused(ec2.create_tags, Resources=[theirs], Tags=claim) == "UnauthorizedOperation"
    assert refused(iam.create_role, RoleName="admin", AssumeRolePolicyDocument="{}") == "AccessDenied"
    assert refused(s3.create_bucket, Bucket="other") == "AccessDenied"
    assert ["no identity-based policy allows" in why for why in cloud.refusals()] == [True] * 4


def test_readings_go_stale_and_listings_come_in_pages(cloud):
    cloud.arrange(stale=1, paged=True)
    node, user = launch(cloud), cloud.client("ec2", key=USER_KEY)
    assert state(user, node) == "running"
    cloud.client("ec2").stop_instances(InstanceIds=[node["InstanceId"]])
    cloud.advance(5)
    assert state(user, node) == "stopped"
    cloud.client("ec2").start_instances(InstanceIds=[node["InstanceId"]])
    assert [state(user, node), state(user, node)] == ["stopped", "running"]
    assert refused(user.describe_network_interfaces) == "OperationNotPermitted"
    pages = user.get_paginator("describe_network_interfaces").paginate(PaginationConfig={"PageSize": 100})
    assert [len(page["NetworkInterfaces"]) for page in pages] == [0, 1, 0]


def test_calls_are_throttled_and_bucket_writes_conflict(cloud):
    s3 = cloud.client("s3", key=USER_KEY)
    s3.create_bucket(Bucket="gpuherd-a")
    cloud.arrange(conflicts=1)
    assert refused(s3.put_bucket_tagging, Bucket="gpuherd-a", Tagging={"TagSet": []}) == "OperationAborted"
    cloud.arrange(throttled=1)
    assert cloud.client("ec2", key=USER_KEY).describe_vpcs()["ResponseMetadata"]["RetryAttempts"] == 1


def test_a_signed_address_dies_with_the_session_that_signed_it(cloud):
    cloud.arrange(users={"session": {"seconds": 3600}})
    s3, place = cloud.client("s3", "eu-central-1", "session"), {"Bucket": "gpuherd-a", "Key": "data"}
    cloud.client("s3").create_bucket(Bucket="gpuherd-a")
    s3.put_object(**place, Body=b"rows")
    address = s3.generate_presigned_url("get_object", place, 7 * 86400)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(address).read() == b"rows"
    cloud.advance(3600)
    with pytest.raises(urllib.error.HTTPError) as raised:
        direct.open(address)
    assert b"ExpiredToken" in raised.value.read()
