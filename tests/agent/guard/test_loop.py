"""The guard meets its deadline whatever its store does, and has no way to power a machine off."""

import re
import threading
import time

import pytest

from gpuherd.agent.guard.activity import Activity
from gpuherd.agent.guard.ledgers import LedgerWriter, read_ledgers
from gpuherd.agent.guard.loop import Guard, NodeStop
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.store import objects
from gpuherd.agent.store.mirror import Mirror
from tests.rig import REPO


class Stalling(objects.Folder):
    stalled = "nothing"

    def __init__(self, path):
        super().__init__(path)
        self.released = threading.Event()

    def put(self, key, content):
        if key.startswith(self.stalled):
            self.released.wait()
        super().put(key, content)


@pytest.mark.parametrize(("stalled", "closed"), [(store_keys.RESULTS, True), ("", False)])
def test_an_upload_that_never_ends_does_not_hold_up_the_stop(tmp_path, stalled, closed):
    store, root = Stalling(tmp_path / "store"), tmp_path / "root"
    (root / "workspace").mkdir(parents=True)
    (root / "workspace" / "notes.ipynb").write_text("{}")
    objects.write(store, store_keys.LIMITS, Limits("local", 1, 3600, budget=1000)._asdict())
    accountant = LedgerWriter(store, "node0", "machine", "boot", lambda: 0)
    accountant.look()
    guard = Guard(root, accountant, Activity(root), Mirror(store, root, "node0", "machine", {}))
    store.stalled, began = stalled, time.monotonic()
    guard.wind_down(NodeStop("budget", "It is used up.", 10))  # A twentieth of that is for closing the ledger.
    assert time.monotonic() - began >= 7.5 and not guard.mirrored
    (entry,) = read_ledgers(store).values()
    assert entry.ledger.running != closed
    store.released.set()


def test_only_the_user_data_of_an_ec2_node_can_power_anything_off():
    command = re.compile(r"""poweroff|["'](sudo|halt|reboot|telinit)["']|\[["']shutdown|\.reboot\(|sysrq""")
    sources = [path for folder in ("gpuherd", "infra", "provision") for path in (REPO / folder).rglob("*.py")]
    assert [str(path.relative_to(REPO)) for path in sources if command.search(path.read_text())] == [
        "infra/aws/user_data.py"
    ]
