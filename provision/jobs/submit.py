"""Turn a workload into queued jobs: send its files, then start their supervisors or add them to the queue."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace

from gpuherd.agent.protocol import batches
from gpuherd.agent.protocol.batches import Batch, Member
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import Attempt, Concurrent, Contact, JobDescription, JobRequest, Secrets
from gpuherd.core.ssh.link import Link

from ..cluster import spending
from ..cluster.destroyed import remember
from ..cluster.nodes import Cluster
from ..workload import launchers, sweep
from ..workload.definition import Workload
from . import pipeline, queue
from .queue import secrets_from_environment as secrets_from_environment


def nodes_for(workload: Workload, cluster: Cluster) -> list[str]:
    if workload.nodes == "all":
        return cluster.names
    if workload.nodes > len(cluster.first(workload.nodes)):
        raise JobError(
            f"{workload.name} asks for {workload.nodes} nodes; the cluster has {len(cluster.names)}.",
            f"Lower `nodes` in workload.yaml, or run: pulumi config set nodes {workload.nodes} && pulumi up",
        )
    return cluster.names[: workload.nodes]


def as_scheduled(workload: Workload, cluster: Cluster) -> Workload:
    """Where the cluster has a scheduler of its own, every job is concurrent, and starts from the user's login."""
    if not (usual := cluster.backend.allots()):
        return workload
    nodes = 1 if workload.concurrent and "nodes" not in workload.stated else workload.nodes
    return replace(
        workload,
        concurrent=True,
        nodes=usual if nodes == "all" else nodes,
        stated=workload.stated | {"nodes"},
        login=workload.login or "login" not in workload.stated,
    )


def new_id(now: float) -> str:
    """A new job id, which sorts by time."""
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime(now)) + f"{int(now % 1 * 256):02x}{os.urandom(1).hex()}"


def submit(cluster: Cluster, workload: Workload) -> JobDescription:
    """Queue a job, and return what is known about it."""
    return submit_all(cluster, workload)[0]


def submit_all(cluster: Cluster, workload: Workload) -> list[JobDescription]:
    """Queue a job, or each of a sweep's."""
    workload = as_scheduled(workload, cluster)
    names = nodes_for(workload, cluster)
    needs, runs = sweep.needs(workload, len(cluster.names)), sweep.runs(workload)
    launchers.check(workload, needs["nodes"] if workload.concurrent else len(names), cluster.sink)
    names = cluster.names if workload.concurrent else names
    secrets = secrets_from_environment(workload.secrets)
    if any(place.startswith("job:") for place in workload.inputs.values()):
        cluster.wake(names)  # The store's word on a job may be old.
        workload = pipeline.with_full_ids(cluster, workload)
    if set(names) <= set(cluster.running):
        cluster.each(Link.expect_job, names)  # The agents start while the rest is imported and the folder is read.
    from ..workload import inputs, provenance, recipes
    from ..workload.package import pack
    from .upload import send_package

    package = pack(workload, sink=cluster.sink, profile=cluster.stack.aws_profile)
    cluster.sink.say(recipes.describe(workload, package.environment))
    cluster.wake(names)
    if workload.concurrent:
        queue.check_fit(cluster, needs, len(runs))
    now = time.time()
    about: JobDescription = {
        "id": new_id(now),
        "workload": workload.name,
        "source": str(workload.folder),
        "command": workload.run,
        "environment": package.environment["name"],
        "vars": workload.vars,
        "inputs": {name: inputs.public(place) for name, place in workload.inputs.items()},
        "secrets": list(secrets),
        "nodes": names,
        "gpus_asked": workload.gpus,
        "timeout": workload.timeout,
        "hang_timeout": workload.hang_timeout,
        "retries": workload.retries,
        "submitted": now,
        "cluster": cluster.inventory.cluster,
        "backend": cluster.inventory.backend,
        "hourly_usd": 0,
        **provenance.describe(workload, package),
        **cluster.backend.hardware(),
        **(Concurrent(needs=needs) if workload.concurrent else Concurrent()),
    }
    members = [Member(id=about["id"], vars={})]
    if workload.concurrent:
        about["nodes"], names = [], names[:1]  # The others get their files from the first.
    if workload.sweep:
        width = len(str(len(runs)))
        members = [Member(id=f"{about['id']}-{number:0{width}}", vars=each) for number, each in enumerate(runs, 1)]
        about["sweep"], about["name"] = members[0]["id"], workload.job_name or f"sweep-{about['id'][-4:]}"
    if workload.slurm:
        about["slurm_options"] = workload.slurm
    if workload.stop_early:
        about["stop_early"] = workload.stop_early
    pipeline.stage(cluster, names[0], package.build_request()["inputs"], workload.concurrent)
    send_package(package, cluster, names)
    request, private = package.request(about), Secrets(secrets=secrets, addresses=package.addresses)
    if workload.concurrent:
        return enqueue_batch(cluster, request, private, members)
    return [enqueue(cluster, request, private)]


