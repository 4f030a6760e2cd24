"""JupyterLab and TensorBoard on a node, reached through a tunnel that mends itself."""

import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import NodeError, UsageError
from gpuherd.agent.protocol.records import GpuShare, Recipe, Secrets
from gpuherd.agent.protocol.replies import ServiceRecord
from gpuherd.core.ssh import login
from gpuherd.core.ssh.link import ssh_command

from ..cluster.nodes import Cluster
from ..jobs.submit import as_scheduled, secrets_from_environment
from ..jobs.upload import send_package
from ..workload.definition import Workload
from ..workload.package import Package, pack
from ..workload.scan import Tree
from ..workload.sweep import needs
from .shell import proven_route

_NOTHING = Tree(Path(), manifest.Manifest(manifest.pack([])))
_TUNNEL_UP = b"gpuherd-tunnel-up"


def start_jupyter(cluster: Cluster, node: str, workload: Workload | None) -> ServiceRecord:
    """The port and token of a server in the workload's environment, or in the node's own."""
    workload = workload and as_scheduled(workload, cluster)
    package = (
        pack(workload, sink=cluster.sink, profile=cluster.stack.aws_profile)
        if workload
        else Package("host", _NOTHING, {"kind": "host", "name": "the node's own Python", "torch": False}, {})
    )
    # RAPIDS comes with JupyterLab, and nothing can be added to an image.
    extra: Recipe = (
        {} if package.environment["kind"] in ("rapids", "docker", "dockerfile") else {"extra": ["jupyterlab"]}
    )
    name = f"jupyter-{package.checkout}"
    return _start(cluster, node, replace(package, checkout=name, environment=package.environment | extra), workload)


def start_tensorboard(cluster: Cluster, node: str) -> ServiceRecord:
    recipe: Recipe = {"kind": "pip", "name": "TensorBoard", "lines": ["tensorboard"], "torch": False}
    return _start(cluster, node, Package("tensorboard", _NOTHING, recipe, {}), Workload("", Path(), gpus=0))


def _start(cluster: Cluster, node: str, package: Package, workload: Workload | None) -> ServiceRecord:
    name, workload = package.checkout, workload or Workload("", Path())
    secrets = secrets_from_environment(workload.secrets)
    cluster.wake([node])
    link = cluster.link(node)
    if record := link.agent().service(name):
        cluster.sink.say(f"It is already running on {node}, with the files that it started with. --stop ends it.")
        return record
    send_package(package, cluster, [node])
    request = package.build_request()
    private = Secrets(secrets=secrets, addresses=package.addresses, vars=workload.vars)
    request["asks"] = {"needs": needs(replace(workload, nodes=1), 1), "slurm_options": workload.slurm}
    with closing(cluster.sink.logs("")) as stream:
        return link.agent(stream.take).start_service(name, request, private, GpuShare(workload.gpus), workload.name)


def stop(cluster: Cluster, kind: str) -> int:
    return sum(cluster.each(lambda link: link.agent().stop_services(kind), cluster.running))


def local_port(asked: int, usual: int) -> int:
    for port in (asked,) if asked else (usual, 0):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except (OSError, OverflowError):
                continue
            return int(probe.getsockname()[1])
    raise UsageError(f"Port {asked} is not free on this machine.", "Choose another with --port, or leave that out.")


def tunnel(
    cluster: Cluster, node: str, here: int, there: int, opened: Callable[[], object], host: str = "127.0.0.1"
) -> None:
    """Forward a port until interrupted, or until the node stops. `opened` is called the first time that it works."""
    state = "new"
    while True:
        route = proven_route(link := cluster.link(node))
        kept = link.kept if cluster.backend.allots() else {}  # A login node would ask for a second factor again.
        cluster.refresh()
        forward = {
            "LocalForward": f"127.0.0.1:{here} {host}:{there}",
            "ControlPath": "none",
            "RemoteCommand": "none",
            **kept,
        }
        # With `cat` at the far end the tunnel closes when we do, however we die.
        command = [*ssh_command(route, RequestTTY="no", **forward), f"echo {_TUNNEL_UP.decode()}; cat"]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=login.environment() if route.own_config else None,
            start_new_session=True,
        ) as ssh:
            try:
                line = b""
                for line in ssh.stdout or ():
                    if _TUNNEL_UP in line:
                        opened() if state == "new" else cluster.sink.say("The tunnel is back")
                        state = "open"
                    elif b"administratively prohibited" in line:
                        remedy = "Ask its administrator to set AllowTcpForwarding in sshd_config."
                        raise NodeError(f"{node} forbids tunnels, so its server cannot be reached.", remedy)
            finally:
                ssh.terminate()
                if kept:  # The port is the kept connection's.
                    subprocess.run([command[0], "-O", "cancel", *command[1:-1]], capture_output=True)
        if state == "new":
            raise UsageError(
                f"No tunnel to {node}: {line.decode(errors='replace').strip()}", f"Check with: {fab('doctor')}"
            )
        if state == "open":
            cluster.sink.say(f"The tunnel dropped; the server on {node} goes on. Trying again")
        state = "down"
        time.sleep(1)
