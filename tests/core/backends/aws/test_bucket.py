import time

from gpuherd.core.backends.aws import bucket
from gpuherd.core.backends.aws.account import Account

DAY = 86400


def expiries(account):
    return {rule["ID"]: rule["Expiration"]["Days"] for rule in bucket.expiry_rules(account) if "Expiration" in rule}


def test_the_bucket_is_private_and_encrypted_and_each_cluster_has_its_own_expiry(cloud):
    account = Account("eu-west-1")
    for cluster, keep in [("a-1", 90 * DAY), ("b-2", 3600), ("c-3", DAY), ("a-1", 7 * DAY), ("c-3", None)]:
        bucket.prepare_store(account, cluster, keep, {"course": "nlp"})
    assert expiries(account) == {"a-1": 7, "b-2": 1}
    s3, name = cloud.client("s3"), {"Bucket": "gpuherd-123456789012-eu-west-1"}
    assert s3.get_bucket_location(**name)["LocationConstraint"] == "eu-west-1"
    assert list(s3.get_public_access_block(**name)["PublicAccessBlockConfiguration"].values()) == [True] * 4
    assert "AES256" in str(s3.get_bucket_encryption(**name))
    assert {"Key": "course", "Value": "nlp"} in s3.get_bucket_tagging(**name)["TagSet"]


def test_unless_asked_otherwise_only_what_is_tagged_as_fetched_expires_and_inputs(cloud, account):
    def filters():
        return [rule["Filter"] for rule in bucket.expiry_rules(account) if "Expiration" in rule]

    bucket.prepare_store(account, "a-1", DAY, {}, only_fetched=True)
    fetched = {"And": {"Prefix": "a-1/results/", "Tags": [bucket.FETCHED]}}
    assert filters() == [fetched, {"Prefix": "a-1/results/shelves/inputs/all/"}]
    bucket.prepare_store(account, "a-1", DAY, {})
    assert filters() == [{"Prefix": "a-1/results/"}]


def test_an_up_that_changes_nothing_writes_nothing(cloud, account):
    bucket.prepare_store(account, "a-1", DAY, {})
    earlier = len(cloud.calls())
    bucket.prepare_store(account, "a-1", DAY, {})
    assert cloud.calls()[earlier:] == ["s3:GetLifecycleConfiguration"]


def test_only_the_rules_of_clusters_that_left_nothing_are_pruned(cloud, account, monkeypatch):
    for cluster in ("live", "results", "spent"):
        bucket.prepare_store(account, cluster, DAY, {})
    for key in ("live/config/agent.zip", "results/results/log.txt", "spent/nodes/i-1/boot.json"):
        cloud.client("s3").put_object(Bucket=bucket.bucket_arguments(account)["Bucket"], Key=key)
    monkeypatch.setattr(bucket, "_RULES_BEFORE_PRUNING", 3)
    bucket.prepare_store(account, "new", DAY, {})
    assert expiries(account).keys() == {"live", "results", "new"}


def test_conflicts_are_waited_out_and_a_forbidden_lock_down_is_passed_over(cloud, account, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    new = {"s3:PutBucketTagging": ["NoSuchBucket"], "s3:CreateBucket": ["OperationAborted"]}
    cloud.arrange(conflicts=1, errors=new, denied=["s3:PutBucketPublicAccessBlock", "s3:PutEncryptionConfiguration"])
    assert bucket.prepare_store(account, "a-1", DAY, {}) == ""
    assert expiries(account) == {"a-1": 1} and cloud.calls().count("s3:PutLifecycleConfiguration") == 2


def test_a_rule_that_cannot_be_written_warns_of_what_happens_to_the_results(cloud, account):
    bucket.prepare_store(account, "a-1", DAY, {})
    cloud.arrange(denied=["s3:PutLifecycleConfiguration"])
    assert "will not expire" in bucket.prepare_store(account, "b-2", DAY, {})
    assert "go on expiring after 1 days" in bucket.prepare_store(account, "a-1", None, {})
    assert bucket.prepare_store(account, "b-2", None, {}) == ""
