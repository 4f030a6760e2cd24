"""End a cluster with nothing lost: let its job save, fetch what is not home yet, destroy it, and ask the backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.advice import fab, pulumi
from gpuherd.agent.protocol.errors import HerdError, UsageError, explain
from gpuherd.agent.protocol.records import JobRecord, decode
from gpuherd.agent.protocol.store_records import Roster
from gpuherd.agent.store import objects
from gpuherd.agent.system import disk
from gpuherd.core.audit_findings import RESULTS
from gpuherd.core.backends import only_copies
from gpuherd.core.backends.interface import backend_for, backends_in
from gpuherd.core.errors import explained
from gpuherd.core.inventory import Inventory
from gpuherd.core.pulumi_state import Locked
from gpuherd.core.ssh import login

from ..cluster import locks, spending
from ..cluster.destroyed import Unknown, is_destroyed, last_known, open_cluster, remaining
from ..cluster.nodes import Nodes
from ..cluster.stack import NoCluster, Stack
from ..cluster.up import PulumiUpdates
from ..jobs import find
from ..results import download, receiver, retention, stored
from . import audit, home_files, live_stacks

Agree = Callable[[str], None]
"""Is given a question, and raises `CalledOff` for no."""


class CalledOff(HerdError):
    pass


def take_down(
    stack: Stack, agree: Agree, force: bool = False, agree_to_force: Agree | None = None
) -> tuple[audit.Audit, str | None]:
    """Returns what is left in the account, and the cluster's region.

    With `force`, only a live lock stops it, or `agree_to_force`, which is asked if something may be lost.
    """
    cluster = _find(stack, agree, force)
    stack = cluster.stack if cluster else stack
    with explained(stack.given):  # It may have been found in another stack than the selected one.
        return _take_down(stack, cluster, agree, force, agree_to_force)


def _take_down(
    stack: Stack, cluster: Nodes | None, agree: Agree, force: bool, agree_to_force: Agree | None
) -> tuple[audit.Audit, str | None]:
    inventory = cluster.inventory if cluster else None
    has_left = False
    if cluster:
        gone = is_destroyed(cluster)
        unfetched: list[HerdError] = []
        at_home: list[str] = []
        with _unless_forced(stack, force, "" if gone else "The cluster is still up. ", unfetched), cluster:
            has_left = bring_home(cluster, agree)
            with suppress(HerdError):
                at_home = home_files.at_risk(cluster)
        ask = agree_to_force if force else agree
        if ask and (at_home or unfetched) and not (gone or cluster.inventory.is_borrowed):
            question = f"The nodes of {_title(cluster)} may hold the only copy of some files. Destroy them?"
            ask("\n".join([*at_home, question]))
    held: set[str] = set()
    with suppress(HerdError):
        held = live_stacks.held_by(stack) if force else held
    failures: list[HerdError] = []
    with _unless_forced(stack, force, "", failures):
        destroy(stack, checked=force or not has_left)
    backend = inventory.backend if inventory else _backend_of(stack)
    done = audit.audit(stack, backend, results=False)
    if force and _delete_directly(stack, done, held, inventory):
        done = audit.audit(stack, backend, results=False)
    _confirm(stack, inventory, bool(failures))
    return done, inventory.region if inventory else None


def _title(cluster: Nodes) -> str:
    """The stack by its name, unless Pulumi cannot tell that any more."""
    with suppress(HerdError):
        return f"the stack {cluster.stack.name}"
    return f"the cluster {cluster.inventory.cluster}"


@contextmanager
def _unless_forced(stack: Stack, force: bool, state: str, failures: list[HerdError] | None = None) -> Iterator[None]:
    """Not even a fault of our own may keep the user from ending the bill."""
    try:
        yield
    except (CalledOff, Locked):
        raise
    except Exception as raised:
        known = isinstance(raised, HerdError | OSError)
        error = explain(raised) if isinstance(raised, HerdError | OSError) else HerdError(f"{raised!r}.")
        if isinstance(raised, OSError) and error.code == "disk-full":
            error = HerdError("This machine's disk is full.", "Free some space and try again.")
        if not force:
            anyway = f"To destroy it all the same: {fab('down', force=True)}"
            raise UsageError(state + error.cause, f"{error.remedy}\n{anyway}".strip()) from (None if known else raised)
        stack.sink.warn(error.cause)
        if failures is not None:
            failures.append(error)


def _find(stack: Stack, agree: Agree, force: bool) -> Nodes | None:
    """None if there is no trace of one. An `up` that failed may still have left something."""
    with suppress(HerdError, OSError):
        stack.forget_outputs()
        locks.clear_dead(stack.folder, stack.given)
    with _unless_forced(stack, force, ""):
        try:
            return open_cluster(stack)
        except NoCluster:
            return None
    if not (known := last_known(stack)):
        return None
    if not stack.given:
        agree(f"This machine last brought up {known.inventory.cluster}, in the stack {known.stack}. Take it down?")
    stack = replace(stack, given=stack.given or known.stack)
    with suppress(Exception):
        return Nodes(stack)
    return Nodes(stack, known.inventory)


def _backend_of(stack: Stack) -> str:
    """The backend that the config names. Empty if it cannot be read."""
    with suppress(HerdError):
        return stack.spec().backend
    return ""


def _delete_directly(stack: Stack, done: audit.Audit, held: set[str], inventory: Inventory | None) -> bool:
    """What Pulumi could not delete, or never knew of. A cluster that another stack holds by now is left to it."""
    left = [
        each
        for each, verdict in done.judged
        if each.delete and each.kind != RESULTS and verdict != "colleague"
        if each.cluster in held or (inventory and each.cluster == inventory.cluster and verdict != "live")
    ]
    if left:
        stack.sink.say("Pulumi has left these, so they are deleted without it:")
        audit.delete(left, lambda _: None, stack.sink)
    return bool(left)


def _confirm(stack: Stack, inventory: Inventory | None, pulumi_failed: bool) -> None:
    if inventory is None or inventory.is_borrowed:
        if pulumi_failed:
            raise Unknown(
                "Pulumi could not destroy the stack, and whether it has nodes is unknown.",
                f"If the project has several stacks, name one with --stack. To search for nodes: {fab('audit')}",
            )
        return
    if names := remaining(backend_for(inventory)):
        raise HerdError(
            f"The cluster {inventory.cluster} is still there, and the charges go on: {', '.join(names)}.",
            f"See which stack holds it with: {fab('audit')}\nIf none does, run: {fab('down', force=True)}",
        )
    stack.sink.say(f"The cluster {inventory.cluster} is destroyed.")
    if pulumi_failed:
        stack.sink.warn(f"Pulumi's state may still list it. To start afresh: {pulumi('stack', 'rm', force=True)}")


def bring_home(cluster: Nodes, agree: Agree) -> bool:
    """Fetch all that the cluster holds. Returns whether `leave` has kept some back, which the store then has to have.

    Raises if the nodes may hold something that is nowhere else. `agree` is asked before a job is ended.
    """
    doubts: list[HerdError] = []

    @contextmanager
    def going_on() -> Iterator[None]:
        try:
            yield
        except HerdError as error:
            doubts.append(error)

    known = find.records(cluster, trust_store=True)
    if busy := [job["id"] for job in find.unfinished(known)]:
        several = f"{len(busy):,} jobs are running or queued. Let them save, and end them?"
        question = several if busy[1:] else f"Job {busy[0]} is running. Let it save, and end it?"
        others = find.other_owners(find.unfinished(known))
        agree(f"The cluster is in use by {others}. {question}" if others else question)
        cluster.sink.say(f"Giving {find.in_short(busy)} up to 60 seconds to save")
        cluster.attempt(lambda link: link.agent().pause(), cluster.running)
        with going_on():
            find.cancel(cluster, busy, "interrupted", "The cluster was taken down with `fab down`.")
        known = find.records(cluster)
    own = [job for job in known if job["cluster"] == cluster.inventory.cluster and job["nodes"]]
    for job in own:
        if job["state"] == "queued":  # It has been resumed, and what it has made so far is final.
            job["ended"] = job["queued"]
        with going_on():
            if not _is_home(cluster, job):
                cluster.sink.say(f"Fetched {download.fetch(cluster, job)}")
                if not download.is_fetched(job, cluster.stack.runs):
                    raise HerdError(f"Not all of {job['id']} could be fetched.", f"Run: {fab('start')}")
    with going_on():
        for folder in download.fetch_workspace(cluster, strict=True):
            cluster.sink.say(f"Fetched {folder}")
    with going_on():
        _check_nothing_is_unheard_of(cluster, {job["id"] for job in known})
    if doubts:
        raise HerdError("\n".join(dict.fromkeys(each.cause for each in doubts[:10])), doubts[0].remedy)
    if cluster.stack.runs.exists():  # It is about to be the only copy.
        disk.sync_all(cluster.stack.runs)
    retention.let_expire(cluster, own)
    return any(download.left_behind(job, cluster.stack.runs)["files"] for job in own)


def _is_home(cluster: Nodes, job: JobRecord) -> bool:
    """What the first release fetched was never compared with the node's list, so it is now, if the node runs."""
    folders = (download.node_folder(job, name, cluster.stack.runs) for name in job["nodes"] if name in cluster.running)
    unchecked = (receiver.all_there(folder) is None for folder in folders)
    return download.is_fetched(job, cluster.stack.runs) and not any(unchecked) and "by_hand" not in job


