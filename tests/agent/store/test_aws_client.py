"""The pretend AWS has botocore check every signature that the agent makes."""

import json
import urllib.error

import pytest

from gpuherd.agent.store import aws_client


@pytest.fixture
def store(cloud):
    cloud.client("s3").create_bucket(Bucket="bucket")
    return aws_client.S3Store(aws_client.Client("us-east-1"), "s3://bucket/own-1")


@pytest.mark.parametrize("key", ["plain.txt", "a b/ü+&=?#%20~*.bin"])
def test_an_object_of_any_name_comes_back_as_it_was_put(cloud, store, key):
    assert store.get(key) is None
    store.put(key, b"\xff\0a=b")
    assert (
        store.get(key)
        == cloud.client("s3").get_object(Bucket="bucket", Key=f"own-1/{key}")["Body"].read()
        == b"\xff\0a=b"
    )
    assert store.keys(key[:3]) == [key]


def test_a_listing_has_every_page_and_only_this_cluster(cloud, store, monkeypatch):
    for key in ("own-1/a", "own-1/b", "own-1/c", "own-10/a"):
        cloud.client("s3").put_object(Bucket="bucket", Key=key)
    request = store.client.request
    monkeypatch.setattr(
        store.client, "request", lambda service, verb, path: request(service, verb, f"{path}&max-keys=2")
    )
    assert store.keys("") == ["a", "b", "c"]


def test_other_services_accept_the_signature_too(cloud, store):
    reply = store.client.request("scheduler", "POST", "/schedule-groups/own-1", b'{"ClientToken": "1"}')
    assert json.loads(reply)["ScheduleGroupArn"].endswith("/own-1")


def test_a_wrong_secret_is_an_error_and_not_a_missing_object(cloud, store):
    role = {"AccessKeyId": "node", "SecretAccessKey": "wrong", "Token": "node-token"}
    cloud.arrange(metadata={"iam/security-credentials/node": json.dumps(role)})
    with pytest.raises(urllib.error.HTTPError, match="403"):
        store.get("anything")


def test_metadata_that_is_absent_is_none(cloud):
    assert (aws_client.metadata("instance-id"), aws_client.metadata("spot/instance-action")) == ("i-0", None)
