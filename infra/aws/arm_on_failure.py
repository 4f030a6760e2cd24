"""Sets the stop schedules of the nodes that a failed `pulumi up` leaves running.

At a failure Pulumi lets the creations under way finish, and then kills the program before it can see to those nodes.
So this is a process of its own, which wakes when the program dies. It shares the program's output, and Pulumi waits
for that to close.
"""

import logging
import subprocess
import sys
from collections.abc import Callable

from gpuherd.agent.guard.ledgers import read_limits
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.backends.aws import stop_schedule, tags
from gpuherd.core.backends.aws.account import Account
from gpuherd.core.backends.aws.bucket import split_address
from gpuherd.core.backends.aws.instances import describe_instances
from gpuherd.core.backends.aws.s3_store import Objects


def stand_by(account: Account, store: str) -> Callable[[], object]:
    """Returns the function that calls it off."""
    # As a script, since importing this package would load Pulumi.
    program = [sys.executable, "-P", __file__, store, account.region, account.profile or ""]
    waiter = subprocess.Popen(
        ["sh", "-c", 'read -r _ || exec "$@"', "sh", *program], stdin=subprocess.PIPE, start_new_session=True
    )
    return lambda: waiter.communicate(b"\n")


def _arm(address: str, region: str, profile: str) -> None:
    account = Account(region, profile or None)
    store = Objects(account, address, account.identity.account_id)
    wanted = {f"tag:{tags.CLUSTER}": [split_address(address)[1]], "instance-state-name": ["pending", "running"]}
    if nodes := {tags.tags_of(each)[tags.NODE]: each["InstanceId"] for each in describe_instances(account, {**wanted})}:
        stop_schedule.arm(store, read_limits(store), nodes, logging.warning, started=False)


if __name__ == "__main__":
    try:
        _arm(*sys.argv[1:])
    except HerdError as error:
        logging.warning("Nodes that did start may have no stop schedule until their guards are up. %s", error)
