"""End a cluster with nothing lost: let its job save, fetch what is not home yet, and destroy it."""

import json
import subprocess
from collections.abc import Callable

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.backends.aws.stack_state import origin_of
from gpuherd.core.pulumi_state import pulumi_environment, resources_in
from gpuherd.core.ssh import login

from ..cluster import spending
from ..cluster.nodes import Cluster
from ..cluster.stack import Stack
from ..jobs import find
from ..results import download, stored


def bring_home(cluster: Cluster, agree: Callable[[str], None]) -> None:
    """Raises if the nodes may hold something that is nowhere else. `agree` is asked before a job is ended."""
    _reach_unmirrored(cluster)
    known = find.records(cluster, trust_store=True)
    if busy := [job["id"] for job in find.unfinished(known)]:
        agree(f"Job {busy[0]} is running. Let it save, and end it?")
        cluster.sink.say(f"Giving {busy[0]} up to 60 seconds to save")
        find.cancel(cluster, busy, "interrupted", "The cluster was taken down with fab down.")
        known = find.records(cluster)
    own = [job for job in known if job["cluster"] == cluster.inventory.cluster]
    for job in own:
        if not download.is_fetched(job, cluster.stack.runs):
            cluster.sink.say(f"Fetched {download.fetch(cluster, job)}")
    for folder in download.fetch_workspace(cluster):
        cluster.sink.say(f"Fetched {folder}")
    if missing := [job["id"] for job in own if not download.is_fetched(job, cluster.stack.runs)]:
        raise HerdError(f"Not all of {', '.join(missing)} could be fetched.", "Run: fab start")
    for copy in stored.workspaces(cluster).values():
        node = cluster.live.get(copy.record["node"]) if copy.inventory is cluster.inventory else None
        if node and node.state == "stopped" and not copy.record["complete"]:
            raise HerdError(f"Not all notebooks of {node.node.name} were mirrored.", "Run: fab start")


def _reach_unmirrored(cluster: Cluster) -> None:
    """The store can speak for a node that does not answer, but only while that node's guard keeps it up to date."""
    if cluster.inventory.store:
        books = spending.read(cluster)
        entries = {name: books.latest(name) for name in cluster.running}
        behind = [
            name for name, entry in entries.items() if entry and entry.ledger.boot and not entry.heard(books.limits)
        ]
        cluster.each(lambda link: link.agent().records(), behind)


def destroy(stack: Stack) -> None:
    command = stack.command("--non-interactive", "destroy", "--yes", "--skip-preview", "--suppress-outputs")
    if origin := origin_of(resources_in(json.loads(stack.pulumi("stack", "export"))["deployment"])):
        from gpuherd.core.backends.aws.account import Account

        # EC2 forgets nodes that ended, and only a refresh takes that well. In another account it would drop them all.
        Account(origin.region, origin.profile).must_be(origin.account_id)
        command.append("--refresh")
    # Through us, Pulumi can use the password that was given for one of the user's hosts.
    environment = pulumi_environment() | login.if_answering()
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as pulumi:
        for line in pulumi.stdout or ():
            stack.sink.say(line.decode(errors="replace").rstrip())
    if pulumi.returncode:
        raise HerdError(
            "pulumi destroy failed, so the charges may go on.",
            f"Put right what it says above, and run: fab down{stack.flag}",
        )
