"""JupyterLab and TensorBoard on a node."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from gpuherd.agent.containers import engines
from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.records import GpuShare, Recipe, Secrets
from gpuherd.agent.protocol.replies import ServiceRecord
from gpuherd.agent.runner.services import FIRST_FOLDER

from ..cluster.nodes import Nodes
from ..jobs import secret_values
from ..jobs.submit import as_scheduled
from ..jobs.upload import send_package
from ..workload.definition import Workload
from ..workload.package import Package, pack
from ..workload.scan import Tree
from ..workload.sweep import needs

_NOTHING = Tree(Path(), manifest.Manifest(manifest.pack([])))


def start_jupyter(cluster: Nodes, node: str, workload: Workload | None) -> ServiceRecord:
    """The port and token of a server in the workload's environment, or in the node's own."""
    workload = workload and as_scheduled(
        replace(workload, vars={**workload.vars, FIRST_FOLDER: workload.name}), cluster
    )
    package = (
        pack(workload, sink=cluster.sink, profile=cluster.stack.aws_profile)
        if workload
        else Package("host", _NOTHING, {"kind": "host", "name": "the node's own Python", "torch": False}, {})
    )
    # RAPIDS comes with JupyterLab, and nothing can be added to an image.
    extra: Recipe = {} if package.environment["kind"] in ("rapids", *engines.KINDS) else {"extra": ["jupyterlab"]}
    name = f"jupyter-{package.checkout}"
    return _start(cluster, node, replace(package, checkout=name, environment=package.environment | extra), workload)


def start_tensorboard(cluster: Nodes, node: str) -> ServiceRecord:
    recipe: Recipe = {"kind": "pip", "name": "TensorBoard", "lines": ["tensorboard"], "torch": False}
    return _start(cluster, node, Package("tensorboard", _NOTHING, recipe, {}), Workload("", Path(), gpus=0))


def _start(cluster: Nodes, node: str, package: Package, workload: Workload | None) -> ServiceRecord:
    name, workload = package.checkout, workload or Workload("", Path())
    workload, secrets = secret_values.separated(replace(workload, run=""))
    cluster.wake([node])
    link = cluster.link(node)
    if record := link.agent().service(name):
        cluster.sink.say(f"It is already running on {node}, in the environment that it started with. --stop ends it.")
        return record
    send_package(package, cluster, [node])
    request = package.build_request()
    private = Secrets(secrets=secrets, addresses=package.addresses, vars=workload.vars)
    request["asks"] = {"needs": needs(replace(workload, nodes=1), 1), "slurm_options": workload.slurm}
    with closing(cluster.sink.logs("")) as stream:
        return link.agent(stream.take).start_service(name, request, private, GpuShare(workload.gpus), workload.name)


def stop(cluster: Nodes, kind: str) -> int:
    return sum(cluster.each(lambda link: link.agent().stop_services(kind), cluster.running))