def _check_nothing_is_unheard_of(cluster: Nodes, known: set[str]) -> None:
    """The store can speak for a node that does not answer, but only as far as that node's guard kept it up to date."""
    store, start = cluster.backend.store(), f"Run: {fab('start')}"
    names = [name for name, found in cluster.live.items() if found.has_disk]
    if store is None:
        return
    answers = cluster.attempt(lambda link: link.agent().records(), names)
    for name, answer in zip(names, answers, strict=True):
        if not isinstance(answer, HerdError):
            listed = [job["id"] for job in answer if job["attempts"]]
        elif not _is_mirrored(cluster, name):
            raise answer if name in cluster.running else HerdError(f"{name} may hold what was never mirrored.", start)
        else:
            listed = _roster(cluster, store, name)
            for copy in stored.workspaces(cluster).values():
                own = copy.inventory is cluster.inventory and (copy.damage or copy.record["node"] == name)
                if own and not copy.record["complete"]:
                    raise HerdError(f"Not all notebooks of {name} were mirrored.", start)
        if unheard := [job for job in listed if job not in known and not _was_fetched(cluster, job)]:
            raise HerdError(f"{name} holds {', '.join(unheard[:5])}, of which there is no other record.", start)


def _roster(cluster: Nodes, store: objects.Store, name: str) -> list[str]:
    """The jobs on a node's disk. A guard that has never run has written none."""
    if roster := objects.read(store, store_keys.roster(name)):
        return decode(Roster, roster).get("jobs", [])
    entry = spending.read(cluster).latest(name)
    if entry and entry.ledger.boot:
        raise HerdError(f"The store has no list of the jobs on {name}.", f"Run: {fab('start')}")
    return []


