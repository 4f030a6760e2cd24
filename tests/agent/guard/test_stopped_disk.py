"""What decides whether a stopped node may be terminated."""

import os

import pytest

from gpuherd.agent.guard import home_folder, stopped_disk
from gpuherd.agent.protocol.budget import DAY, Ledger, StoredLedger
from gpuherd.agent.store.objects import Folder
from gpuherd.agent.system import disk
from gpuherd.core.limits import limits_for
from gpuherd.core.spec import ClusterSpec

DISK = 0.4 / 24
"""Dollars an hour, so that the default budget keeps it for 50 days."""


@pytest.mark.parametrize(
    ("config", "results_age", "days"),
    [
        ({}, 0, 50),
        ({"budget": 100}, 0, 250),
        ({"deleteAfter": "2d"}, 0, 2),
        ({"deleteAfter": "60d"}, 0, 50),
        ({"deleteAfter": "60d", "budget": "none"}, 0, 60),
        ({"keepResults": "7d"}, None, 50),
        ({"keepResults": "none"}, 400, 50),
        ({"keepResults": "7d"}, 0, None),
        ({"deleteAfter": "2d", "keepResults": "90d"}, 89, None),
        ({}, 400, 50),
        ({"deleteAfter": "none"}, 0, None),
        ({"budget": "none"}, 0, None),
    ],
)
def test_a_disk_lasts_as_long_as_the_budget_and_never_outlives_the_stores_copy(config, results_age, days):
    limits, now = limits_for(ClusterSpec.from_config(config), 1, 0.55, DISK), 1000 * DAY
    since = None if results_age is None else now - results_age * DAY
    ledger = Ledger("node0", 0, running=False, stopped_hourly_usd=DISK, stored_since=since)
    planned = stopped_disk.planned(limits, ledger, [StoredLedger(ledger, 0)], now)
    assert planned.kept_for == (days and pytest.approx(days * DAY, abs=stopped_disk.LATE_SECONDS + 1))
    assert bool(planned.kept_because) == (days is None)


@pytest.mark.parametrize(
    ("config", "days", "kept"), [({}, 1, True), ({}, 91, False), ({"keepResults": "7d"}, 91, True)]
)
def test_a_job_that_the_store_lacks_keeps_the_disk_unless_it_expired_after_a_fetch(tmp_path, config, days, kept):
    root, store = tmp_path / "home/.gpuherd", Folder(tmp_path / "store")
    (job := root / "jobs/j").mkdir(parents=True)
    about = {"id": "j", "workload": "w", "nodes": ["node0"], "submitted": store.now() - days * DAY, "cluster": "c"}
    disk.write_json(job / "request.json", {"about": about, "rank": 0, "checkout": "w", "code": ""})
    disk.write_json(job / "state.json", {"state": "succeeded", "ended": 1, "attempts": []})
    for name in ("lock", "setup.txt"):
        (job / name).touch()
    limits = limits_for(ClusterSpec.from_config(config), 1, 0.55, DISK)
    assert bool(stopped_disk.contents(root, root.parent, store, Ledger("node0", 0), limits).unstored) == kept


@pytest.mark.parametrize(
    ("path", "counts"),
    [
        ("notes.txt", True),
        ("repo/.git/HEAD", True),
        (".bashrc", True),
        (".ssh/id_ed25519", True),
        (".ssh/authorized_keys", False),
        (".cache/huggingface/model", False),
        (".bash_history", False),
        (".gpuherd/jobs/a/log.txt", False),
    ],
)
def test_what_the_user_wrote_at_home_is_found_whatever_its_date(tmp_path, path, counts):
    (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("mine")
    os.utime(file, (0, 0))
    written = file.stat().st_ctime
    assert home_folder.first_own_file(tmp_path, tmp_path / ".gpuherd", written - 1) == path * counts
    assert home_folder.first_own_file(tmp_path, tmp_path / ".gpuherd", written + 1) == "", "it came with the image"