def machines_of(cluster: Cluster, names: list[str]) -> list[str]:
    return [cluster.backend.machine(cluster.live[name].node) for name in names]


def enqueue(cluster: Cluster, request: JobRequest, private: Secrets) -> JobDescription:
    """Start the supervisors of a job whose files are on its nodes: first the leader, then the rest.

    A concurrent job is added to the queue instead.
    """
    if "needs" in request["about"]:
        return enqueue_batch(cluster, request, private, [Member(id=request["about"]["id"], vars={})])[0]
    inventory, backend, names = cluster.inventory, cluster.backend, request["about"]["nodes"]
    request = _for_cluster(cluster, request, names)
    hook = {"notify": cluster.stack.hook()} if inventory.sends_hook else {}

    def start(link: Link, contact: Contact) -> Contact:
        rank = names.index(link.name)
        limits = backend.limits_to_send(rank)
        return link.agent().submit({**request, "rank": rank}, {**private, "contact": contact}, limits and limits | hook)

    contact = start(cluster.link(names[0]), {})
    cluster.each(lambda link: start(link, contact), names[1:])
    return request["about"]


def enqueue_batch(
    cluster: Cluster, request: JobRequest, private: Secrets, members: list[Member], attempts: Sequence[Attempt] = ()
) -> list[JobDescription]:
    """Queue concurrent jobs that differ from `request` only in their ids and values."""
    request = _for_cluster(cluster, request, cluster.running)
    request["about"].update({"hourly_usd": cluster.inventory.hourly_usd / len(cluster.names), "queued": time.time()})
    request["about"].pop("node_share", None)
    request.pop("cards", None)
    request.pop("lane", None)
    batch = Batch(version=batches.VERSION, request=request, jobs=members, attempts=list(attempts))
    queue.add(cluster, batch, private)
    return [batches.request_of(batch, member)["about"] for member in members]


def _for_cluster(cluster: Cluster, request: JobRequest, names: list[str]) -> JobRequest:
    """The request with what depends on the cluster, since a job can be resumed on another."""
    inventory, backend = cluster.inventory, cluster.backend
    about: JobDescription = {
        **request["about"],
        "cluster": inventory.cluster,
        "backend": inventory.backend,
        "hourly_usd": inventory.hourly_usd * len(names) / len(inventory.nodes),
        **backend.hardware(),
    }
    spending.check_guarded(cluster, names)
    if cluster.woken:  # The jobs that have waited since the stop go first.
        queue.go_on(cluster)
    address, machines = cluster.node(names[0]).private_address, machines_of(cluster, names)
    return {**request, "about": about, "address": address, "defaults": backend.job_variables(), "machines": machines}


def announce(cluster: Cluster, job: JobDescription, count: int = 1) -> None:
    """Tell the sink of a job that has been queued, or of so many like it, and of how long the budget lasts."""
    if count > 1:
        cluster.sink.say(f"Queued {count:,} jobs" + (f" named {job['name']}" if job.get("name") else ""))
    elif "needs" in job:
        cluster.sink.say(f"Job {job['id']}: {job['workload']}, with {queue.describe(job['needs'])}")
    else:
        nodes = job["nodes"][0] if len(job["nodes"]) == 1 else f"{len(job['nodes'])} nodes"
        cluster.sink.say(f"Job {job['id']}: {job['workload']} on {nodes}")
    remember(cluster)
    spending.announce(cluster, job)
