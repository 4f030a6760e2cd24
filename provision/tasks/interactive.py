"""Tasks for working on the nodes by hand."""

import os
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, NoReturn

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import HerdError, UsageError

from .connecting import open_nodes, stack_named
from .decorator import task
from .questions import agreed, ask
from .views import console

if TYPE_CHECKING:
    from ..cluster.nodes import Nodes

_NODE = "The node (default node0)."
_PORT = "The port on this machine (default: the usual one if it is free)."
_STOP = "End the server on the nodes."


@task(
    bare="job",
    node="The node (default node0, or the job's first).",
    job="In this job's folder and environment. With no id: the running job, else the latest.",
)
def ssh(node: str = "", stack: str = "", job: str | bool = "") -> None:
    """Open a shell on a node."""
    with open_nodes(stack) as cluster:
        open_shell(cluster, node and cluster.known(node), job)


def open_shell(cluster: "Nodes", name: str, job: str | bool = "") -> NoReturn:
    from ..interactive.shell import job_shell_command, shell_command
    from ..jobs.find import pick, records

    if job:
        cluster.wake([name or "node0"])
        found = pick(records(cluster), job if isinstance(job, str) else "")
        command = job_shell_command(cluster, found, name or [*found["nodes"], "node0"][0], sys.stdin.isatty())
    else:
        command = shell_command(cluster, name or "node0", sys.stdin.isatty())
    cluster.refresh()
    os.execv(command[0], command)


@task(
    alone=True,
    command="A bash command, quoted as one word.",
    node="Only these nodes, like node1 or node0,node2 (default: all).",
)
def run(command: str, node: str = "", stack: str = "") -> int:
    """Run a command on the nodes, outside the job queue."""
    from ..interactive import shell

    with open_nodes(stack) as cluster:
        return shell.run(
            cluster, command, [*dict.fromkeys(map(cluster.known, node.split(",")))] if node else cluster.names
        )


@task()
def ssh_config(stack: str = "") -> None:
    """Print SSH config with which ssh, scp and VS Code reach the nodes by name."""
    from gpuherd.core.ssh import saved_config
    from gpuherd.core.ssh.route import ssh_quote

    from ..interactive import shell

    with open_nodes(stack) as cluster:
        text = shell.ssh_config(cluster)
        saved = saved_config.save(cluster.stack.project, cluster.inventory.cluster.rpartition("-")[0], text)
    print(text, end="")
    console.say(f"\nSaved. Make this the first line of ~/.ssh/config:\n  Include {ssh_quote(saved)}")
    console.say(f"When a node's address has changed, run this again: {fab('ssh-config')}")


@task(
    workload="Use this workload's environment, variables and inputs, and keep its files in step.",
    node=_NODE,
    port=_PORT,
    stop=_STOP,
)
def jupyter(workload: str = "", node: str = "node0", port: int = 0, stop: bool = False, stack: str = "") -> None:
    """Start JupyterLab on a node, and open a tunnel to it."""
    from ..interactive import notebooks, tunnel
    from ..interactive.sync import Sync
    from ..results import download
    from ..workload.definition import load

    loaded = load(workload, to_run=False, sink=stack_named(stack).sink) if workload else None
    with open_nodes(stack) as cluster:
        node = cluster.known(node)
        sync = Sync(cluster, node, loaded) if loaded else None
        try:
            if stop:
                console.say("Stopped" if notebooks.stop(cluster, "jupyter") else "JupyterLab was not running")
                if sync:
                    sync.at_the_end()
            else:
                here = tunnel.listen(port, 8888)
                if sync:
                    cluster.wake([node])
                    sync.once()
                server = notebooks.start_jupyter(cluster, node, loaded)
                address = f"{tunnel.address_of(here)}lab?token={server['token']}"
                with sync.running() if sync else nullcontext():
                    tunnel.keep_open(cluster, node, here, server, lambda: _announce("JupyterLab", address))
        except KeyboardInterrupt:
            console.say(f"\nJupyterLab goes on. End it with: {fab('jupyter', stop=True)}")
        try:
            for folder in download.fetch_workspace(cluster):
                console.say(f"Notebooks: {folder}")
        except HerdError as error:
            console.warn(f"The notebooks were not fetched. {error}")


@task(node=_NODE, port=_PORT, stop=_STOP)
def tensorboard(node: str = "node0", port: int = 0, stop: bool = False, stack: str = "") -> None:
    """Start TensorBoard for all jobs on a node, and open a tunnel to it."""
    from ..interactive import notebooks, tunnel

    with open_nodes(stack) as cluster:
        if stop:
            console.say("Stopped" if notebooks.stop(cluster, "tensorboard") else "TensorBoard was not running")
            return
        node, here = cluster.known(node), tunnel.listen(port, 6006)
        server = notebooks.start_tensorboard(cluster, node)
        address = f"{tunnel.address_of(here)}{server['token']}/"
        tunnel.keep_open(cluster, node, here, server, lambda: _announce("TensorBoard", address))


@task(port="The server's port on the node. Here it gets the same one if that is free.", node=_NODE)
def tunnel(port: str, node: str = "node0", stack: str = "") -> None:
    """Open a tunnel to a server on a node, such as one that a job has started."""
    from ..interactive import tunnel

    if not (port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
        raise UsageError(f"{port!r} is no port.", f"Give a number from 1 to 65535, like: {fab('tunnel', 7860)}")
    with open_nodes(stack) as cluster:
        node, here = cluster.known(node), tunnel.listen(0, int(port))
        address = tunnel.address_of(here)
        tunnel.keep_open(cluster, node, here, {"port": int(port)}, lambda: _announce(f"Port {port} of {node}", address))


def _announce(name: str, address: str) -> None:
    console.say(f"{name} is at this address. Ctrl-C closes the tunnel.")
    print(address, flush=True)


@task(
    cache="Empty CACHE_DIR as well.",
    unfetched="Also delete results that are not in ./runs, after asking.",
    yes="With --unfetched: do not ask.",
)
def clean(cache: bool = False, unfetched: bool = False, stack: str = "", yes: bool = False) -> None:
    """Free the nodes' disks of environments, uploads and fetched results."""
    from ..operations.clean import clean as clean_nodes

    with open_nodes(stack) as cluster:
        console.show("\n".join(clean_nodes(cluster, cache, unfetched, agreed if yes else ask)))


@task(notify="Send a test message to the stack's notify hook.")
def doctor(json: bool = False, stack: str = "", notify: bool = False) -> int:
    """Check this machine, the stack, the AWS account and each node."""
    from dataclasses import asdict

    from ..operations.doctor import examine

    checks = []
    for check in examine(stack_named(stack), notify):
        checks.append(check)
        if not json:
            console.print_checks([check])
    if json:
        console.print_json([asdict(check) | {"remedy": console.aimed(check.remedy)} for check in checks])
    return int(any(check.status == "fail" for check in checks))
