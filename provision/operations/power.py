"""Stop and start a cluster's nodes."""

from collections.abc import Callable

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import HerdError, JobError
from gpuherd.core.errors import explained
from gpuherd.core.units import HOURS_A_MONTH, format_usd

from ..cluster import spending
from ..cluster.nodes import Nodes
from ..jobs import find, queue
from . import home_files


def stop(cluster: Nodes, force: bool, agree: Callable[[str], None] = lambda question: None) -> None:
    """`agree` is asked before another's job is ended or a spot node's own files are lost, and raises for no."""
    forced, insisting = fab("stop", force=True), force
    cluster.backend.check_stoppable()
    if force and (others := _other_users(cluster)):
        agree(f"Jobs of {others} are running. Let them save, and stop the cluster?")
    loses_disks = cluster.inventory.guarded.spot and cluster.inventory.guarded.platform.rented
    if loses_disks:
        _ask_about_home_files(cluster, agree)
    try:
        busy = [job["id"] for job in find.unfinished(find.on_nodes(cluster))] if cluster.running else []
        if cluster.running and (force or not busy):  # Waiting jobs stay in the queue. One may just have left it.
            cluster.attempt(lambda link: link.agent().pause(), cluster.running)
            busy, force = [job["id"] for job in find.unfinished(find.on_nodes(cluster))], True
        if busy and force:
            cluster.sink.say(f"Giving {find.in_short(busy)} up to 60 seconds to save")
            find.cancel(cluster, busy, "interrupted", "The cluster was stopped with `fab stop`.")
    except HerdError as error:
        if not force:
            raise JobError(
                f"Cannot tell whether a job is running. {error.cause}", f"To stop anyway: {forced}"
            ) from None
        cluster.sink.warn(error.cause)
        busy = []
    if busy and not force:
        raise JobError(f"Job {busy[0]} is running, so nothing was stopped.", f"Wait for it, or run: {forced}")
    try:
        cluster.backend.await_store(cluster.sink.say)
    except HerdError as error:
        if not insisting:
            raise
        cluster.sink.warn(error.cause)
    cluster.backend.stop(cluster.sink.say)
    _report(cluster)
    if loses_disks:
        cluster.sink.say(f"The spot nodes are given back, and their results are in the store. To go on: {fab('start')}")
    elif cluster.inventory.guarded.platform.leased:
        books = spending.read(cluster, just_stopped=True)
        monthly = format_usd(books.limits.stopped_hourly_usd * HOURS_A_MONTH * len(cluster.names))
        cluster.sink.say(f"The disks go on costing {monthly} a month. To end that: {fab('down')}")
        for name in cluster.names:
            if seconds := books.deletion(name):
                cluster.sink.say(f"{name} {spending.deletion_notice(seconds)}.")


def _ask_about_home_files(cluster: Nodes, agree: Callable[[str], None]) -> None:
    try:
        at_home = home_files.at_risk(cluster)
    except HerdError:  # A cluster whose store does not answer can still be stopped.
        return
    if at_home:
        agree("\n".join([*at_home, "A spot node's disk is deleted when it stops. Stop the cluster?"]))


def _other_users(cluster: Nodes) -> str:
    try:
        return find.other_owners(find.unfinished(find.on_nodes(cluster))) if cluster.running else ""
    except HerdError:  # A node that does not answer can still be stopped.
        return ""


def start(cluster: Nodes) -> None:
    if len(cluster.running) < len(cluster.names):
        spending.check_start(cluster)
    cluster.backend.start(cluster.sink.say)
    _report(cluster)
    start_waiting_jobs(cluster)


def start_waiting_jobs(cluster: Nodes) -> None:
    try:
        with explained():
            queue.go_on(cluster)
    except HerdError as error:
        cluster.sink.warn(f"If jobs are waiting, they have not gone on. {error}")


def _report(cluster: Nodes) -> None:
    cluster.refresh()
    for name, found in cluster.live.items():
        cluster.sink.say(f"{name} is {found.state}" + (f" at {found.node.host}" if found.state == "running" else ""))
