"""The local nodes and stored results under `GPUHERD_HOME`."""

import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.store import objects
from gpuherd.core import history
from gpuherd.core.audit_findings import RESULTS, AuditFinding, stored_size
from gpuherd.core.backends.local.node import LocalNode
from gpuherd.core.home import home_folder
from gpuherd.core.units import HOURS_A_MONTH


def survey() -> list[AuditFinding]:
    """Find the local nodes and stored results. They name no owner, since all are the caller's."""
    found = []
    for folder in sorted(home_folder("local").glob("*/node*")):
        node, cluster = LocalNode(folder), folder.parent.name
        running = bool(node.sshd())
        hourly = _config(cluster, store_keys.LIMITS).get("hourly_usd", 0)
        found.append(
            AuditFinding(
                "local node",
                f"{cluster}/{folder.name}",
                "local",
                cluster,
                _stack(cluster),
                detail="running" if running else "stopped",
                running=running,
                usd_per_month=hourly * HOURS_A_MONTH * running,
                machine=str(folder),
                delete=partial(node.destroy, force=True),
            )
        )
    for folder in sorted(home_folder("store").iterdir()):
        items = {}
        with suppress(HerdError):  # It is only on the user's own disk.
            items = objects.Folder(folder).listing(store_keys.RESULTS)
        if items:
            size, name = stored_size({key: item.size for key, item in items.items()}), folder.name
            found.append(
                AuditFinding(RESULTS, name, "local", name, _stack(name), detail=size, delete=partial(_drop, folder))
            )
    return found


def _config(cluster: str, key: str) -> Message:
    with suppress(OSError):
        return objects.read(objects.Folder(home_folder("store") / cluster), key)
    return {}


def kept_at(cluster: str) -> str | None:
    """Where the cluster's Pulumi state is, if it says. None once it has no nodes."""
    if not (home_folder("local") / cluster).exists():
        return None
    return str(_config(cluster, store_keys.SETTINGS).get("state", ""))


def _stack(cluster: str) -> str:
    known = history.recall(cluster)
    return f"{known.project}/{known.stack}" if known else ""


def _drop(store: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(store)
    history.forget(store.name)
