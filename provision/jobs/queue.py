"""The client's side of the queue: what fits, putting jobs in, and having it go on."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from gpuherd.agent.protocol import batches
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.batches import Admission, Batch, Enqueuing, Member, Seat
from gpuherd.agent.protocol.errors import GpuError, HerdError, JobError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.protocol.records import (
    JobDescription,
    JobRecord,
    JobRequest,
    Needs,
    Outcome,
    Secrets,
    decode,
    has_started,
    upgraded,
)
from gpuherd.agent.protocol.replies import LogFrame
from gpuherd.agent.protocol.store_records import Hook
from gpuherd.agent.queue import booking
from gpuherd.agent.queue.booking import NodeSize, Wish
from gpuherd.core.ssh.link import Link
from gpuherd.core.units import format_size

from ..cluster import spending
from ..cluster.nodes import Nodes
from . import find, secret_values


class NewBatch(NamedTuple):
    """A batch whose files are on the first node, and what goes with it but is never stored."""

    batch: Batch
    private: Secrets


def describe(needs: Needs) -> str:
    asked = needs["gpus"]
    named = {"one": "1 GPU if there are any", "all": "all GPUs", "0": "no GPU", "1": "1 GPU"}
    share = f"{asked} of a GPU" if isinstance(asked, float) else f"{asked} GPUs"
    parts = [f"GPUs {asked}" if isinstance(asked, list) else named.get(str(asked), share)]
    if not needs.get("whole"):
        parts.append(f"{needs['cpus']:g} core{'s' * (needs['cpus'] != 1)}")
    if needs["memory"]:
        parts.append(format_size(needs["memory"]))
    return ", ".join(parts) + (f" on each of {needs['nodes']} nodes" if needs["nodes"] > 1 else "")


def nodes_for(cluster: Nodes, needs: Needs, pinned: Sequence[str] = ()) -> list[str]:
    """The nodes that a job could run on, and the one that has the queue."""
    if not needs.get("whole"):
        return cluster.names
    return [name for rank, name in enumerate(cluster.names) if rank < needs["nodes"] or name in pinned]


def expect_deploy(cluster: Nodes, checkout: str) -> None:
    """Have the first node get ready for jobs of the workload with that folder, and do not wait for it."""
    first = cluster.link(cluster.names[0])
    first.hint({"do": "expect_deploy", "seat": _seat(cluster, first.name), "checkout": checkout})


def check_fit(cluster: Nodes, needs: Needs, count: int = 1, pinned: Sequence[str] = (), manifest: bytes = b"") -> None:
    """Refuse jobs that could never start, and say how many of them run at a time.

    `manifest` is that of the tree which is sent to the first node next. Its offer then shares this round trip.
    """
    from gpuherd.core.ssh.agent_client import ahead

    def size(link: Link) -> NodeSize | None:
        offer = [ahead(lambda agent: agent.offer())] if manifest and link.name == names[0] else []
        agent = link.agent(payload=manifest if offer else b"", then=offer)
        told = agent.size(cluster.backend.machine(cluster.live[link.name].node), needs["gpus"] != 0)
        return told and NodeSize(*told)

    names = nodes_for(cluster, needs, pinned)
    sizes = {name: each for name, each in zip(names, cluster.each(size, names), strict=True) if each}
    if not sizes:
        return

    def at_a_time(asked: Needs) -> int:
        return len(booking.decide(sizes, [], (Wish(str(n), asked, pinned) for n in range(min(count, 1000)))))

    if not (together := at_a_time(needs)):
        raise _never_fits(needs, sizes)
    if count > 1:
        cluster.sink.say(f"{count:,} jobs, {together} at a time; each takes {describe(needs)}")
        takes_cards = needs["gpus"] != 0 and any(each.cards for each in sizes.values())
        if takes_cards and (more := at_a_time({**needs, "cpus": 0})) > together:
            cluster.sink.warn(f"The GPUs have room for {more}, but the cores do not. Lower `cpus` in workload.yaml.")
    if isinstance(needs["gpus"], float):
        cluster.say_once("Shares of a GPU are booked, not enforced: a job can take memory from its neighbours.")


def _never_fits(needs: Needs, sizes: dict[str, NodeSize]) -> HerdError:
    for name, size in sizes.items():
        if size.fault:
            return GpuError(f"{name}: {size.fault[0]}", size.fault[1])
    machines = {each.machine: each for each in sizes.values()}
    kinds = {f"{len(each.cards)} GPUs, {each.cores} cores and {format_size(each.memory)}" for each in machines.values()}
    has = " or ".join(sorted(kinds)).removeprefix("0 GPUs, " if needs["gpus"] == 0 else "")
    shared = ", which its nodes share" if len(machines) < len(sizes) else ""
    return JobError(
        f"The job can never start: it needs {describe(needs)}.",
        f"What fits on a machine of this cluster is {has}{shared}. Lower `gpus`, `cpus`, `memory` or `nodes`.",
        "too-large",
    )


def batch_of(cluster: Nodes, request: JobRequest, members: list[Member]) -> Batch:
    """Jobs that differ from `request` only in their ids and values, with what depends on the cluster."""
    inventory, backend = cluster.inventory, cluster.backend
    if "batch_script" in request["about"]:  # It may come from another backend.
        from .batch_scripts import check_tasks

        check_tasks(request["about"]["batch_script"], cluster)
    turns = [member["follows"]["queued"] + 0.001 for member in members if "follows" in member]
    about: JobDescription = {
        **upgraded(request["about"]),
        "cluster": inventory.cluster,
        "backend": inventory.backend,
        "hourly_usd": inventory.hourly_usd / len(inventory.nodes),
        "queued": max([time.time(), *turns]),  # A job's turns are in order, whatever the clients' clocks say.
        **backend.hardware(),
    }
    about.pop("node_share", None)
    if not inventory.guarded.spot and about.get("spot"):  # It has run on another cluster.
        about["spot"] = False
    request = {**request, "about": about, "rank": 0, "address": "", "defaults": backend.job_variables(), "machines": []}
    request.pop("cards", None)
    request.pop("allotted_cores", None)
    request.pop("lane", None)
    request.pop("booking", None)
    request.pop("seconds_run", None)
    return Batch(version=batches.VERSION, request=request, jobs=members)


def add(
    cluster: Nodes, new: Sequence[NewBatch], go_on: bool = False, then: Sequence[Message] = ()
) -> list[JobDescription]:
    """Queue these batches in one request, and return the jobs that the queue has taken.

    With `go_on`, or if the cluster has just been started, the jobs that wait get their secrets from this environment.
    `then` are the requests that the first node will get next.
    """
    first = cluster.link(cluster.names[0])
    waiting = first.agent().unfinished() if go_on or cluster.woken else {}
    cluster.woken = False
    if not new and not waiting:
        return []
    abouts = [each.batch["request"]["about"] for each in new]
    usable = {name for about in abouts for name in nodes_for(cluster, about["needs"], about["nodes"])}
    spending.check_guarded(cluster, [name for name in cluster.running if waiting or name in usable])
    hook = cluster.stack.hook() if cluster.inventory.sends_hook else None
    order = Enqueuing(
        batches=list(new),
        secrets={name: found for name, request in waiting.items() if (found := _private(cluster, request))},
        seat=_seat(cluster, first.name, hook),
        nodes=cluster.names,
        running=cluster.running,
    )
    with closing(cluster.sink.logs("")) as stream:  # A login node may have to build the environment first.
        admission = first.agent(stream.take, then=then).enqueue(order)
    refused = set(admission["refused"])
    taken = [
        batches.request_of(each.batch, member)["about"]
        for each in new
        for member in each.batch["jobs"]
        if member["id"] not in refused
    ]
    _attend(cluster, admission, taken, hook)
    if waiting:
        cluster.say_once(f"The queue goes on. See: {fab('jobs')}")
    return taken


def go_on(cluster: Nodes) -> None:
    """Have the jobs that wait start again."""
    add(cluster, [], go_on=True)


def _private(cluster: Nodes, request: JobRequest) -> Secrets | None:
    about = request["about"]
    if about["secrets"] and not find.is_own(about):  # One's own token is not for a colleague's job.
        return None
    try:
        secrets = secret_values.from_environment(about["secrets"])
        return Secrets(secrets=secrets, addresses=addresses(cluster, about, request))
    except HerdError as error:
        label = about.get("name") or about["id"]
        cluster.warn_once(f"{label} goes on waiting. {error}\nThen run: {fab('resume', all=True)}")
        return None


def addresses(cluster: Nodes, job: JobDescription, request: JobRequest) -> dict[str, dict[str, str]]:
    """The addresses of a job's downloads, signed anew, since they are never stored."""
    from ..workload import inputs

    names = [name for name, source in request["inputs"].items() if source["kind"] == "download"]
    source, profile = Path(job["source"]), cluster.stack.aws_profile
    return {name: inputs.resolve(name, job["inputs"][name], source, cluster.sink, profile).addresses for name in names}


