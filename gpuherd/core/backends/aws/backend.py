"""Live operations on EC2 nodes."""

import shlex
import shutil
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from gpuherd.agent.protocol.advice import fab, pulumi, reconfigure, set_config
from gpuherd.agent.protocol.errors import HerdError, NodeError
from gpuherd.agent.protocol.records import Hardware
from gpuherd.core.audit_findings import Survey
from gpuherd.core.backends.aws import network, stop_schedule, tags
from gpuherd.core.backends.aws.account import Account, remedy_for
from gpuherd.core.backends.aws.bandwidth import BASELINE_GBPS
from gpuherd.core.backends.aws.host_keys import verified_host_key
from gpuherd.core.backends.aws.instances import describe_instances, is_spot
from gpuherd.core.backends.aws.inventory import AwsFacts, upgrade_checks
from gpuherd.core.backends.aws.mirrors import await_mirror
from gpuherd.core.backends.aws.s3_store import Objects
from gpuherd.core.backends.aws.spot_nodes import SpotNodes
from gpuherd.core.backends.aws.stack_state import nodes_in, origin_of
from gpuherd.core.backends.interface import Backend, LiveNode, PastCluster, Progress, Resources, StackSettings, Updates
from gpuherd.core.checks import Check
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.ssh.route import Route, pinned_route

if TYPE_CHECKING:
    from gpuherd.core.spec import ClusterSpec


_STATE_SECONDS = 1200  # Metal and 8-GPU instances can take a quarter of an hour to stop.
_POLL_SECONDS = 3
_SECOND_LOOK_SECONDS = 1
_REASONS = {
    "Client.InstanceInitiatedShutdown": "it shut itself down",
    "Client.UserInitiatedShutdown": "by request, through the AWS API or console",
    "Server.SpotInstanceTermination": "AWS took the spot instance back",
}
_EFA_LIBRARIES = ("ofi-nccl/lib", "ofi-nccl/lib/x86_64-linux-gnu", "ofi-nccl/lib64", "efa/lib", "efa/lib64")


