"""The table of moved names, which keeps programs that were written against a release working.

Nothing is imported for it until an old name is used. Our own code uses none of them.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Below `gpuherd`: `module`, `module:name` or `module:Class.method`. A name with no row went with its module.
MOVED = {
    "agent.accountant": "agent.guard.ledgers",
    "agent.accountant:Accountant": "agent.guard.ledgers:LedgerWriter",
    "agent.accountant:Backstop": "agent.guard.ledgers:StopSchedule",
    "agent.accountant:Outlook": "agent.guard.ledgers:Forecast",
    "agent.activity": "agent.guard.activity",
    "agent.attended": "agent.runner.foreground",
    "agent.aws": "agent.store.aws_client",
    "agent.backstop": "agent.guard.stop_schedule",
    "agent.blobs": "agent.files.blobs",
    "agent.boot:Doorman": "agent.boot:BootReporter",
    "agent.budget": "agent.protocol.budget",
    "agent.builders": "agent.environments.builders",
    "agent.checkout": "agent.files.checkout",
    "agent.containers": "agent.environments.containers",
    "agent.cuda": "agent.environments.cuda",
    "agent.disk": "agent.system.disk",
    "agent.download": "agent.system.download",
    "agent.environments": "agent.environments.activation",
    "agent.events": "agent.telemetry.tensorboard",
    "agent.glance": "agent.telemetry.snapshot",
    "agent.glance:glance": "agent.telemetry.snapshot:take",
    "agent.gpus": "agent.system.gpus",
    "agent.guard": "agent.guard.loop",
    "agent.guard_host": "agent.guard.on_host",
    "agent.guard_local": "agent.guard.on_local",
    "agent.inputs": "agent.runner.inputs",
    "agent.jobs": "agent.jobs.job_folder",
    "agent.jobs:FINAL": "agent.protocol.records:FINAL",
    "agent.jobs:GRACE": "agent.protocol.records:GRACE",
    "agent.jobs:Job.at_front": "agent.jobs.queue:at_front",
    "agent.jobs:Outcome": "agent.protocol.records:Outcome",
    "agent.jobs:unfinished": "agent.jobs.queue:unfinished",
    "agent.keeper": "agent.system.process_runner",
    "agent.keeper:Keeper": "agent.system.process_runner:ProcessRunner",
    "agent.launch": "agent.runner.launch",
    "agent.layout": "agent.protocol.store_keys",
    "agent.layout:SHELVES": "agent.protocol.store_keys:FILE_SETS",
    "agent.layout:shelf": "agent.protocol.store_keys:file_set",
    "agent.local_node": "agent.system.local_node",
    "agent.manifest": "agent.protocol.manifest",
    "agent.mirror": "agent.store.mirror",
    "agent.processes": "agent.system.processes",
    "agent.readings": "agent.telemetry.readings",
    "agent.restore": "agent.store.restore",
    "agent.results": "agent.jobs.results",
    "agent.services": "agent.runner.services",
    "agent.shelf": "agent.store.file_set",
    "agent.shelf:Shelf": "agent.store.file_set:FileSet",
    "agent.stores": "agent.store.objects",
    "agent.supervisor": "agent.runner.supervisor",
    "agent.symptoms": "agent.jobs.failure_causes",
    "agent.symptoms:explain": "moved:_explain",
    "agent.team": "agent.runner.peers",
    "agent.team:Team": "agent.runner.peers:Peers",
    "agent.tears": "agent.store.partial_writes",
    "agent.telemetry": "agent.telemetry.sampler",
    "agent.tidy": "agent.cleanup",
    "agent.tools": "agent.environments.installers",
    "agent.tools:Tools": "agent.environments.installers:Installers",
    "agent.wire": "agent.protocol.frames",
    "agent.wire:DISK_FULL": "agent.protocol.errors:DISK_FULL",
    "agent.wire:Refusal": "agent.protocol.errors:HerdError",
    "agent.wire:explain": "agent.protocol.errors:explain",
    "core.agent_bundle": "core.ssh.agent_bundle",
    "core.aws": "core.backends.aws",
    "core.aws.account": "core.backends.aws.account",
    "core.aws.backend": "core.backends.aws.backend",
    "core.aws.backstop": "core.backends.aws.stop_schedule",
    "core.aws.bandwidth": "core.backends.aws.bandwidth",
    "core.aws.catalog": "core.aws_catalog",
    "core.aws.first_contact": "core.backends.aws.host_keys",
    "core.aws.images": "core.backends.aws.planning.images",
    "core.aws.instances": "core.backends.aws.instances",
    "core.aws.inventory": "core.backends.aws.inventory",
    "core.aws.launch": "provision.cluster.up",
    "core.aws.network": "core.backends.aws.network",
    "core.aws.objects": "core.backends.aws.s3_store",
    "core.aws.plan": "core.backends.aws.planning.plan",
    "core.aws.preflight": "core.backends.aws.planning.preflight",
    "core.aws.prices": "core.backends.aws.prices",
    "core.aws.quota": "core.backends.aws.planning.quota",
    "core.aws.quote": "core.backends.aws.planning.quote",
    "core.aws.state": "core.backends.aws.stack_state",
    "core.aws.state:resources_in": "core.pulumi_state:resources_in",
    "core.aws.store": "core.backends.aws.bucket",
    "core.aws.survey": "core.backends.aws.audit",
    "core.aws.tags": "core.backends.aws.tags",
    "core.backend": "core.backends.interface",
    "core.backend:FAST_CIPHER": "core.ssh.route:FAST_CIPHER",
    "core.backend:Route": "core.ssh.route:Route",
    "core.backend:pinned_route": "core.ssh.route:pinned_route",
    "core.backend:ssh_quote": "core.ssh.route:ssh_quote",
    "core.history:Known": "core.history:KnownCluster",
    "core.history:login": "core.pulumi_state:current_login",
    "core.hosts": "core.backends.hosts",
    "core.keys": "core.ssh.keys",
    "core.leftovers": "core.audit_findings",
    "core.link": "core.ssh.link",
    "core.local": "core.backends.local",
    "core.local.backend": "core.backends.local.backend",
    "core.local.node": "core.backends.local.node",
    "core.local.survey": "core.backends.local.audit",
    "core.login": "core.ssh.login",
    "provision.apps": "provision.interactive.notebooks",
    "provision.archive": "provision.results.stored",
    "provision.archive:Copy": "provision.results.stored:StoredCopy",
    "provision.archive:Destroyed": "provision.cluster.destroyed:Destroyed",
    "provision.archive:is_destroyed": "provision.cluster.destroyed:is_destroyed",
    "provision.archive:open_cluster": "provision.cluster.destroyed:open_cluster",
    "provision.archive:remember": "provision.cluster.destroyed:remember",
    "provision.audit": "provision.operations.audit",
    "provision.audit:show": "provision.tasks.views.audit:show",
    "provision.clean": "provision.operations.clean",
    "provision.cluster": "provision.cluster.nodes",
    "provision.cluster:Item": "provision.cluster.parallel:Item",
    "provision.cluster:all_or_raise": "provision.cluster.parallel:all_or_raise",
    "provision.cluster:side_by_side": "provision.cluster.parallel:side_by_side",
    "provision.console": "provision.tasks.views.console",
    "provision.console:Meter": "provision.progress:Meter",
    "provision.cost": "provision.operations.cost",
    "provision.cost:show": "provision.tasks.views.cost:show",
    "provision.digests": "provision.workload.digests",
    "provision.doctor": "provision.operations.doctor",
    "provision.down": "provision.operations.down",
    "provision.follow": "provision.jobs.follow",
    "provision.follow:LogPrinter": "provision.tasks.views.logs:LogPrinter",
    "provision.hands_on": "provision.interactive.shell",
    "provision.hands_on:shell": "provision.tasks.interactive:open_shell",
    "provision.inputs": "provision.workload.inputs",
    "provision.jobs": "provision.jobs.find",
    "provision.live_stacks": "provision.operations.live_stacks",
    "provision.outcome": "provision.tasks.views.job",
    "provision.outcome:attend": "moved:_attend",
    "provision.outcome:exit_status": "provision.jobs.wait:exit_status",
    "provision.outcome:see_off": "moved:_see_off",
    "provision.parcel": "provision.workload.package",
    "provision.parcel:Parcel": "provision.workload.package:Package",
    "provision.parcel:Parcel.send": "provision.jobs.upload:send_package",
    "provision.parcel:upload": "provision.jobs.upload:send_tree",
    "provision.power": "provision.operations.power",
    "provision.project:main": "provision.tasks.init:main",
    "provision.recipe": "provision.workload.recipes",
    "provision.report.summary:show": "provision.tasks.views.report:show",
    "provision.report.summary:show_comparison": "provision.tasks.views.report:show_comparison",
    "provision.requirements": "provision.workload.requirements",
    "provision.results": "provision.results.download",
    "provision.resume": "provision.jobs.resume",
    "provision.safekeeping": "provision.results.retention",
    "provision.safekeeping:with_safekeeping": "provision.results.retention:with_retention",
    "provision.scan": "provision.workload.scan",
    "provision.spending": "provision.cluster.spending",
    "provision.spending:Books": "provision.cluster.spending:Spending",
    "provision.spending:books": "provision.cluster.spending:read",
    "provision.spot": "provision.jobs.spot",
    "provision.stack": "provision.cluster.stack",
    "provision.stack:Stack": "provision.tasks.terminal:TerminalStack",
    "provision.stack:pulumi_environment": "core.pulumi_state:pulumi_environment",
    "provision.status": "provision.operations.status",
    "provision.status:show": "provision.tasks.views.status:show",
    "provision.submit": "provision.jobs.submit",
    "provision.submit:sharing": "moved:_sharing",
    "provision.tasks.aws": "provision.tasks.account",
    "provision.tasks.following": "provision.tasks.job_control",
    "provision.tasks.frame": "provision.tasks.decorator",
    "provision.tasks.insight": "provision.tasks.reporting",
    "provision.tasks.machines": "provision.tasks.cluster",
    "provision.tasks.mistakes": "provision.tasks.parse_errors",
    "provision.tasks.money": "provision.tasks.billing",
    "provision.tasks.money:CalledOff": "provision.operations.down:CalledOff",
    "provision.tasks.on_nodes": "provision.tasks.interactive",
    "provision.tasks.running": "provision.tasks.launch",
    "provision.textfile": "provision.workload.yaml_file",
    "provision.top": "provision.interactive.top",
    "provision.top:REFRESH": "provision.tasks.views.top:REFRESH",
    "provision.top:render": "provision.tasks.views.top:render",
    "provision.top:watch": "provision.tasks.views.top:watch",
    "provision.workload": "provision.workload.definition",
}
_OLD_MODULES = {f"gpuherd.{key.partition(':')[0]}" for key in MOVED}


def _load(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(import_module(f"gpuherd.{module}"), name) if name else import_module(f"gpuherd.{module}")


def _look_up(module: ModuleType, name: str) -> Any:
    """The `__getattr__` of an old module, and of a present one that has lost names or become a package."""
    old = module.__name__.removeprefix("gpuherd.")
    rows = {key.partition(":")[2]: place for key, place in MOVED.items() if key.startswith(f"{old}:")}
    if name == "__all__" and old in MOVED:
        return [each for each in (*vars(_load(MOVED[old])), *rows) if each[0] != "_" and "." not in each]
    submodule = f"{old}.{name}" in MOVED or PathFinder.find_spec(name, vars(module).get("__path__", []))
    if name not in rows and (old not in MOVED or submodule or name.startswith("__")):
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    found = _load(rows.get(name) or f"{MOVED[old]}:{name}")
    for method in (key for key in rows if key.startswith(f"{name}.")):
        setattr(found, method.partition(".")[2], _load(rows[method]))
    return found


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: _look_up(module, name)
        if self.path:
            super().exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        spec = PathFinder.find_spec(name, path)
        spec = spec if spec and spec.origin else ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def _attend(cluster: Any, job: Any, show_logs: bool, rerent: int = 0) -> Any:
    with _load("provision.api:Cluster")(cluster.stack) as opened:
        handle = _load("provision.api:Job")(opened.sessions, job, rerent)
        return _load("provision.tasks.views.job:wait_and_show")(handle, show_logs)


def _see_off(cluster: Any, job: Any, detach: bool) -> Any:
    _load("provision.jobs.submit:announce")(cluster, job)
    with _load("provision.api:Cluster")(cluster.stack) as opened:
        handle = _load("provision.api:Job")(opened.sessions, job, job["retries"])
        return _load("provision.tasks.views.job:follow_or_detach")(handle, detach)


def _explain(code: int, last_words: bytes, disk_full: bool, ignored: list[str]) -> tuple[str, str]:
    why = _load("agent.jobs.failure_causes:diagnose")(code, last_words, disk_full, ignored)
    return why.cause, why.remedy


def _sharing(cluster: Any, names: list[str], name: str) -> list[int]:
    machines = _load("provision.jobs.submit:machines_of")(cluster, names)
    return list(_load("agent.protocol.records:GpuShare").of(0, machines, names.index(name))[1:])
