"""What happens before Pulumi terminates an EC2 node: its jobs save, and its mirror is waited for."""

from contextlib import suppress

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.records import FINAL, Outcome
from gpuherd.core.backends import only_copies
from gpuherd.core.backends.aws.backend import AwsBackend
from gpuherd.core.backends.aws.mirrors import await_mirror
from gpuherd.core.backends.interface import Progress
from gpuherd.core.inventory import Inventory

_ENDED = Outcome("interrupted", reason="The node was about to be destroyed.", cause="requested")


def let_go(inventory: Inventory, progress: Progress) -> None:
    """Raises, with the node stopped, if it has the only copy of something. `inventory` has this one node."""
    backend = AwsBackend(inventory)
    (found,) = backend.live_nodes()
    if not found.has_disk or (backend.facts.auto_scaling and found.state == "stopping"):
        return
    node, store = found.node, backend.store()

    def lacking(running: bool) -> str:
        return only_copies.of_node(store, inventory.guarded, node.name, node.id, running)

    why = lacking(found.state == "running")
    if why and found.state == "running" and _end_jobs(backend, progress):
        why = await_mirror(store, inventory, found, progress)
    if backend.facts.spot:
        if why:
            raise only_copies.refusal(
                node.name, f"{why} A spot node's disk goes with it, so it runs on, and so do its charges."
            )
    elif why:  # Its guard ends the jobs and mirrors as it shuts down, which may be all that was needed.
        progress(f"Stopping {node.name}")
        backend.stop(progress)
        if why := lacking(False):
            raise only_copies.refusal(node.name, f"{why} It is stopped, so only its disk is charged for.")
    elif found.state == "running":  # Pulumi terminates none of the nodes if another is refused.
        with suppress(HerdError):
            backend.account.call("ec2", "stop_instances", InstanceIds=[node.id])


def _end_jobs(backend: AwsBackend, progress: Progress) -> bool:
    """Whether the node could be reached."""
    with suppress(HerdError), backend.link(backend.live_nodes()[0].node, progress, keep_for="") as link:
        link.agent().pause()
        if running := [job["id"] for job in link.agent().records() if job["state"] not in FINAL]:
            progress(f"Giving the jobs on {link.name} up to 60 seconds to save")
            link.agent().cancel(running, _ENDED)
        return True
    return False
