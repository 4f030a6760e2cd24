"""The client's side of the queue of concurrent jobs: what fits, putting jobs in, and having it go on."""

import os
from collections.abc import Collection, Iterable
from contextlib import closing
from pathlib import Path

from gpuherd.agent.protocol import booking
from gpuherd.agent.protocol.batches import Batch
from gpuherd.agent.protocol.booking import NodeSize, Wish
from gpuherd.agent.protocol.errors import HerdError, JobError
from gpuherd.agent.protocol.records import Contact, JobDescription, JobRecord, JobRequest, Needs, Secrets, decode
from gpuherd.agent.protocol.replies import LogFrame
from gpuherd.core.ssh.link import Link
from gpuherd.core.units import format_size

from ..cluster import spending
from ..cluster.nodes import Cluster
from . import find


def describe(needs: Needs) -> str:
    asked = needs["gpus"]
    named = {"one": "1 GPU if there are any", "all": "all GPUs", "0": "no GPU", "1": "1 GPU"}
    share = f"{asked} of a GPU" if isinstance(asked, float) else f"{asked} GPUs"
    parts = [f"GPUs {asked}" if isinstance(asked, list) else named.get(str(asked), share)]
    parts.append(f"{needs['cpus']:g} core{'s' * (needs['cpus'] != 1)}")
    parts += [format_size(needs["memory"])] if needs["memory"] else []
    return ", ".join(parts) + (f" on each of {needs['nodes']} nodes" if needs["nodes"] > 1 else "")


def check_fit(cluster: Cluster, needs: Needs, count: int = 1, pinned: Iterable[str] = ()) -> None:
    """Refuse jobs that could never start, and say how many of them run at a time."""

    def size(link: Link) -> NodeSize | None:
        told = link.agent().size(cluster.backend.machine(cluster.live[link.name].node), needs["gpus"] != 0)
        return told and NodeSize(*told)

    sizes = {name: each for name, each in zip(cluster.names, cluster.each(size, cluster.names), strict=True) if each}
    if not sizes:
        return

    def at_a_time(asked: Needs) -> int:
        return len(booking.decide(sizes, [], (Wish(str(n), asked, list(pinned)) for n in range(min(count, 1000)))))

    if not (together := at_a_time(needs)):
        machines = {each.machine: each for each in sizes.values()}
        kinds = {f"{len(e.cards)} GPUs, {e.cores} cores and {format_size(e.memory)}" for e in machines.values()}
        has = " or ".join(sorted(kinds)).removeprefix("0 GPUs, " if needs["gpus"] == 0 else "")
        shared = ", which its nodes share" if len(machines) < len(sizes) else ""
        raise JobError(
            f"The job can never start: it needs {describe(needs)}.",
            f"What fits on a machine of this cluster is {has}{shared}. Lower `gpus`, `cpus`, `memory` or `nodes`.",
            "too-large",
        )
    if count > 1:
        cluster.sink.say(f"{count:,} jobs, {together} at a time; each takes {describe(needs)}")
        takes_cards = needs["gpus"] != 0 and any(each.cards for each in sizes.values())
        if takes_cards and (more := at_a_time({**needs, "cpus": 0})) > together:
            cluster.sink.warn(f"The GPUs have room for {more}, but the cores do not. Lower `cpus` in workload.yaml.")
    if isinstance(needs["gpus"], float):
        cluster.say_once("Shares of a GPU are booked, not enforced: a job can take memory from its neighbours.")


def add(cluster: Cluster, batch: Batch, private: Secrets) -> None:
    """Queue a batch whose files are on the first node."""
    with closing(cluster.sink.logs("")) as stream:  # A login node may have to build the environment first.
        scheduler = cluster.link(cluster.names[0]).agent(stream.take).enqueue(batch, private, cluster.running)
    _attend(cluster, scheduler)


def go_on(cluster: Cluster, release: Collection[str] = ()) -> None:
    """Have waiting jobs start again, with their secrets from this environment.

    The sweeps whose ids are in `release` are held no longer.
    """
    first, cluster.woken = cluster.names[0], False
    if not (waiting := cluster.link(first).agent().waiting()):
        return
    spending.check_guarded(cluster, cluster.running)
    private = {name: found for name, request in waiting.items() if (found := _private(cluster, request))}
    released = [name for name, request in waiting.items() if request["about"].get("sweep") in release]
    address = cluster.node(first).private_address
    _attend(cluster, cluster.link(first).agent().go_on(address, cluster.running, private, released))
    cluster.say_once("The queue goes on. See: fab jobs" + cluster.stack.flag)


def _private(cluster: Cluster, request: JobRequest) -> Secrets | None:
    about = request["about"]
    try:
        return Secrets(secrets=secrets_from_environment(about["secrets"]), addresses=addresses(cluster, about, request))
    except HerdError as error:
        label = about.get("name") or about["id"]
        cluster.warn_once(f"{label} goes on waiting. {error}\nThen run: fab resume --all{cluster.stack.flag}")
        return None


def secrets_from_environment(names: list[str] | tuple[str, ...]) -> dict[str, str]:
    for name in names:
        if not os.environ.get(name):
            raise JobError(f"The job needs the secret {name}, which is not set here.", f"Run: export {name}=...")
    return {name: os.environ[name] for name in names}


def addresses(cluster: Cluster, job: JobDescription, request: JobRequest) -> dict[str, dict[str, str]]:
    """The addresses of a job's downloads, signed anew, since they are never stored."""
    from ..workload import inputs

    names = [name for name, source in request["inputs"].items() if source["kind"] == "download"]
    source, profile = Path(job["source"]), cluster.stack.aws_profile
    return {name: inputs.resolve(name, job["inputs"][name], source, cluster.sink, profile).addresses for name in names}


def _attend(cluster: Cluster, scheduler: Contact) -> None:
    hook = {"notify": cluster.stack.hook()} if cluster.inventory.sends_hook else {}

    def attend(link: Link) -> None:
        node, limits = cluster.node(link.name), cluster.backend.limits_to_send(cluster.names.index(link.name))
        link.agent().attend(
            {"node": link.name, "machine": cluster.backend.machine(node), "address": node.private_address},
            scheduler,
            limits and limits | hook,
        )

    for answer in cluster.attempt(attend, cluster.running if scheduler else ()):
        if isinstance(answer, HerdError):
            cluster.sink.warn(f"{answer.cause} It takes no jobs until: fab start{cluster.stack.flag}")


def started(cluster: Cluster, job: JobDescription, wait: bool) -> JobRecord:
    """A job's record, in which a concurrent one has its nodes if it has started. With `wait`, once it is not due."""
    record = decode(JobRecord, {"state": "queued", **job})
    if "needs" not in job or record["state"] != "queued":
        return record

    def say_queued(frame: LogFrame, _: bytes) -> None:
        cluster.sink.say(
            f"{frame['record']['reason']} {frame['record']['remedy']}".strip() or "Queued until there is room for it"
        )

    try:
        found = cluster.link(cluster.names[0]).agent(say_queued).await_start(job["id"], wait)
    except HerdError:
        cluster.refresh()
        if cluster.names[0] in cluster.running:
            raise
        found = None
    return found or find.pick(find.records(cluster, ids=[job["id"]]), job["id"])
