"""Resources that no Pulumi provider has.

Stack state holds the import path of `Provider`, so this module and that class never move.
"""

import json
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pulumi
from pulumi import dynamic

from gpuherd.agent.protocol import advice, store_keys
from gpuherd.agent.protocol.errors import HerdError, VersionError
from gpuherd.agent.store import objects
from gpuherd.agent.store.objects import Folder
from gpuherd.core import history, notify
from gpuherd.core.backends import hosts, only_copies
from gpuherd.core.backends.local.node import LocalNode
from gpuherd.core.errors import explained
from gpuherd.core.home import home_folder
from gpuherd.core.inventory import Inventory, cluster_label
from gpuherd.core.ssh import multiplexing
from gpuherd.core.ssh.link import Link
from gpuherd.core.ssh.login_node import LoginLink

PROPERTIES_VERSION = 1
Properties = dict[str, Any]
# While this stays, other changes are made in place: a renamed stack keeps its cluster, new limits restart no node,
# and a host's new address ends no job.
_IDENTIFIED_BY = {
    "identity": "backend",
    "local-limits": "cluster",
    "notify": "folder",
    "host": "work_dir",
    "login": "work_dir",
    "ec2-disk": "instance",
    "spot-node": "group",
}


@contextmanager
def _without_traceback() -> Iterator[None]:
    """Pulumi's SDK shows an exception as Python would print it. A refusal needs only its cause and remedy."""
    try:
        yield
    except HerdError as refusal:
        sys.tracebacklimit = 0
        raise RuntimeError(str(refusal)) from None


