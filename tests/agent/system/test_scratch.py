"""/dev/shm stands in for the NVMe disk: it is a mount of its own."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuherd.agent import cleanup
from gpuherd.agent.files import sharing
from gpuherd.agent.runner import inputs
from gpuherd.agent.system import scratch


@pytest.fixture
def disks(tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as mount:
        made = SimpleNamespace(root=tmp_path / "root", fast=Path(mount, "gpuherd"), mounted=True, free=2e12)
        monkeypatch.setattr(os.path, "ismount", lambda path: made.mounted and str(path) == mount)
        monkeypatch.setattr(
            shutil, "disk_usage", lambda path: SimpleNamespace(free=made.free if str(path).startswith(mount) else 1e12)
        )
        scratch.offer(made.root, Path(mount))
        yield made


def test_the_cache_goes_there_only_if_the_disk_is_mounted_and_the_larger_and_then_stays(disks, tmp_path):
    lasting = disks.root / "cache"
    assert scratch.cache(tmp_path) == tmp_path / "cache", "a host that was offered none"
    disks.mounted = False
    assert scratch.cache(disks.root) == lasting
    disks.mounted, disks.free = True, 1e11
    assert scratch.cache(disks.root) == lasting
    disks.free = 2e12
    assert scratch.cache(disks.root) == disks.fast / "cache"
    disks.free = 1e11
    assert scratch.cache(disks.root) == disks.fast / "cache" and scratch.cache(disks.root, "a setup script") == lasting


def test_a_download_is_read_from_there_and_a_stop_loses_nothing_that_a_job_wrote(disks, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "COPIED_BYTES", 0)
    (tmp_path / "data").write_text("rows")
    source, private = {"kind": "download", "key": "k", "member": ""}, {"addresses": {"DATA": {}}}
    private["addresses"]["DATA"]["a/data"] = (tmp_path / "data").as_uri()

    def obtain():
        folder = Path(inputs.obtain(disks.root, "DATA", source, private).path)
        assert (folder / "a/data").read_text() == "rows" and (folder / "a/data").resolve().is_relative_to(disks.fast)
        return folder

    written = obtain() / "a/index"
    written.write_text("mine")
    shutil.rmtree(disks.fast)
    assert written.read_text() == "mine"
    obtain()
    (scratch.cache(disks.root) / "model").touch()
    cleanup.clean(disks.root, {}, {"jobs": [], "checkouts": []}, cache=True, unfetched=False)
    assert [path for path in disks.fast.rglob("*") if path.is_file()] == []
