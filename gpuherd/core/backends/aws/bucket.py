"""The results store on AWS: one private bucket for each account and region, which no stack ever deletes."""

import math
from typing import Any

from gpuherd.agent.protocol import store_keys
from gpuherd.core.backends.aws import tags
from gpuherd.core.backends.aws.account import Account, AwsError

_RULES_BEFORE_PRUNING = 500  # S3 allows 1,000.
_UPLOADS_RULE = {
    "ID": "unfinished-uploads",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
}


def bucket_name(account_id: str, region: str) -> str:
    return f"gpuherd-{account_id}-{region}"


def store_address(bucket: str, cluster: str) -> str:
    return f"s3://{bucket}/{cluster}"


def split_address(store: str) -> tuple[str, str]:
    """The bucket and the prefix of `s3://BUCKET/PREFIX`."""
    bucket, _, prefix = store.removeprefix("s3://").partition("/")
    return bucket, prefix


def bucket_arguments(account: Account) -> dict[str, str]:
    """The name can be guessed, so every call insists that the bucket is this account's."""
    account_id = account.identity.account_id
    return {"Bucket": bucket_name(account_id, account.region), "ExpectedBucketOwner": account_id}


def expiry_rules(account: Account) -> list[dict[str, Any]] | None:
    """The bucket's lifecycle rules, or None if there is no bucket yet."""
    try:
        return list(account.call("s3", "get_bucket_lifecycle_configuration", **bucket_arguments(account))["Rules"])
    except AwsError as error:
        if error.code not in ("NoSuchBucket", "NoSuchLifecycleConfiguration"):
            raise
        return None if error.code == "NoSuchBucket" else []


def prepare_store(account: Account, cluster: str, keep_seconds: float | None, labels: dict[str, str]) -> None:
    """Make the bucket if it is absent, and have this cluster's results expire as asked."""
    bucket = bucket_arguments(account)
    if (rules := expiry_rules(account)) is None:
        _create(account, bucket["Bucket"])
        rules = []
    if not rules:  # Rules are written last, so a set-up that was cut short is taken up again.
        _lock_down(account, bucket, labels)
    # Rules can only be written all at once, so another `up` may overwrite ours: look again afterwards.
    for _ in range(3):
        wanted = with_expiry(rules, cluster, keep_seconds)
        if wanted == rules:
            return
        if len(wanted) > _RULES_BEFORE_PRUNING:
            wanted = [rule for rule in wanted if rule["ID"] == cluster or _still_needed(account, bucket, rule)]
        account.call("s3", "put_bucket_lifecycle_configuration", **bucket, LifecycleConfiguration={"Rules": wanted})
        rules = expiry_rules(account) or wanted


def with_expiry(rules: list[dict[str, Any]], cluster: str, keep_seconds: float | None) -> list[dict[str, Any]]:
    """The bucket's lifecycle rules with this cluster's set, and everyone else's untouched."""
    by_id = {rule.get("ID"): rule for rule in rules}
    by_id.setdefault(_UPLOADS_RULE["ID"], _UPLOADS_RULE)
    if keep_seconds is None:
        by_id.pop(cluster, None)
    else:
        by_id[cluster] = {
            "ID": cluster,
            "Status": "Enabled",
            "Filter": {"Prefix": f"{cluster}/{store_keys.RESULTS}"},
            "Expiration": {"Days": math.ceil(keep_seconds / 86400)},
        }
    return list(by_id.values())


def _create(account: Account, name: str) -> None:
    # S3 refuses to be told of its own default region.
    place = {"CreateBucketConfiguration": {"LocationConstraint": account.region}}
    try:
        account.call("s3", "create_bucket", Bucket=name, **({} if account.region == "us-east-1" else place))
    except AwsError as error:
        if error.code != "BucketAlreadyOwnedByYou":
            raise


def _lock_down(account: Account, bucket: dict[str, str], labels: dict[str, str]) -> None:
    closed = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
    account.call("s3", "put_public_access_block", **bucket, PublicAccessBlockConfiguration=dict.fromkeys(closed, True))
    encrypted = {"Rules": [{"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "AES256"}}]}
    account.call("s3", "put_bucket_encryption", **bucket, ServerSideEncryptionConfiguration=encrypted)
    tag_set = [{"Key": key, "Value": value} for key, value in {**labels, tags.OWNER: account.identity.owner}.items()]
    account.call("s3", "put_bucket_tagging", **bucket, Tagging={"TagSet": tag_set})


def _still_needed(account: Account, bucket: dict[str, str], rule: dict[str, Any]) -> bool:
    """A cluster's rule is done with once it is destroyed and its last result has expired."""
    prefix = f"{rule['ID']}/"
    if rule.get("Filter") != {"Prefix": prefix + store_keys.RESULTS}:
        return True
    return any(
        account.call("s3", "list_objects_v2", **bucket, Prefix=prefix + part, MaxKeys=1)["KeyCount"]
        for part in (store_keys.RESULTS, store_keys.CONFIG)
    )