def _is_mirrored(cluster: Nodes, name: str) -> bool:
    """Whether its guard is at work, or had the time to finish. A node that never got as far has run no job."""
    books = spending.read(cluster)
    if (entry := books.latest(name)) is None:
        return books.limits.platform.leased and not books.limits.leased  # Then no ledger is opened for it.
    if not entry.ledger.boot:
        return True
    if entry.ledger.running:
        return name in cluster.running and entry.heard(books.limits)
    return entry.ledger.cause != "lost"


def _was_fetched(cluster: Nodes, job: str) -> bool:
    """For one that has since expired from the store."""
    record = disk.read_json(cluster.stack.runs / job / "job.json")
    return "attempts" in record and download.is_fetched(decode(JobRecord, record), cluster.stack.runs)


def destroy(stack: Stack, checked: bool) -> None:
    """Unless `checked`, a node is kept if the store lacks any of its files."""
    resources = stack.resources()
    options = [option for kind in backends_in(resources) for option in kind.destroy_options(resources)]
    # Through us, Pulumi can use the password that was given for one of the user's hosts.
    if PulumiUpdates(stack).run(
        ["destroy", *options], login.if_answering() | {only_copies.CHECKED: "1" if checked else ""}
    ):
        raise HerdError(
            "`pulumi destroy` failed, so the charges may go on.",
            f"Put right what it says above, and run: {fab('down')}",
        )
