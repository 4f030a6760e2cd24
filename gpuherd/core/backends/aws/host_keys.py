"""Trade keys with a node through the store, so that no connection is ever taken on trust."""

import hashlib
import json
import time
from collections.abc import Callable
from datetime import datetime

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import NodeError, VersionError
from gpuherd.agent.protocol.records import decode
from gpuherd.agent.protocol.store_records import BootRecord
from gpuherd.core.backends.aws.account import Account, ignoring
from gpuherd.core.backends.aws.bucket import split_address
from gpuherd.core.backends.aws.inventory import AwsFacts
from gpuherd.core.backends.interface import Progress
from gpuherd.core.home import home_folder
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.ssh.keys import client_public_key
from gpuherd.core.units import format_duration

BOOT_SECONDS = 1200
_POLL_SECONDS = 2
_REMINDER_SECONDS = 30


def verified_host_key(
    account: Account,
    inventory: Inventory,
    node: Node,
    launched: datetime,
    progress: Progress,
    check: Callable[[], None] = lambda: None,
) -> str:
    """Wait until the node has finished the boot that began at `launched` and admits this machine's key.

    `check` is called now and then, and raises if the wait is in vain.
    """
    name, prefix = split_address(str(inventory.store))
    bucket = {"Bucket": name, "ExpectedBucketOwner": AwsFacts.of(inventory).account_id}
    own_key, offered = client_public_key(), False
    began, said, reminder = time.monotonic(), "", 0.0
    while True:
        record = _boot_record(account, bucket, f"{prefix}/{store_keys.boot_record(node.id)}", launched)
        admitted = own_key in record.get("admitted", ())
        if admitted and record["stage"] == "ready":
            break
        if not (admitted or offered):
            key = f"{prefix}/{store_keys.KEYS}{hashlib.sha256(own_key.encode()).hexdigest()[:16]}.pub"
            offered = bool(account.call("s3", "put_object", **bucket, Key=key, Body=own_key.encode()))
        stage = record.get("stage", "the system")
        awaited = "it to admit this machine's key" if stage == "ready" else f"{stage} to start"
        waited = time.monotonic() - began
        if waited > BOOT_SECONDS and stage != "saved jobs":  # That is a download, to which the node sets the limit.
            raise NodeError(
                f"{node.name} is not ready after {format_duration(waited)} of waiting for {awaited}.",
                f"Read its console: aws ec2 get-console-output --latest --region {account.region} "
                f"--instance-id {node.id} --output text",
            )
        if awaited != said or waited >= reminder:
            if said:
                check()
            said, reminder = awaited, waited + _REMINDER_SECONDS
            progress(f"{node.name}: waiting for {awaited} ({format_duration(waited)})")
        time.sleep(_POLL_SECONDS)
    if record["driver_problem"]:
        progress(f"{node.name}: the GPU driver did not come up: {record['driver_problem']}")
    return _unchanged(node, record["host_key"])


def _boot_record(account: Account, bucket: dict[str, str], key: str, launched: datetime) -> BootRecord:
    """A node's boot record. Empty until the node has written one since `launched`. Both times are from AWS's clocks."""
    with ignoring("NoSuchKey"):
        reply = account.call("s3", "get_object", **bucket, Key=key)
        record = decode(BootRecord, json.load(reply["Body"]))
        if record["version"] > store_keys.VERSION:
            raise VersionError("A newer gpuherd made this cluster.", "Upgrade gpuherd.")
        if reply["LastModified"] >= launched.replace(microsecond=0):
            return record
    return {}


def _unchanged(node: Node, host_key: str) -> str:
    pin = home_folder("known_hosts") / node.id
    if pin.exists() and pin.read_text().split()[1:] != host_key.split():
        raise NodeError(
            f"The host key of {node.name} ({node.id}) is not the one it had before.",
            f"If you changed it yourself, delete {pin}. Otherwise destroy the cluster.",
        )
    return host_key
