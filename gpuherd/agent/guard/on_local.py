"""The guard of a `local` node. Stopping the node is ending the processes that carry its marker, and no more."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Callable
from urllib.parse import urlsplit

from ..jobs.queue import unfinished
from ..protocol import manifest
from ..store.mirror import Mirror
from ..store.objects import Folder
from ..system import disk, processes
from ..system.local_node import processes_of, recorded
from .activity import Activity
from .ledgers import LedgerWriter
from .loop import SHUTDOWN, Guard


def mirror_of(folder: Path, store: Path) -> Mirror:
    machine = f"{folder.name}-{manifest.digest((folder / 'host_key.pub').read_bytes())[:8]}"
    return Mirror(Folder(store), folder / "home" / ".gpuherd", folder.name, machine, {"folder": str(store)})


def _spot_notice() -> Callable[[], object] | None:
    """Only a pretend metadata service on loopback is ever asked."""
    if urlsplit(os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "")).hostname != "127.0.0.1":
        return None
    from ..store.aws_client import metadata

    return lambda: metadata("spot/instance-action")


def main(node_folder: str, store: str) -> None:
    folder = Path(node_folder)
    began, mirror = disk.read_json(folder / "sshd.json")["began"], mirror_of(folder, Path(store))
    accountant = LedgerWriter(mirror.store, mirror.node, mirror.machine, str(began), lambda: time.monotonic() - began)
    activity = Activity(mirror.root, lambda: [process.pid for process in processes_of(folder)])
    guard = Guard(mirror.root, accountant, activity, mirror, _spot_notice())
    stop = guard.run(finished=lambda: not recorded(folder / "sshd.json") and not any(unfinished(mirror.root)))
    if folder.exists():
        guard.wind_down(stop or SHUTDOWN)
    if stop:
        processes.kill_all(lambda: processes_of(folder))
        if stop.cause == "spot" and accountant.outlook.limits.spot:  # As on AWS, the disk goes with the node.
            disk.remove(folder)
    os._exit(0)  # A late upload must not hold it up.