class AwsBackend(Backend):
    def __init__(self, inventory: Inventory) -> None:
        super().__init__(inventory)
        self.facts = AwsFacts.of(inventory)
        self.account = Account(inventory.region, self.facts.profile)
        self._launched: dict[str, datetime] = {}
        self._first_type = self.facts.instance_type

    @property
    def spot_nodes(self) -> SpotNodes:
        return SpotNodes(self.account, self.inventory)

    @classmethod
    def preflight(cls, stack: StackSettings, spec: "ClusterSpec", inventory: Inventory | None) -> list[Check]:
        from gpuherd.core.backends.aws.planning.preflight import checklist

        if inventory is None:
            return checklist(spec, None, stack.aws_profile())
        spec = spec.model_copy(update={"region": inventory.region})
        return [*checklist(spec, inventory.cluster, stack.aws_profile()), *upgrade_checks(inventory)]

    @classmethod
    def bring_up(cls, stack: StackSettings, spec: "ClusterSpec", updates: Updates, agree: Progress) -> None:
        from gpuherd.core.backends.aws.planning import renting

        renting.bring_up(stack, spec, updates, agree)

    @classmethod
    def rented_in(cls, resources: Resources) -> list[str]:
        return nodes_in(resources)

    @classmethod
    def destroy_options(cls, resources: Resources) -> list[str]:
        """EC2 forgets ended nodes, which only a refresh takes well. In another account it would drop them all."""
        if not (origin := origin_of(resources)):
            return []
        Account(origin.region, origin.profile).must_be(origin.account_id)
        return ["--refresh"]

    @classmethod
    def survey(cls, stack: StackSettings, results: bool) -> Survey:
        from gpuherd.core.backends.aws.searching.audit import survey_for

        return survey_for(stack, results)

    @classmethod
    def past_clusters(cls, stack: StackSettings, project: str, name: str) -> list[PastCluster]:
        from gpuherd.core.backends.aws.searching import past_clusters

        profile = None
        with suppress(HerdError):
            profile = stack.aws_profile()
        return past_clusters.find(Account(None, profile), project, name)

    def _describe(self) -> dict[str, dict[str, Any]]:
        """The cluster's instances, by tag, since asking by id fails outright once EC2 has forgotten one of them."""
        found = describe_instances(self.account, {f"tag:{tags.CLUSTER}": self.inventory.cluster})
        if not found:
            self.account.must_be(self.facts.account_id)
        self._launched = {instance["InstanceId"]: instance["LaunchTime"] for instance in found}
        return {instance["InstanceId"]: instance for instance in found}

    def live_nodes(self) -> list[LiveNode]:
        instances = self._describe()
        if self.facts.auto_scaling:
            nodes = self.spot_nodes.live(instances.values())
            if nodes[0].has_disk:
                self._first_type = instances[nodes[0].node.id]["InstanceType"]
            return nodes
        return [self._live(node, instances.get(node.id)) for node in self.inventory.nodes]

    def _live(self, node: Node, instance: dict[str, Any] | None) -> LiveNode:
        if instance is None:
            return LiveNode(node, "gone", "it was terminated")
        state = instance["State"]["Name"]
        why = {} if state in ("pending", "running") else instance.get("StateReason", {})
        reason = _REASONS.get(why.get("Code", ""), why.get("Message", ""))
        if state in ("shutting-down", "terminated"):
            return LiveNode(node, "gone", reason)
        host = self.facts.host(node.id, instance.get("PublicIpAddress"), node.private_address)
        return LiveNode(replace(node, host=host), state, reason)

    def route(self, node: Node, progress: Progress) -> Route:
        if stand_in := self.account.stand_in:
            raise NodeError(
                f"{node.name} is not a real machine: the AWS endpoint is a stand-in ({stand_in}).",
                f"A rehearsal runs no jobs. Try them for free with: {set_config('backend', 'local')}",
            )
        options = {"ProxyCommand": self._ssm_command(node)} if self.facts.access == "ssm" else {}
        if node.id not in self._launched:
            self._describe()
        if node.id not in self._launched:
            raise NodeError(f"{node.name} has been terminated.", f"Rent it again with: {fab('up')}")
        launched, check = self._launched[node.id], partial(self._check_still_there, node)
        host_key = verified_host_key(self.account, self.inventory, node, launched, progress, check)
        return pinned_route(node, node.id, host_key, **options)

    def _check_still_there(self, node: Node) -> None:
        if not any(found.node.id == node.id and found.state in ("pending", "running") for found in self.live_nodes()):
            raise NodeError(f"{node.name} went down while it was booting.", f"See: {fab('status')}", "not-running")

    def _ssm_command(self, node: Node) -> str:
        if missing := [name for name in network.SSM_PROGRAMS if not shutil.which(name)]:
            raise NodeError(f"Connecting through SSM needs {' and '.join(missing)}.", network.SSM_REMEDY)
        words = ["aws", "ssm", "start-session", "--region", self.account.region, "--target", node.id]
        words += ["--document-name", "AWS-StartSSHSession", "--parameters", f"portNumber={node.port}"]
        words += ["--profile", self.facts.profile] if self.facts.profile else []
        return shlex.join(words).replace("%", "%%")

    def unreachable_remedy(self, node: Node) -> str:
        restart = f"If the node has hung, run: {fab('stop', force=True)} && {fab('start')}"
        if self.facts.access == "ssm":
            return f"Check that you may call ssm:StartSession. {restart}"
        if not self.facts.public:
            return f"{node.name} has only a private address; check your VPN. {restart}"
        try:
            address = network.caller_address()
        except HerdError:
            return "This machine seems to be offline. The job goes on meanwhile."
        if network.admits(self.facts.allow_from, address):
            return f"If port 22 is blocked, run: {reconfigure('access', 'ssm')}. {restart}"
        allowed = ", ".join(self.facts.allow_from)
        if self.facts.follows_caller:
            return f"Your address has changed to {address}, and SSH is open to {allowed} only. Run: {pulumi('up')}"
        return (
            f"Your address is {address}, and allowFrom admits only {allowed}. "
            f"Run: {reconfigure('allowFrom', ','.join([*self.facts.allow_from, address]))}"
        )

    def guard_log(self, node: Node) -> str:
        return "journalctl -u gpuherd-guard, on the node"

    def console(self) -> str:
        return f"the EC2 console of {self.inventory.region}"

    def store(self) -> Objects:
        return Objects(self.account, str(self.inventory.store), self.facts.account_id)

    def let_expire(self, keys: Iterable[str]) -> None:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(self.store().mark_fetched, keys))

    def hardware(self) -> Hardware:
        kind, region = self._first_type, self.inventory.region
        return {"instance_type": kind, "spot": self.facts.spot, "region": region, "link_gbps": BASELINE_GBPS.get(kind)}

    def check_stoppable(self) -> None:
        if not self.facts.auto_scaling and any(
            is_spot(instance) and instance["State"]["Name"] != "terminated" for instance in self._describe().values()
        ):
            raise NodeError(
                "Spot nodes that an earlier gpuherd rented cannot be stopped, only terminated with their disks.",
                f"To fetch the results and end the charges, run: {fab('down')}",
            )

    def await_store(self, progress: Progress) -> None:
        if self.facts.auto_scaling:
            for found in self.live_nodes():
                if found.state == "running" and (why := await_mirror(self.store(), self.inventory, found, progress)):
                    raise NodeError(
                        f"A stop deletes the disk of {found.node.name}, and {why}",
                        f"To fetch its files: {fab('fetch', all=True)}\nTo stop it anyway: {fab('stop', force=True)}",
                        "only-copy",
                    )

    def stop(self, progress: Progress) -> None:
        if self.facts.auto_scaling:
            self.spot_nodes.release("The node was shut down.", progress)
            return
        self.check_stoppable()
        if running := self._settled_twice(progress)["running"]:
            self.account.call("ec2", "stop_instances", InstanceIds=running)
            self._settle(progress, leaving="running")

    def start(self, progress: Progress) -> None:
        if self.facts.auto_scaling:
            self.spot_nodes.rent(progress)
            return
        states = self._settled_twice(progress)
        if gone := [node.name for node in self.inventory.nodes if node.id in states["gone"]]:
            raise NodeError(
                f"Cannot start what has been terminated: {', '.join(gone)}.", f"Rent anew with: {fab('up')}"
            )
        if states["stopped"]:
            before = {live.node.id: self._last_run(live) for live in self.live_nodes()}
            self.account.call("ec2", "start_instances", InstanceIds=states["stopped"])
            started = {node.name: node.id for node in self.inventory.nodes if node.id in states["stopped"]}
            stop_schedule.arm(self.store(), self.inventory.guarded, started, progress, started=True)
            self._settle(progress, "stopped", before)

    def _last_run(self, live: LiveNode) -> object:
        """Differs once a stopped node has been started, even if it has stopped again."""
        return self._launched.get(live.node.id), live.reason

    def _settled_twice(self, progress: Progress) -> dict[str, list[str]]:
        """Wait until two readings agree.

        A reading can be some seconds old, and a node that it wrongly calls stopped would be left running.
        """
        last = None
        while (states := self._settle(progress)) != last:
            last = states
            time.sleep(_SECOND_LOOK_SECONDS)
        return states

    def _settle(self, progress: Progress, leaving: str = "", before: Mapping[str, object] = {}) -> dict[str, list[str]]:
        """Wait until no node is between two states or still in `leaving`. Returns their ids by state.

        `before` has the `_last_run` of nodes that have been told to start.
        """
        deadline, said, moved, back = time.monotonic() + _STATE_SECONDS, "", set[str](), set[str]()
        while True:
            nodes = self.live_nodes()
            moved |= {live.node.id for live in nodes if self._last_run(live) != before.get(live.node.id)}
            stopped = [live for live in nodes if before and live.state == "stopped" and live.node.id in moved]
            for live in stopped:
                if live.node.id in back:  # Once could be a reading from before the start.
                    remedy = remedy_for(live.reason) or f"See: {fab('status')}"
                    raise NodeError(f"{live.node.name} stopped again: {live.reason or 'EC2 gave no reason'}.", remedy)
            back = {live.node.id for live in stopped}
            waiting = ", ".join(
                f"{live.node.name} is {live.state}" for live in nodes if live.state in ("pending", "stopping", leaving)
            )
            if not waiting:
                states = ("running", "stopped", "gone")
                return {state: [live.node.id for live in nodes if live.state == state] for state in states}
            if time.monotonic() > deadline:
                raise NodeError(f"After {_STATE_SECONDS // 60} minutes {waiting}.", "Look at it in the EC2 console.")
            if waiting != said:
                progress(f"Waiting for EC2: {(said := waiting)}")
            time.sleep(_POLL_SECONDS)

    def job_variables(self) -> dict[str, str]:
        variables = {"NCCL_SOCKET_IFNAME": "^docker,lo,veth"}
        if self.facts.efa:
            # Only the EFA libraries: the image's CUDA ones would shadow those inside pip's PyTorch.
            libraries = ":".join(f"/opt/amazon/{folder}" for folder in _EFA_LIBRARIES)
            variables |= {"FI_PROVIDER": "efa", "LD_LIBRARY_PATH": libraries}
        return variables
