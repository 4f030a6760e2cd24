"""The guard of an EC2 node, which systemd runs as the login user from every boot.

No Python code can power a machine off. This program exits with `POWER_OFF`, and the unit in the user data acts on that.
"""

from __future__ import annotations

import calendar
import functools
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
from pathlib import Path
from typing import Callable

from .boot import HOST_KEY, stages
from .guard import spot_price
from .guard.activity import Activity
from .guard.ledger_copies import COPIES_FILE, LedgerCopies
from .guard.ledgers import LedgerWriter
from .guard.loop import Guard, within
from .guard.own_login import OwnLogin
from .guard.stop_schedule import Schedules, emptying
from .guard.vacancies import Vacancies
from .protocol import store_keys
from .protocol.budget import FOREVER
from .protocol.frames import Message
from .protocol.store_records import ClusterSettings
from .store import objects
from .store.aws_client import Client, S3Store, metadata
from .store.mirror import Mirror
from .system import scratch

POWER_OFF = 86
_NOTICE_SECONDS = 180
_VACANCY_SECONDS = 15
_FIRMWARE_SECONDS = 30
"""Charged before the kernel's clock starts."""


class OwnSchedules(Schedules):
    def __init__(self, client: Client, settings: ClusterSettings, instance: str, node: str) -> None:
        super().__init__(self._request, settings, instance, node)
        self.client, self._reprieved = client, False

    def _request(self, action: str, definition: Message) -> bool:
        body = {**definition, "ClientToken": os.urandom(16).hex()}
        path = f"/schedules/{body.pop('Name')}"
        try:
            if action == "Delete":
                query = f"?clientToken={body['ClientToken']}&groupName={body['GroupName']}"
                self.client.request("scheduler", "DELETE", path + query)
            else:
                self.client.request(
                    "scheduler", "POST" if action == "Create" else "PUT", path, json.dumps(body).encode()
                )
        except urllib.error.HTTPError as error:
            if error.code != (409 if action == "Create" else 404):
                raise
            return False
        return True

    def stop_at(self, moment: float | None, *, only_if_absent: bool = False) -> None:
        super().stop_at(moment, only_if_absent=only_if_absent)
        if not self._reprieved:  # The node runs again, so it is no longer one that has long been stopped.
            self.delete_at(None)
            self._reprieved = True

    def stop_replacing(self) -> None:
        if self.group:  # A release's spot node has none, and ends with its power-off.
            arguments = {
                name: value if isinstance(value, str) else json.dumps(value)
                for name, value in emptying(self.group).items()
            }
            self.client.query("autoscaling", {"Action": "ExecutePolicy", "Version": "2011-01-01", **arguments}, 3)


def serve(root: Path, node: str, boot: str, clock: Callable[[], float], going_down: Callable[[], bool]) -> int:
    """Guard the node, and return the exit status."""
    client = Client(os.environ["GPUHERD_REGION"])
    store, instance = S3Store(client, os.environ["GPUHERD_STORE"]), str(metadata("instance-id"))
    settings = objects.read_record(store, store_keys.SETTINGS, ClusterSettings)
    objects.write(store, store_keys.OWNER, {"owner": settings["owner"], "stack": settings["stack"]})
    schedules, copies = OwnSchedules(client, settings, instance, node), LedgerCopies(root / COPIES_FILE)
    price, on_demand = None, FOREVER
    if schedules.group:
        price = functools.partial(spot_price.highest_since, client, settings["extras_hourly_usd"])
        if listed := settings.get("list_prices"):
            on_demand = listed.get(metadata("instance-type") or "", FOREVER) + settings["extras_hourly_usd"]
    accountant = LedgerWriter(store, node, instance, boot, clock, schedules, copies, price, on_demand)
    scratch.offer(root, for_environments=accountant.limits.spot or accountant.limits.idle_timeout is None)
    notice = (lambda: metadata("spot/instance-action")) if settings["spot"] else None
    mirror = Mirror(store, root, node, instance, {"region": client.region, "address": os.environ["GPUHERD_STORE"]})
    login = OwnLogin(22, HOST_KEY, root.parent / ".ssh" / "authorized_keys", lambda: list(stages(settings["gpus"])))
    Vacancies(accountant, root, instance, metadata("local-ipv4") or "", login).watch(_VACANCY_SECONDS)
    guard = Guard(root, accountant, Activity(root), mirror, notice)
    stop = guard.run()
    assert stop
    if stop.cause == "shutdown" and not going_down():  # An upgrade restarts services, and the job must not notice.
        return 0
    terminated: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: terminated.append(number))
    guard.wind_down(stop)
    if stop.cause == "spot":  # A first hour that EC2 ends is free, and one that the node ends itself is not.
        within(
            min(_NOTICE_SECONDS, accountant.outlook.deadline - accountant.outlook.limits.platform.off - clock()),
            lambda: _await_interruption(client, terminated),
        )
    return 0 if stop.cause == "shutdown" or (stop.cause == "spot" and terminated) else POWER_OFF


def _await_interruption(client: Client, terminated: list[int]) -> None:
    """Until EC2 shuts the node down, or a minute after the time in its notice."""
    announced = json.loads(metadata("spot/instance-action") or "{}").get("time")
    last = calendar.timegm(time.strptime(announced, "%Y-%m-%dT%H:%M:%SZ")) + 60 if announced else 0
    while client.now() < last and not terminated:
        time.sleep(0.2)


def _going_down() -> bool:
    return b"stopping" in subprocess.run(["systemctl", "is-system-running"], capture_output=True).stdout


if __name__ == "__main__":
    this_boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    status = serve(
        Path.home() / ".gpuherd", sys.argv[1], this_boot, lambda: time.monotonic() + _FIRMWARE_SECONDS, _going_down
    )
    os._exit(status)  # A late upload must not hold it up.
