"""Find the results of a stack's destroyed clusters from the account alone, as on a machine that never used them."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gpuherd.agent.guard.ledgers import read_ledgers
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import objects
from gpuherd.core.backends.aws.account import Account
from gpuherd.core.backends.aws.bucket import bucket_arguments, store_address
from gpuherd.core.backends.aws.inventory import AwsFacts
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.backends.interface import PastCluster
from gpuherd.core.inventory import Inventory, Node, cluster_label


def find(account: Account, project: str, stack: str) -> list[PastCluster]:
    """The caller's own, in any region. A colleague may have a stack of the same name."""
    owner = {"owner": account.identity.owner, "stack": f"{project}/{stack}"}

    def in_region(region: Account) -> list[PastCluster]:
        found = []
        with suppress(HerdError):  # Most regions have no bucket.
            bucket = bucket_arguments(region)
            wanted = {"Prefix": f"{cluster_label(stack)}-", "Delimiter": "/"}
            for folder in region.pages("s3", "list_objects_v2", "CommonPrefixes", **bucket, **wanted):
                address = store_address(bucket["Bucket"], folder["Prefix"].rstrip("/"))
                store = Objects(region, address, bucket["ExpectedBucketOwner"])
                # The settings go with the cluster, so one that has them is still some stack's.
                if objects.read(store, store_keys.OWNER) == owner and not store.get(store_keys.SETTINGS):
                    found.append(_from_ledgers(region, store, address))
        return found

    regions = [account.in_region(name) for name in account.enabled_regions()]
    with ThreadPoolExecutor(32) as pool:
        return list(itertools.chain.from_iterable(pool.map(in_region, regions)))


def _from_ledgers(account: Account, store: Objects, address: str) -> PastCluster:
    """As much of the inventory as is needed to read the store. What the machines were is in each job's record."""
    entries = sorted(read_ledgers(store, strict=False).items(), key=lambda item: item[1].ledger.first)
    machines = {entry.ledger.node: store_keys.machine_of(key) for key, entry in entries} or {"node0": ""}
    facts = AwsFacts(
        account_id=account.identity.account_id,
        profile=account.profile,
        instance_type="",
        zone="",
        disk_gb=0,
        disk_hourly_usd=0,
        spot=False,
        efa=False,
        access="ssh",
        public=False,
        allow_from=[],
        follows_caller=False,
    )
    inventory = Inventory(
        backend="aws",
        hourly_usd=sum({entry.ledger.node: entry.ledger.hourly_usd for _, entry in entries}.values()),
        nodes=[
            Node(name=name, host="", port=22, user="", private_address="", id=id_) for name, id_ in machines.items()
        ],
        cluster=address.rpartition("/")[2],
        store=address,
        region=account.region,
        aws=facts.model_dump(),
    )
    return PastCluster(inventory, entries[0][1].ledger.first if entries else 0)
