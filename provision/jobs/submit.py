"""Turn a workload into a queued job: send its files, then start a supervisor on each node."""

import os
import time

from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import Contact, JobDescription, JobRequest, Secrets
from gpuherd.core.ssh.link import Link

from ..cluster import spending
from ..cluster.destroyed import remember
from ..cluster.nodes import Cluster
from ..workload import launchers
from ..workload.definition import Workload
from . import pipeline


def secrets_from_environment(names: list[str] | tuple[str, ...]) -> dict[str, str]:
    for name in names:
        if not os.environ.get(name):
            raise JobError(f"The job needs the secret {name}, which is not set here.", f"Run: export {name}=...")
    return {name: os.environ[name] for name in names}


def nodes_for(workload: Workload, cluster: Cluster) -> list[str]:
    if workload.nodes == "all":
        return cluster.names
    if workload.nodes > len(cluster.names):
        raise JobError(
            f"{workload.name} asks for {workload.nodes} nodes; the cluster has {len(cluster.names)}.",
            f"Lower `nodes` in workload.yaml, or run: pulumi config set nodes {workload.nodes} && pulumi up",
        )
    return cluster.names[: workload.nodes]


def new_id(now: float) -> str:
    """A new job id, which sorts by time."""
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime(now)) + f"{int(now % 1 * 256):02x}{os.urandom(1).hex()}"


def submit(cluster: Cluster, workload: Workload) -> JobDescription:
    """Queue a job, and return what is known about it."""
    names = nodes_for(workload, cluster)
    launchers.check(workload, len(names), cluster.sink)
    secrets = secrets_from_environment(workload.secrets)
    if any(place.startswith("job:") for place in workload.inputs.values()):
        cluster.wake(names)  # The store's word on a job may be old.
        workload = pipeline.with_full_ids(cluster, workload)
    if set(names) <= set(cluster.running):
        cluster.each(Link.open, names)  # The agents start while the rest is imported and the folder is read.
    from ..workload import inputs, provenance, recipes
    from ..workload.package import pack
    from .upload import send_package

    package = pack(workload, sink=cluster.sink, profile=cluster.stack.aws_profile)
    cluster.sink.say(recipes.describe(workload, package.environment))
    cluster.wake(names)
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
    }
    pipeline.stage(cluster, names[0], package.build_request()["inputs"])
    send_package(package, cluster, names)
    return enqueue(cluster, package.request(about), {"secrets": secrets, "addresses": package.addresses})


def machines_of(cluster: Cluster, names: list[str]) -> list[str]:
    return [cluster.backend.machine(cluster.live[name].node) for name in names]


def enqueue(cluster: Cluster, request: JobRequest, private: Secrets) -> JobDescription:
    """Start the supervisors of a job whose files are on its nodes: first the leader, then the rest.

    What depends on the cluster is filled in here, since a job can be resumed on another.
    """
    inventory, backend, names = cluster.inventory, cluster.backend, request["about"]["nodes"]
    about: JobDescription = {
        **request["about"],
        "cluster": inventory.cluster,
        "backend": inventory.backend,
        "hourly_usd": inventory.hourly_usd * len(names) / len(inventory.nodes),
        **backend.hardware(),
    }
    spending.check_guarded(cluster, names)
    address, machines = cluster.node(names[0]).private_address, machines_of(cluster, names)
    request = {**request, "about": about, "address": address, "defaults": backend.job_variables(), "machines": machines}

    hook = {"notify": cluster.stack.hook()} if inventory.sends_hook else {}

    def start(link: Link, contact: Contact) -> Contact:
        rank = names.index(link.name)
        limits = backend.limits_to_send(rank)
        return link.agent().submit({**request, "rank": rank}, {**private, "contact": contact}, limits and limits | hook)

    contact = start(cluster.link(names[0]), {})
    cluster.each(lambda link: start(link, contact), names[1:])
    return about


def announce(cluster: Cluster, job: JobDescription) -> None:
    """Tell the sink of a job that has been queued, and of how long the budget lasts."""
    nodes = job["nodes"][0] if len(job["nodes"]) == 1 else f"{len(job['nodes'])} nodes"
    cluster.sink.say(f"Job {job['id']}: {job['workload']} on {nodes}")
    remember(cluster)
    spending.announce(cluster, job)
