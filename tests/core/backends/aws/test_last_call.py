"""A node is let go only if the store has everything, and the store is found again from the account alone."""

from types import SimpleNamespace

import pytest

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.budget import Ledger
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import objects
from gpuherd.core.backends.aws import last_call, mirrors
from gpuherd.core.backends.aws.bucket import FETCHED
from gpuherd.core.backends.aws.searching import past_clusters
from gpuherd.core.backends.interface import backend_for
from gpuherd.provision.results import retention
from tests.core.backends.aws.test_backend import make_backend  # noqa: F401
from tests.faults.test_parsers import REQUEST

WHOLE = {"complete": True, "state": {"state": "succeeded"}}


@pytest.fixture
def backend(make_backend):  # noqa: F811
    return make_backend()


def mirrored(backend, record, **ledger):
    store, machine = backend.store(), backend.inventory.nodes[0].id
    objects.write(store, store_keys.ledger(machine), Ledger("node0", 5, boot="b", **ledger)._asdict())
    objects.write(store, store_keys.roster("node0"), {"jobs": ["j"]})
    if record:
        objects.write(store, store_keys.record("j", "node0"), record)


@pytest.mark.parametrize(
    ("record", "ledger", "why"),
    [
        (WHOLE, {}, None),
        (WHOLE, {"running": False, "cause": "lost"}, "its guard went silent"),
        (None, {"running": False}, "does not have all of job j"),
        ({**WHOLE, "complete": False, "left": {"outputs/a": "Permission denied"}}, {"running": False}, "outputs/a of"),
        ({"complete": False, "state": {"state": "running"}}, {"running": False}, "job j has not ended"),
    ],
)
def test_a_node_with_an_only_copy_is_stopped_and_kept(backend, record, ledger, why):
    mirrored(backend, record, **ledger)
    if why:
        with pytest.raises(HerdError, match=f"node0 is kept: .*{why}"):
            last_call.let_go(backend.inventory, print)
    else:
        last_call.let_go(backend.inventory, print)
    assert backend.live_nodes()[0].state in ("stopping", "stopped")


def test_a_mirror_is_waited_for_as_long_as_it_gets_anywhere(backend, monkeypatch):
    mirrored(backend, {**WHOLE, "complete": False})
    store, steps = backend.store(), iter(range(4))

    def upload(_):
        step = next(steps)
        store.put(f"{store_keys.file_set('j', 'node0')}parts/{step}", b"part")
        if step == 3:
            mirrored(backend, WHOLE)

    monkeypatch.setattr(last_call, "_end_jobs", lambda *_: True)
    monkeypatch.setattr(mirrors, "_STALLED_SECONDS", -1)
    monkeypatch.setattr(mirrors, "sleep", upload)
    last_call.let_go(backend.inventory, print)
    assert list(steps) == []


def test_only_a_job_that_is_all_home_is_tagged_to_expire(backend, cloud, tmp_path, monkeypatch):
    store, jobs = backend.store(), [{"id": name, "attempts": [], "nodes": []} for name in ("home", "away")]
    for job in jobs:
        record = {"complete": True, "request": REQUEST, "state": {"state": "succeeded", "attempts": [], "ended": 1}}
        objects.write(store, store_keys.record(job["id"], "node0"), record)
        store.put(f"{store_keys.file_set(job['id'], 'node0')}parts/1", b"part")
    monkeypatch.setattr(retention.stored, "earlier_clusters", lambda _: [])
    monkeypatch.setattr(retention.download, "is_fetched", lambda job, _: job["id"] == "home")
    stack = SimpleNamespace(runs=tmp_path)
    retention.let_expire(SimpleNamespace(inventory=backend.inventory, backend=backend, stack=stack), jobs)
    s3, keys = cloud.client("s3"), store.listing(store_keys.RESULTS)
    tagged = [
        key for key in keys if s3.get_object_tagging(**store.bucket, Key=store.prefix + key)["TagSet"] == [FETCHED]
    ]
    assert tagged == [key for key in keys if "/home/" in key] and len(tagged) == 3


def test_only_the_callers_own_destroyed_clusters_of_that_stack_are_found(backend, account):
    mirrored(backend, WHOLE, hourly_usd=2)
    store = backend.store()
    for owner, stack, live, found in [
        ("user/moto", "lab/own", False, True),
        ("user/ann", "lab/own", False, False),
        ("user/moto", "other/own", False, False),
        ("user/moto", "lab/own", True, False),
    ]:
        objects.write(store, store_keys.OWNER, {"owner": owner, "stack": stack})
        store.put(store_keys.SETTINGS, b"{}") if live else store.delete(store_keys.SETTINGS)
        past = past_clusters.find(account, "lab", "own")
        assert [(each.inventory.store, each.began) for each in past] == [(backend.inventory.store, 5)] * found
        assert all(backend_for(each.inventory).store().get(store_keys.record("j", "node0")) for each in past)