def _seat(cluster: Nodes, name: str, hook: Hook | None = None) -> Seat:
    node, inventory = cluster.node(name), cluster.inventory
    limits = cluster.backend.limits_to_send(cluster.names.index(name))
    if limits and hook:
        limits |= {"notify": hook}
    can_have_peers = len(cluster.names) > 1 or inventory.store  # Through the store, a new node finds the queue.
    address = node.private_address if can_have_peers else ""
    return Seat(
        cluster=inventory.cluster, node=name, machine=cluster.backend.machine(node), address=address, limits=limits
    )


def _attend(cluster: Nodes, admission: Admission, taken: list[JobDescription], hook: Hook | None) -> None:
    """Have the nodes that the queue has use for take jobs. A job that cannot do without one that will not, ends."""
    names = admission["wanted"]
    seats = {name: _seat(cluster, name, hook) for name in names}
    answers = cluster.attempt(lambda link: link.agent().attend(seats[link.name], admission["scheduler"]), names)
    failures = {name: answer for name, answer in zip(names, answers, strict=True) if isinstance(answer, HerdError)}
    if not failures:
        return
    first = cluster.link(cluster.names[0]).agent()
    if not first.unfinished():  # The scheduler has left, since its work was done before they called.
        return
    waiting = [job for job in find.records(cluster, ids=[job["id"] for job in taken]) if job["state"] == "queued"]
    for name, failure in failures.items():
        if stranded := [job["id"] for job in waiting if _cannot_do_without(cluster, job, name)]:
            first.withdraw(
                stranded, Outcome("interrupted", None, failure.cause, failure.remedy, name, cause=failure.code)
            )
            raise failure
        cluster.sink.warn(f"{failure.cause} It takes no jobs until: {fab('start')}")


def _cannot_do_without(cluster: Nodes, job: JobDescription, node: str) -> bool:
    return node in booking.pinned_nodes(job) or job["needs"]["nodes"] == len(cluster.names)


def started(cluster: Nodes, job: JobDescription, wait: bool) -> JobRecord:
    """A job's record, which has its nodes if it has started. With `wait`, once it has started, ended or stalled."""
    record = decode(JobRecord, {"state": "queued", **job})
    if record["state"] != "queued" or not record.get("queued"):
        return record

    def say_queued(frame: LogFrame, _: bytes) -> None:
        waiting = frame["record"]
        cluster.sink.say(f"{waiting['reason']} {waiting['remedy']}".strip() or f"Queued behind {waiting.get('behind')}")

    try:
        found = cluster.link(cluster.names[0]).agent(say_queued).await_start(job["id"], wait)
    except HerdError:
        cluster.refresh()
        if cluster.names[0] in cluster.running:
            raise
        found = None
    if found and (has_started(found) or not batches.is_stalled(found)):
        return found
    return find.pick(find.records(cluster, ids=[job["id"]]), job["id"])
