"""The clusters that this machine has used. A destroyed stack has no outputs, and this says where its results are."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.records import decode
from gpuherd.agent.system import disk
from gpuherd.core.home import home_folder
from gpuherd.core.inventory import Inventory
from gpuherd.core.pulumi_state import current_login

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class KnownCluster:
    version: int = VERSION
    login: str
    """Where Pulumi keeps the state."""
    project: str
    stack: str
    folder: str
    first_seen: float
    inventory: Inventory


def _path(cluster: str) -> Path:
    return home_folder("clusters") / f"{cluster}.json"


def _read(path: Path) -> KnownCluster | None:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, HerdError):
        if (stored := json.loads(path.read_bytes()))["version"] <= VERSION:
            return decode(KnownCluster, {**stored, "inventory": Inventory.from_output(stored["inventory"])})
    return None


def recall(cluster: str) -> KnownCluster | None:
    return _read(_path(cluster))


def remember(inventory: Inventory, folder: Path, project: str, stack: str, began: float | None = None) -> KnownCluster:
    before = recall(inventory.cluster)
    known = KnownCluster(
        login=current_login(folder),
        project=project,
        stack=stack.rpartition("/")[2],
        folder=str(folder),
        first_seen=before.first_seen if before else began or time.time(),
        inventory=inventory,
    )
    disk.write_json(_path(inventory.cluster), asdict(known))
    return known


def forget(cluster: str) -> None:
    _path(cluster).unlink(missing_ok=True)


def everything() -> list[KnownCluster]:
    """All known clusters, oldest first."""
    return sorted(filter(None, map(_read, home_folder("clusters").glob("*.json"))), key=lambda known: known.first_seen)


def damaged() -> list[Path]:
    return [path for path in sorted(home_folder("clusters").glob("*.json")) if not disk.read_json(path)]


def of_stack(project: str, stack: str, folder: Path | None = None) -> list[KnownCluster]:
    """With no name, those of every stack of the project. The first release noted no login that a `folder` sets."""
    logins, name = {current_login(), current_login(folder)}, stack.rpartition("/")[2]
    ours = (each for each in everything() if each.login in logins and each.project == project)
    return [each for each in ours if name in ("", each.stack)]
