"""The cap holds when the store, a ledger or the guard itself fails, and a job that only spins is noticed."""

import io
import os
import shutil
import signal
import time
import zipfile

import pytest

from gpuherd.agent.guard.ledger_copies import LedgerCopies
from gpuherd.agent.guard.ledgers import LedgerWriter
from gpuherd.agent.jobs import heartbeat
from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.protocol.damage import Damaged
from gpuherd.agent.store import objects
from gpuherd.agent.system import processes
from gpuherd.core.ssh import bootstrap
from gpuherd.core.ssh.agent_bundle import bundle
from gpuherd.provision.cluster import spending
from gpuherd.provision.tasks.views.status import show
from tests.faults.lab import spoil, work_dir
from tests.lone_job import supervised
from tests.rig import until

A_DOLLAR_A_SECOND = 3600
WORKS = 'trap \'touch "$OUTPUT_DIR/saved"; exit 1\' TERM; touch "$OUTPUT_DIR/began"; sleep 600 & wait'


@pytest.mark.parametrize("how", ["torn", "emptied", "removed", "rolled back", "store gone", "copy torn"])
def test_spend_never_goes_down_across_a_restart(tmp_path, how):
    store, now = objects.Folder(tmp_path / "store"), [0]
    objects.write(store, store_keys.LIMITS, Limits("local", 2, A_DOLLAR_A_SECOND, 1000)._asdict())

    def guard(node, boot):
        return LedgerWriter(store, node, node, boot, lambda: now[0], None, LedgerCopies(tmp_path / node))

    first, second = guard("node0", "a"), guard("node1", "a")
    first.look()
    ledger = store.path / store_keys.ledger("node0")
    early, now[0] = ledger.read_bytes(), 100
    second.close("idle", "")
    first.look()
    first.close("shutdown", "")
    if how == "store gone":
        shutil.rmtree(store.path)
    elif how == "rolled back":
        ledger.write_bytes(early)
    elif how == "copy torn":
        spoil(tmp_path / "node0", "torn")
    else:
        spoil(ledger, how)
        spoil(store.path / store_keys.ledger("node1"), how)
    now[0] = 0
    restarted = guard("node0", "b")
    restarted.look()
    assert 204 <= restarted.outlook.spent <= 215 and restarted.outlook.limits.budget == 1000


def test_a_torn_ledger_with_no_copy_is_not_a_spend_of_nothing(tmp_path):
    store = objects.Folder(tmp_path)
    objects.write(store, store_keys.LIMITS, Limits("local", 1, 1, 1)._asdict())
    store.put(store_keys.ledger("m"), b'{"node": "no')
    with pytest.raises(Damaged, match="the spend is unknown"):
        LedgerWriter(store, "node0", "m", "boot", lambda: 0)


def test_a_killed_guard_is_replaced_with_no_client_and_keeps_the_cap_with_the_store_gone(labs):
    lab = labs(hourly_usd=A_DOLLAR_A_SECOND, budget=1000)
    (node,) = lab.nodes
    job = lab.ok("deploy", WORKS, False)
    until((lab.job_folder(job) / "outputs/began").exists)
    spent = lab.ok("status")["spent_usd"]
    os.rename(lab.store, lab.root / "lost")
    processes.send([killed := node.guard()], signal.SIGKILL)
    until(lambda: node.guard() not in (None, killed) and any(lab.store.glob("nodes/ledgers/*.json")), 60)
    assert lab.ok("status")["spent_usd"] > spent > 0
    objects.write(objects.Folder(lab.store), store_keys.LIMITS, lab.limits._replace(budget=5)._asdict())
    until(lambda: not node.processes(), 60)
    assert (lab.job_folder(job) / "outputs/saved").exists()
    spent = lab.ok("status")["spent_usd"]
    shutil.rmtree(lab.store)
    shutil.rmtree(node.folder)
    assert lab.ok("status")["spent_usd"] >= spent, "this machine has a copy too"


@pytest.mark.heavy
def test_a_node_whose_guard_cannot_keep_the_books_stops_and_runs_no_job(labs):
    lab = labs(hourly_usd=1, budget=1)
    lab.ok("stop")
    shutil.rmtree(lab.store)
    (lab.nodes[0].folder / "ledgers.json").unlink()
    done = lab.do("deploy", WORKS, False)
    assert done.code in ("unguarded", "unreachable"), done
    until(lambda: not lab.nodes[0].processes(), 60)
    assert not list(work_dir(lab.nodes[0]).glob("jobs/*"))


