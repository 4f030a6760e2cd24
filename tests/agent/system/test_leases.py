"""Locks that need no `flock`."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from gpuherd.agent.system import disk, leases


def test_holders_take_turns_where_flock_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "in_use", True)
    monkeypatch.delattr("fcntl.flock")
    (count := tmp_path / "count").write_text("0")

    def add_one(_):
        with disk.locked(tmp_path / "lock"):
            seen = int(count.read_text())
            time.sleep(0.005)
            count.write_text(str(seen + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, range(40)))
    assert count.read_text() == "40"
    assert os.listdir(tmp_path) == ["count"]


def test_the_lease_of_a_machine_that_has_gone_silent_is_broken_after_a_while(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "STALE_SECONDS", 0.3)
    link = leases.link_of(tmp_path / "lock")
    link.symlink_to("elsewhere:1 7 abcd")
    began = time.monotonic()
    with leases.held(tmp_path / "lock"):
        assert time.monotonic() - began >= 0.3
        assert f" {os.getpid()} " in os.readlink(link)
