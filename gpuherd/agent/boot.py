"""Runs as root from every boot of an EC2 node: says how far the boot is, and admits the owner's machines.

The boot record in the store carries the host key, so that the very first SSH connection can be verified.
If this service cannot stay up, systemd powers the node off: nothing would be watching the bill.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Iterator

from .guard import takeover
from .protocol import store_keys
from .protocol.store_records import BootRecord, ClusterSettings
from .store import objects
from .store.aws_client import Client, S3Store, metadata

HOST_KEY = Path("/etc/ssh/ssh_host_ed25519_key.pub")
_CLOUD_INIT_SECONDS = 600
_DRIVER_SECONDS = 180
_TAKEOVER_SECONDS = 1800
_POLL_SECONDS = 15


def _complaint(command: list[str], timeout: float) -> str:
    """The first line of what a command said if it failed; empty if it succeeded."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    said = (done.stdout + done.stderr).decode(errors="replace").strip() or f"{command[0]} exited {done.returncode}"
    return said.splitlines()[0] if done.returncode else ""


def stages(gpus: int, driver_seconds: float = _DRIVER_SECONDS, spot_root: Path | None = None) -> Iterator[BootRecord]:
    """Waits for each part of the boot in turn, after yielding its name. `spot_root` is a spot node's own folder."""
    yield {"stage": "cloud-init"}
    # Its verdict is passed over: it counts a deprecated setting in the image as a failure.
    _complaint(["cloud-init", "status", "--wait"], _CLOUD_INIT_SECONDS)
    problem = ""
    if gpus:
        yield {"stage": "GPU driver"}
        deadline = time.monotonic() + driver_seconds
        while (problem := _complaint(["nvidia-smi", "--list-gpus"], 120)) and time.monotonic() < deadline:
            time.sleep(2)
    if spot_root and not takeover.is_done(spot_root):
        yield {"stage": "saved jobs"}
        deadline = time.monotonic() + _TAKEOVER_SECONDS
        while not takeover.is_done(spot_root) and time.monotonic() < deadline:
            time.sleep(0.5)
    # A node with a broken driver is still let in to, since that is how it gets mended.
    yield {"stage": "ready", "driver_problem": problem}


def admit(keys: list[str], home: Path) -> list[str]:
    """Add to the account's authorized keys those that it lacks. Returns all of the kind that gpuherd makes."""
    file = home / ".ssh" / "authorized_keys"
    present = file.read_bytes() if file.exists() else b""
    missing = "".join(f"{key}\n" for key in keys if key.encode() not in present)
    if missing:
        file.parent.mkdir(mode=0o700, exist_ok=True)
        file.touch(mode=0o600)
        with file.open("a") as opened:
            opened.write(("\n" if present[-1:] not in (b"", b"\n") else "") + missing)
        owner = home.stat()
        for path in (file.parent, file):
            os.chown(path, owner.st_uid, owner.st_gid)
    return re.findall(r"(?m)^ssh-ed25519 \S+", present.decode(errors="replace") + "\n" + missing)


class BootReporter:
    """Keeps the boot record true, writing it only when it changes."""

    def __init__(self, store: S3Store, instance_id: str, home: Path, host_key: Path = HOST_KEY) -> None:
        self.store, self.instance_id, self.home, self.host_key = store, instance_id, home, host_key
        self._keys: dict[str, str] = {}
        self._published: BootRecord = {}

    def report(self, stage: BootRecord) -> None:
        try:
            for name in sorted(set(self.store.keys(store_keys.KEYS)) - self._keys.keys()):
                self._keys[name] = " ".join((self.store.get(name) or b"").decode(errors="replace").split()[:2])
            record: BootRecord = {
                "version": store_keys.VERSION,
                **stage,
                "host_key": " ".join(self.host_key.read_text().split()[:2]),
                "admitted": admit(list(self._keys.values()), self.home),
            }
            if record != self._published:
                self.store.put(store_keys.boot_record(self.instance_id), json.dumps(record).encode())
                self._published = record
        except OSError as error:
            print(f"gpuherd: could not update the boot record: {error}", file=sys.stderr, flush=True)


def main() -> None:
    store = S3Store(Client(os.environ["GPUHERD_REGION"]), os.environ["GPUHERD_STORE"])
    settings = objects.read_record(store, store_keys.SETTINGS, ClusterSettings)
    reporter = BootReporter(store, str(metadata("instance-id")), Path(f"~{settings['user']}").expanduser())
    spot_root = reporter.home / ".gpuherd" if settings.get("groups") else None
    for stage in stages(settings["gpus"], spot_root=spot_root):
        reporter.report(stage)
    while True:
        time.sleep(_POLL_SECONDS)
        reporter.report(stage)


if __name__ == "__main__":
    main()
