"""Work on nodes outside a job: build an environment, run a command, open a shell."""

import os
import shlex
from contextlib import closing

from gpuherd.agent.jobs.by_hand import SHELL_SUFFIX
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import JobError
from gpuherd.agent.protocol.records import GpuShare, JobRecord, Secrets
from gpuherd.core.ssh.link import Link, settings, ssh_command
from gpuherd.core.ssh.route import Route, ssh_quote

from ..cluster.nodes import Nodes
from ..jobs.submit import as_scheduled, machines_of, nodes_for
from ..jobs.upload import send_package
from ..workload.definition import Workload
from ..workload.package import pack

# What another name for one of the user's hosts needs in order to reach it the same way.
_WAY_THERE = {"hostname", "user", "port", "proxyjump", "proxycommand", "identitiesonly", "hostkeyalias"}
_PATHS = {"identityfile", "certificatefile", "identityagent"}


def bootstrap(cluster: Nodes, workload: Workload) -> None:
    workload = as_scheduled(workload, cluster)
    names, package = nodes_for(workload, cluster), pack(workload, with_inputs=False, sink=cluster.sink)
    cluster.wake(names)
    send_package(package, cluster, names)
    private: Secrets = {"secrets": {name: os.environ[name] for name in workload.secrets if name in os.environ}}

    def build(link: Link) -> None:
        share = GpuShare.of(workload.gpus, machines_of(cluster, names), names.index(link.name))
        with closing(cluster.sink.logs(link.name if len(names) > 1 else "")) as stream:
            link.agent(stream.take).build(package.build_request(), private, share)

    cluster.each(build, names)


def run(cluster: Nodes, script: str, names: list[str]) -> int:
    """Run a script on these nodes, and return the first exit status that is not zero."""

    def on_node(link: Link) -> int:
        variables = {"NODE_RANK": str(cluster.names.index(link.name)), "NUM_NODES": str(len(cluster.names))}
        with closing(cluster.sink.logs(link.name if len(names) > 1 else "")) as stream:
            return link.agent(stream.take).command(script, variables)

    return next(filter(None, cluster.each(on_node, names)), 0)


def proven_route(link: Link) -> Route:
    """Where a route has two ways to log in, the one that works."""
    if link.route.first_try:
        link.agent().service("none")
    return link.route


def shell_command(cluster: Nodes, name: str, terminal: bool) -> list[str]:
    route = proven_route(cluster.link(name))
    start = [] if route.own_config else ['cd; exec "$SHELL" -l']
    return [*ssh_command(route, RequestTTY="yes" if terminal else "no"), *start]


def job_shell_command(cluster: Nodes, job: JobRecord, name: str, terminal: bool) -> list[str]:
    """The ssh command for a shell in a job.

    In a running job's own folder. For any other job one is laid out, with its code and what it wrote.
    """
    from ..jobs import queue

    if not job["nodes"]:
        raise JobError(f"Job {job['id']} has not started.", f"See: {fab('jobs')}")
    cluster.wake([name])
    link, plan = cluster.link(name), None
    if name not in job["nodes"] or not link.agent().holds(job["id"]):
        raise JobError(
            f"Job {job['id']} is not on {name}.", f"Get its files with: {fab('fetch', code=True, job=job['id'])}"
        )
    if job["phase"] not in ("running", "stopping"):
        request = link.agent().request(job["id"])
        request["checkout"] += SHELL_SUFFIX
        secrets = {key: os.environ[key] for key in job["secrets"] if key in os.environ}
        private = Secrets(secrets=secrets, addresses=queue.addresses(cluster, job, request))
        here = [each for each in job["nodes"] if each in cluster.names]
        share = GpuShare.of(job["gpus_asked"], machines_of(cluster, here), here.index(name))
        with closing(cluster.sink.logs("")) as stream:
            plan = link.agent(stream.take).build(request, private, share)
    if job["secrets"]:
        cluster.sink.say(
            f"Only the job's own processes get its secrets, so this shell lacks {', '.join(job['secrets'])}."
        )
    opener = link.agent().shell(job["id"], plan)
    ssh = ssh_command(link.route, RequestTTY="yes" if terminal else "no", RemoteCommand="none", **link.kept)
    return [*ssh, shlex.quote(opener)]


def ssh_config(cluster: Nodes) -> str:
    """Each running node under its name, and under one with the stack's in front for when there are several."""
    prefix, blocks = cluster.inventory.cluster.rpartition("-")[0], []
    for name in cluster.running or cluster.names:
        route = proven_route(cluster.link(name))
        if route.own_config:
            known = settings(route)
            lines = [(key, value) for key, value in known if key in _WAY_THERE or key == "userknownhostsfile"]
            lines += [(key, ssh_quote(value)) for key, value in known if key in _PATHS]
        else:
            lines = [
                ("HostName", route.destination),
                *(item for item in route.options.items() if item[0] != "BatchMode"),
            ]
        blocks.append(f"Host {name} {prefix}-{name}\n" + "".join(f"    {key} {value}\n" for key, value in lines))
    return "\n".join(blocks)
