"""What each owner in an account has spent, from the ledgers that stay in the store after a cluster is gone."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from gpuherd.agent.guard.ledgers import read_ledgers
from gpuherd.agent.protocol import budget, store_keys
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import objects
from gpuherd.core.audit_findings import Spend
from gpuherd.core.backends.aws.account import Account, AwsError
from gpuherd.core.backends.aws.bucket import bucket_arguments, store_address
from gpuherd.core.backends.aws.s3_store import Objects

_LIMITS = budget.Limits("aws", nodes=1, hourly_usd=0)
"""A ledger has its own price. Only the platform matters."""


def by_owner(account: Account, warn: Callable[[str], None]) -> list[Spend]:
    """Most first. `warn` is told of what could not be read, such as other students' ledgers."""
    problems: list[str] = []

    def stores(local: Account) -> list[Objects]:
        bucket = bucket_arguments(local)
        try:
            found = local.pages("s3", "list_objects_v2", "CommonPrefixes", **bucket, Delimiter="/")
        except AwsError as error:
            if error.code != "NoSuchBucket":
                problems.append(error.cause)
            return []
        addresses = (store_address(bucket["Bucket"], each["Prefix"].rstrip("/")) for each in found)
        return [Objects(local, address, bucket["ExpectedBucketOwner"]) for address in addresses]

    def read(store: Objects) -> tuple[str, float] | None:
        try:
            if not (entries := read_ledgers(store)):
                return None
            labels = objects.read(store, store_keys.OWNER) or objects.read(store, store_keys.SETTINGS)
        except HerdError as error:
            problems.append(error.cause)
            return None
        return labels.get("owner", "unknown"), budget.spent(_LIMITS, (each.without_disk() for each in entries.values()))

    totals: dict[str, list[float]] = {}
    with ThreadPoolExecutor(32) as pool:
        regions = list(pool.map(stores, map(account.in_region, account.enabled_regions())))
        for owner, usd in filter(None, pool.map(read, [store for found in regions for store in found])):
            totals.setdefault(owner, []).append(usd)
    if problems:
        warn(f"Spending leaves out {len(problems)} of the regions and clusters. {problems[0]}")
    return sorted((Spend(owner, len(usd), sum(usd)) for owner, usd in totals.items()), key=lambda row: -row.spent_usd)
