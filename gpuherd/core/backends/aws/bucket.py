"""The results store on AWS: one private bucket for each account and region, which no stack ever deletes."""

import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.advice import fab
from gpuherd.core.backends.aws import tags
from gpuherd.core.backends.aws.account import Account, AwsError, ignoring, patiently

Rules = list[dict[str, Any]]
FETCHED = {"Key": "gpuherd:fetched", "Value": "true"}
"""The tag of an object whose content is in somebody's runs/."""
_RULES_BEFORE_PRUNING = 500  # S3 allows 1,000.
_PASSING = ("OperationAborted", "NoSuchBucket")
"""Another change to the bucket is under way, or it is too new to be known everywhere."""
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
    """The arguments that name the bucket.

    The name can be guessed, so every call insists that the bucket is this account's.
    """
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


def prepare_store(
    account: Account, cluster: str, keep_seconds: float | None, labels: dict[str, str], only_fetched: bool = False
) -> str:
    """Make the bucket if it is absent, and have this cluster's results expire as asked. Returns a warning, if any."""
    amend = partial(with_expiry, cluster=cluster, keep_seconds=keep_seconds, only_fetched=only_fetched)
    bucket = bucket_arguments(account)
    if (rules := expiry_rules(account)) is None:
        _create(account, bucket["Bucket"])
    if not rules:  # Rules are written last, so a set-up that was cut short is taken up again.
        _lock_down(account, bucket, labels)
    elif amend(rules) == rules:
        return ""
    try:
        patiently(lambda: _write_rule(account, bucket, cluster, amend), *_PASSING)
    except AwsError as error:
        own = [rule["Expiration"]["Days"] for rule in rules or () if rule.get("ID") == cluster]
        if own:
            return f"Stored results go on expiring after {own[0]} days, since keepResults could not be changed. {error}"
        if keep_seconds is not None:
            return (
                f"Stored results will not expire; delete them with: {fab('audit', delete=True, results=True)}. "
                f"{error.cause}"
            )
    return ""


def _write_rule(account: Account, bucket: dict[str, str], cluster: str, amend: Callable[[Rules], Rules]) -> None:
    """Write the cluster's expiry rule.

    Rules can only be written all at once, so each try reads them anew, and looks again afterwards.
    """
    for _ in range(3):
        rules = expiry_rules(account) or []
        if (wanted := amend(rules)) == rules:
            return
        if len(wanted) > _RULES_BEFORE_PRUNING:
            with ThreadPoolExecutor(32) as pool:
                needed = pool.map(
                    lambda rule: _cluster_of(rule) == cluster or _still_needed(account, bucket, rule), wanted
                )
                wanted = list(itertools.compress(wanted, needed))
        account.call("s3", "put_bucket_lifecycle_configuration", **bucket, LifecycleConfiguration={"Rules": wanted})


def with_expiry(rules: Rules, cluster: str, keep_seconds: float | None, only_fetched: bool = False) -> Rules:
    """The bucket's lifecycle rules with this cluster's set, and everyone else's untouched.

    Uploaded inputs expire in any case, since they are copies of what the user has.
    """
    by_id = {rule.get("ID"): rule for rule in rules}
    by_id.setdefault(_UPLOADS_RULE["ID"], _UPLOADS_RULE)
    for name, wanted in _filters(cluster, only_fetched).items():
        if keep_seconds is None or wanted is None:
            by_id.pop(name, None)
        else:
            expiration = {"Days": math.ceil(keep_seconds / 86400)}
            by_id[name] = {"ID": name, "Status": "Enabled", "Filter": wanted, "Expiration": expiration}
    return list(by_id.values())


def _filters(cluster: str, only_fetched: bool) -> dict[str, dict[str, Any] | None]:
    """Of a cluster's rules, by their names."""
    results = {"Prefix": f"{cluster}/{store_keys.RESULTS}"}
    if not only_fetched:
        return {cluster: results, f"{cluster}/inputs": None}
    inputs = {"Prefix": f"{cluster}/{store_keys.INPUTS}"}
    return {cluster: {"And": {**results, "Tags": [FETCHED]}}, f"{cluster}/inputs": inputs}


def _cluster_of(rule: dict[str, Any]) -> str:
    return str(rule["ID"]).removesuffix("/inputs")


def _create(account: Account, name: str) -> None:
    # S3 refuses to be told of its own default region.
    place = {"CreateBucketConfiguration": {"LocationConstraint": account.region}}
    with ignoring("BucketAlreadyOwnedByYou"):
        arguments = {"Bucket": name, **({} if account.region == "us-east-1" else place)}
        patiently(lambda: account.call("s3", "create_bucket", **arguments), "OperationAborted")


def _lock_down(account: Account, bucket: dict[str, str], labels: dict[str, str]) -> None:
    """Make sure that the bucket is private and encrypted.

    A new bucket is private and encrypted already, and many organisations forbid these calls to keep it so.
    """
    closed = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
    encrypted = {"Rules": [{"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "AES256"}}]}
    tag_set = [{"Key": key, "Value": value} for key, value in {**labels, tags.OWNER: account.identity.owner}.items()]
    writes: dict[str, dict[str, Any]] = {
        "put_public_access_block": {"PublicAccessBlockConfiguration": dict.fromkeys(closed, True)},
        "put_bucket_encryption": {"ServerSideEncryptionConfiguration": encrypted},
        "put_bucket_tagging": {"Tagging": {"TagSet": tag_set}},
    }
    for operation, arguments in writes.items():
        try:
            patiently(partial(account.call, "s3", operation, **bucket, **arguments), *_PASSING)
        except AwsError as error:
            if not error.denied:
                raise


def _still_needed(account: Account, bucket: dict[str, str], rule: dict[str, Any]) -> bool:
    """Whether an expiry rule must stay.

    A cluster's rule is done with once it is destroyed and its last result has expired.
    """
    cluster = _cluster_of(rule)
    if rule.get("Filter") not in [_filters(cluster, each).get(rule["ID"]) for each in (True, False)]:
        return True
    return any(
        account.call("s3", "list_objects_v2", **bucket, Prefix=f"{cluster}/{part}", MaxKeys=1)["KeyCount"]
        for part in (store_keys.RESULTS, store_keys.CONFIG)
    )