def test_a_silent_guard_is_shown_gets_no_new_job_and_its_last_deadline_holds(labs, monkeypatch, capsys):
    lab = labs(hourly_usd=1, budget=1)
    (node,) = lab.nodes
    job = lab.ok("deploy", WORKS, False)
    until((lab.job_folder(job) / "outputs/began").exists)
    assert not lab.ok("status")["nodes"][0]["guard_silent"]
    processes.send(processes.family(None, [node.guard().pid]), signal.SIGSTOP)
    lab.clock_error = 60
    show(lab.ok("status"))
    assert "The guard of node0 is silent" in capsys.readouterr().out
    monkeypatch.setattr(spending, "_GUARD_SECONDS", 0)
    assert lab.do("deploy", "true", False).code == "unguarded"
    heartbeat.write(work_dir(node), heartbeat.Beat(time.monotonic() - 5, time.monotonic(), 60))
    until((lab.job_folder(job) / "outputs/saved").exists, 60)
    assert lab.ok("job", "wait") == 75 and lab.ok("jobs")[job]["cause"] == "budget"


@pytest.mark.parametrize("ever_beat", [True, False])
def test_a_queued_job_does_not_start_without_a_guard(tmp_path, ever_beat):
    if ever_beat:
        heartbeat.write(tmp_path, heartbeat.Beat(time.monotonic() - 60))
    ended = supervised(tmp_path, {"hourly_usd": 1})
    assert (ended["state"], ended["cause"]) == ("interrupted", "unguarded")


@pytest.mark.heavy
def test_a_job_that_shows_nothing_new_on_any_node_is_reported_and_then_ended(labs):
    lab = labs(nodes=2)
    script = """
    trap 'exit 1' TERM
    for step in $(seq $((35 * NODE_RANK))); do echo $step > metric; sleep 0.2; done
    touch "$OUTPUT_DIR/end"
    while :; do sleep 0.01; done
    """
    job = lab.ok("deploy", script, False, "hang_timeout: 6s")
    state = JobFolder(work_dir(lab.nodes[0]), job).saved_state
    until(lambda: (lab.job_folder(job, 1) / "outputs/end").exists() and state().get("hung_since"), 60)
    done = lab.do("job", "wait")
    assert done.value == 124 and lab.ok("jobs")[job]["cause"] == "hung" and not state()["hung_since"]


@pytest.fixture
def short_hours(monkeypatch):
    """Nodes get an agent for which half an hour is two seconds."""
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(bundle())) as real, zipfile.ZipFile(changed, "w") as quick:
        for name in real.namelist():
            more = b"\nREPORTED_AFTER, ENDED_AFTER = 2.0, 4.0\n" if name.endswith("/hangs.py") else b""
            quick.writestr(name, real.read(name) + more)
    monkeypatch.setattr(bootstrap, "cached_bundle", changed.getvalue)


@pytest.mark.heavy
def test_by_default_a_silent_job_is_ended_only_once_it_computes_on_no_node(labs, short_hours):
    lab = labs(nodes=2, hourly_usd=1, budget=1000)
    script = """
    trap 'touch "$OUTPUT_DIR/saved"; exit 1' TERM
    until [ $NODE_RANK = 0 ] || [ -e "$CACHE_DIR/rest" ]; do
        printf '%100000s' > /dev/null
    done
    sleep 600 & wait
    """
    job = lab.ok("deploy", script, False)
    state = JobFolder(work_dir(lab.nodes[0]), job).saved_state
    until(lambda: state().get("ended") or time.time() - (state().get("hung_since") or time.time()) > 8, 60)
    assert state()["state"] == "running", "it has been silent for twice the limit, but its second node works"
    (work_dir(lab.nodes[1]) / "cache/rest").touch()
    assert lab.do("job", "wait").value == 124 and lab.ok("jobs")[job]["cause"] == "hung"
    assert all((lab.job_folder(job, rank) / "outputs/saved").exists() for rank in (0, 1))
