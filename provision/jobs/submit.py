"""Turn a workload into queued jobs: send its files to the first node, and add them to the queue there."""

import os
import time
from dataclasses import replace

from gpuherd.agent.protocol.advice import reconfigure
from gpuherd.agent.protocol.batches import Member
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import JobDescription, Needs, Scheduling, Secrets, is_concurrent
from gpuherd.core.ssh.link import Link

from ..cluster import spending
from ..cluster.destroyed import remember
from ..cluster.nodes import Nodes
from ..workload import slurm_lines, sweep
from ..workload.definition import Workload, arguments_of, checkout_name
from . import find, pipeline, queue, secret_values


def nodes_for(workload: Workload, cluster: Nodes) -> list[str]:
    if workload.nodes == "all":
        return cluster.names
    if workload.nodes > len(cluster.first(workload.nodes)):
        raise JobError(
            f"{workload.name} asks for {workload.nodes} nodes; the cluster has {len(cluster.names)}.",
            f"Lower `nodes` in workload.yaml, or run: {reconfigure('nodes', workload.nodes)}",
        )
    return cluster.names[: workload.nodes]


def needs_of(workload: Workload, cluster: Nodes) -> Needs:
    """What each of a workload's jobs takes. One that is not concurrent takes the whole cluster."""
    count = len(nodes_for(workload, cluster))
    if workload.concurrent:
        return sweep.needs(workload, len(cluster.names))
    return Needs(nodes=count, gpus=workload.gpus, cpus=0, memory=0, whole=True)


def as_scheduled(workload: Workload, cluster: Nodes) -> Workload:
    """Where the cluster has a scheduler of its own, every job is concurrent."""
    if workload.batch_script:
        from .batch_scripts import fitted

        workload = fitted(workload, workload.batch_script, cluster)
    if not (usual := cluster.backend.allots()):
        return workload
    nodes = 1 if workload.concurrent and "nodes" not in workload.stated else workload.nodes
    return replace(
        with_software_of(cluster, workload),
        concurrent=True,
        nodes=usual if nodes == "all" else nodes,
        stated=workload.stated | {"nodes"},
    )


def with_software_of(cluster: Nodes, workload: Workload) -> Workload:
    """Under a cluster's own scheduler a job starts from the user's login.

    A script that works with sbatch finds its software there, so nothing is built for it unless that is asked for.
    """
    if not cluster.backend.allots():
        return workload
    if workload.batch_script and not workload.environment:
        workload = replace(workload, environment="host")
    return replace(workload, login=workload.login or "login" not in workload.stated)


def new_id(now: float) -> str:
    """A new job id, which sorts by time."""
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime(now)) + f"{int(now % 1 * 256):02x}{os.urandom(1).hex()}"


def submit(cluster: Nodes, workload: Workload) -> JobDescription:
    """Queue a job, and return what is known about it."""
    return submit_all(cluster, workload)[0]


def submit_all(cluster: Nodes, workload: Workload, wait_next: bool = False) -> list[JobDescription]:
    """Queue a job, or each of a sweep's. `wait_next` says that the job is about to be followed and fetched."""
    if not workload.batch_script:
        slurm_lines.check_ordinary(workload, on_slurm=bool(cluster.backend.allots()))
    workload, secrets = secret_values.separated(as_scheduled(workload, cluster))
    needs, runs = needs_of(workload, cluster), sweep.runs(workload)
    args = arguments_of(workload)
    names = queue.nodes_for(cluster, needs)
    elsewhere = None
    if any(place.startswith("job:") for place in workload.inputs.values()):
        cluster.wake(cluster.names)  # The store's word on a job may be old.
        workload, elsewhere = pipeline.with_full_ids(cluster, workload)
    if set(names) <= set(cluster.running):  # The agents start while the rest is imported and the folder is read.
        cluster.each(Link.open, names)
        queue.expect_deploy(cluster, checkout_name(workload))
    from ..workload import inputs, provenance, recipes
    from ..workload.package import pack
    from .ahead import first_requests
    from .upload import send_package

    package = pack(workload, sink=cluster.sink, profile=cluster.stack.aws_profile)
    cluster.sink.say(recipes.describe(workload, package.environment))
    cluster.wake(names)
    pipeline.stage(cluster, package.build_request()["inputs"], elsewhere=elsewhere)
    queue.check_fit(cluster, needs, len(runs), manifest=package.code.entries.packed)
    now = time.time()
    about: JobDescription = {
        "id": new_id(now),
        "owner": find.owner(),
        "workload": workload.name,
        "source": str(workload.folder),
        "command": workload.run,
        "environment": package.environment["name"],
        "vars": workload.vars,
        "args": args,
        "inputs": {name: inputs.public(place) for name, place in workload.inputs.items()},
        "secrets": list(secrets),
        "nodes": [],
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
        **Scheduling(needs=needs),
    }
    members = [Member(id=about["id"], vars={})]
    if workload.sweep:
        width = len(str(len(runs)))
        members = [Member(id=f"{about['id']}-{number:0{width}}", vars=each) for number, each in enumerate(runs, 1)]
        about["sweep"], about["name"] = members[0]["id"], workload.job_name or f"sweep-{about['id'][-4:]}"
    if workload.sample_seed is not None:
        about["sample_seed"] = workload.sample_seed
    if workload.slurm:
        about["slurm_options"] = workload.slurm
    if workload.stop_early:
        about["stop_early"] = workload.stop_early
    send_package(package, cluster, names[:1])  # The others get their files from the first.
    batch = queue.batch_of(cluster, package.request(about), members)
    then = first_requests(cluster, about) if wait_next and not workload.sweep else []
    return queue.add(cluster, [queue.NewBatch(batch, Secrets(secrets=secrets, addresses=package.addresses))], then=then)


def machines_of(cluster: Nodes, names: list[str]) -> list[str]:
    return [cluster.backend.machine(cluster.live[name].node) for name in names]


def announce(cluster: Nodes, job: JobDescription, count: int = 1) -> None:
    """Tell the sink of a job that has been queued, or of so many like it, and of how long the budget lasts."""
    if count > 1:
        cluster.sink.say(f"Queued {count:,} jobs" + (f" named {job['name']}" if job.get("name") else ""))
        if "sample_seed" in job:
            cluster.sink.say(f"To draw the same values again, add: --sample-seed {job['sample_seed']}")
    elif "batch_script" in job:
        cluster.sink.say(f"Job {job['id']}: the batch script {job['batch_script']['file']}")
    elif is_concurrent(job):
        cluster.sink.say(f"Job {job['id']}: {job['workload']}, with {queue.describe(job['needs'])}")
    else:
        nodes = cluster.names[0] if job["needs"]["nodes"] == 1 else f"{job['needs']['nodes']} nodes"
        cluster.sink.say(f"Job {job['id']}: {job['workload']} on {nodes}")
    remember(cluster)
    spending.announce(cluster, job)