class Provider(dynamic.ResourceProvider):
    """The dynamic provider of local nodes, hosts and cluster ids.

    Properties are `version`, `kind`, `given` (inputs) and `made` (outputs).
    """

    serialize_as_secret_always = False

    def check(self, _olds: Properties, _news: Properties) -> dynamic.CheckResult:
        old, new = _olds.get("given"), _news["given"]
        reason = _refusal(_news["kind"], old, new) if isinstance(old, dict) and isinstance(new, dict) else ""
        return dynamic.CheckResult(_news, [dynamic.CheckFailure("given", reason)] if reason else [])

    @_without_traceback()
    def create(self, props: Properties) -> dynamic.CreateResult:
        given, made = props["given"], Properties()
        if props["kind"] == "identity":
            identifier = f"{cluster_label(given['stack'])}-{secrets.token_hex(4)}"
        elif props["kind"] == "local-node":
            node = LocalNode.create(given["cluster"], given["name"])
            identifier, made = str(node.folder), {"port": node.port}
        elif props["kind"] == "local-limits":
            identifier = str(home_folder("store", given["cluster"]))
            Folder(Path(identifier)).put(store_keys.LIMITS, given["text"].encode())
        elif props["kind"] == notify.RESOURCE_KIND:
            identifier = "notify"
            if given["folder"]:
                Folder(Path(given["folder"])).put(store_keys.NOTIFY, given["text"].encode())
        elif props["kind"] == "ec2-disk":
            identifier = given["instance"]
        elif props["kind"] == "spot-node":
            identifier, made = secrets.token_hex(8), _rent(given["inventory"])
        else:
            identifier = given["host"]
        return dynamic.CreateResult(identifier, {**props, "made": made})

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        changed = _olds["given"] != _news["given"]
        if _news["kind"] == "spot-node" and isinstance(_news["given"], dict):
            if _news["given"]["renew"]:
                return dynamic.DiffResult(True, ["given"], delete_before_replace=True)
            changed = {**_olds["given"], "renew": False} != _news["given"]
        key = _IDENTIFIED_BY.get(_news["kind"])
        in_place = key and isinstance(_news["given"], dict) and _olds["given"][key] == _news["given"][key]
        return dynamic.DiffResult(changed, ["given"] if changed and not in_place else [], delete_before_replace=True)

    def update(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.UpdateResult:
        if _news["kind"] == "spot-node":  # A node that was stopped stays so.
            return dynamic.UpdateResult({**_news, "made": _olds["made"]})
        return dynamic.UpdateResult(self.create(_news).outs)

    def read(self, id_: str, props: Properties) -> dynamic.ReadResult:
        vanished = props["kind"].startswith("local-") and not Path(id_).exists()
        if props["kind"] == "local-limits":
            vanished = not objects.read(Folder(Path(id_)), store_keys.LIMITS)
        return dynamic.ReadResult("" if vanished else id_, props)

    @_without_traceback()
    def delete(self, _id: str, _props: Properties) -> None:
        if _props["version"] > PROPERTIES_VERSION:
            raise VersionError("A newer gpuherd made this stack.", "Upgrade gpuherd.")
        given = _props["given"]
        if _props["kind"] == "local-node":
            with explained(_stack_of(given["cluster"])):
                LocalNode(Path(_id)).destroy(force=only_copies.are_checked())
        elif _props["kind"] == "ec2-disk" and not only_copies.are_checked():
            from gpuherd.core.backends.aws.last_call import let_go

            inventory = Inventory.from_output(json.loads(given["inventory"]))
            with explained(_stack_of(inventory.cluster)):
                let_go(inventory, _say)
        elif _props["kind"] == "spot-node":
            _release(given["inventory"])
        elif _props["kind"] == notify.RESOURCE_KIND and given["folder"]:
            Folder(Path(given["folder"])).delete(store_keys.NOTIFY)
        elif _props["kind"] in ("host", "login"):
            _leave(given["host"], given["work_dir"], Link if _props["kind"] == "host" else LoginLink)
        elif _props["kind"] == "identity":
            multiplexing.end_all(_id)
            _forget_outputs(_id)


def _rent(inventory_text: str) -> Properties:
    """Have a spot node's group rent its first instance. Returns that instance's addresses."""
    from gpuherd.core.backends.aws.backend import AwsBackend

    inventory = Inventory.from_output(json.loads(inventory_text))
    with explained(_stack_of(inventory.cluster)):
        (found,) = AwsBackend(inventory).spot_nodes.rent(_say)
    return {"host": found.node.host, "private_address": found.node.private_address}


def _release(inventory_text: str) -> None:
    from gpuherd.core.backends.aws.backend import AwsBackend
    from gpuherd.core.backends.aws.last_call import let_go

    inventory = Inventory.from_output(json.loads(inventory_text))
    with explained(_stack_of(inventory.cluster)):
        if not only_copies.are_checked():
            let_go(inventory, _say)
        AwsBackend(inventory).spot_nodes.release("It was given back.", _say)


def _stack_of(cluster: str) -> str:
    """For advice, since a provider is not told its stack. Pasted without one, it would hit the selected stack."""
    known = history.recall(cluster)
    return known.stack if known else "STACK"


def _forget_outputs(cluster: str) -> None:
    """Delete the copies that `fab` keeps of this cluster's inventory, and no other's."""
    for path in home_folder("cache", "outputs").glob("[!.]*"):
        with suppress(FileNotFoundError):
            if f'"{cluster}"'.encode() in path.read_bytes():
                path.unlink()


def _refusal(kind: str, old: Properties, new: Properties) -> str:
    """Why a change must not be made to a live stack, if it must not."""
    if kind == "identity" and old["backend"] != new["backend"]:
        return (
            f"This stack's cluster is up on the {old['backend']} backend. To change to {new['backend']}, "
            f"first run: {advice.pulumi('destroy', stack=new['stack'])}. "
            f"Or use another stack: {advice.pulumi('stack', 'init', 'NAME')}"
        )
    if kind == "host" and old["machine"] != new["machine"] and new["machine"] in old["machines"]:
        return (
            f"{new['host']} would become another node, and lose its jobs. "
            "Add and remove hosts only at the end of the list, or take the cluster down first."
        )
    return ""


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _leave(host: str, work_dir: str, kind: type[Link]) -> None:
    """Clean up a host. One that cannot be reached stays in the stack, since a job may be running there."""
    stack = _stack_of(Path(work_dir).parent.name)
    try:
        for folder in hosts.leave(host, work_dir, kind):
            _say(
                f"Results stay on {host} in {folder}. To bring them home: {advice.fab('fetch', all=True, stack=stack)}"
            )
    except HerdError as error:
        if not only_copies.are_checked():
            with explained(stack):
                raise only_copies.refusal(host, f"{error.cause} A job may be running there.") from None
        left = f"Any job there is still running, and its results are in {work_dir}: see to both yourself."
        _say(f"Warning: nothing was cleared up on {host}. {error.cause} {left}")


class Owned(dynamic.Resource, module="gpuherd", name="Owned"):
    made: pulumi.Output[Properties]

    def __init__(
        self, name: str, kind: str, given: Properties, parent: pulumi.Resource, after: Sequence[pulumi.Resource] = ()
    ) -> None:
        properties = {"version": PROPERTIES_VERSION, "kind": kind, "given": given, "made": None}
        super().__init__(Provider(), name, properties, pulumi.ResourceOptions(parent=parent, depends_on=list(after)))


def declare_disk(
    name: str, instance: pulumi.Output[str], inventory: pulumi.Output[str], parent: pulumi.Resource
) -> None:
    """Stands for what is on an EC2 node's disk. Pulumi deletes it before the instance, which stays if that fails."""
    Owned(name, "ec2-disk", {"instance": instance, "inventory": inventory}, parent)


def declare_rental(
    name: str,
    group: pulumi.Output[str],
    inventory: pulumi.Output[str],
    renew: bool,
    parent: pulumi.Resource,
    after: Sequence[pulumi.Resource],
) -> pulumi.Output[Properties]:
    """Stands for a spot node's instances: its creation rents the first, and its deletion ends the last.

    `group` is the ARN of the Auto Scaling group. With `renew` the present instance, if any, makes way for a new one.
    """
    return Owned(name, "spot-node", {"group": group, "inventory": inventory, "renew": renew}, parent, after).made


def declare_hook(name: str, url: str, folder: pulumi.Input[str], parent: pulumi.Resource) -> None:
    """Keep the `notify` hook in the state, and in the store if there is a `folder` for one."""
    text = pulumi.Output.secret(notify.as_stored(url, f"{pulumi.get_project()}/{pulumi.get_stack()}"))
    Owned(f"{name}-notify", notify.RESOURCE_KIND, {"folder": folder, "text": text}, parent)
