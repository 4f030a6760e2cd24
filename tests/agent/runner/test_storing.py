"""A spot job starts nothing that the store does not know of, and succeeds only once the store has its files."""

import pytest

from gpuherd.agent.jobs import last_files
from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.store_records import state_of
from gpuherd.agent.runner import peers, supervisor
from gpuherd.agent.store import job_records, objects
from tests.lone_job import request_for, supervised

ATTEMPT = {"began": 1, "started": 1, "ended": 2, "exit_code": 0, "hourly_usd": 0, "succeeded": True}


@pytest.fixture
def job(tmp_path):
    job = JobFolder(tmp_path, "j")
    with job.claim(request_for({"spot": True})):
        job.update(state="running", attempts=[ATTEMPT])
        yield job


@pytest.mark.parametrize(
    ("patience", "is_asked_to_stop", "stored_attempt", "cause"),
    [
        (0, False, None, "store"),
        (0, False, {"began": 0}, "store"),
        (60, False, ATTEMPT, None),
        (60, True, ATTEMPT, None),
    ],
)
def test_a_success_stands_only_if_the_store_has_the_files_of_that_attempt(
    job, monkeypatch, patience, is_asked_to_stop, stored_attempt, cause
):
    monkeypatch.setattr(supervisor, "STORE_PATIENCE", patience)
    monkeypatch.setattr(supervisor.Supervisor, "_attempt", lambda self: None)
    if stored_attempt:
        last_files.note_stored(job, {"attempts": [stored_attempt]})
    running = supervisor.Supervisor(job, peers.Leader([], "", job.root, print), {})
    monkeypatch.setattr(running, "_meet_peers", lambda: None)
    if is_asked_to_stop:
        job.ask_to_stop("interrupted", "AWS took it back.", cause="spot")
    outcome = running._work()
    assert (outcome.state, outcome.cause) == (("interrupted", cause) if cause else ("succeeded", ""))


def test_an_attempt_that_the_store_cannot_be_told_of_does_not_start(tmp_path):
    (tmp_path / "a file").touch()
    objects.note_for_node(tmp_path, {"folder": str(tmp_path / "a file")})
    state = supervised(tmp_path, {"spot": True})
    assert (state["state"], state["cause"], state["attempts"][0]["started"]) == ("interrupted", "store", None)
    assert "The job waits for the results store." in (tmp_path / "jobs/j/setup.txt").read_text()


def test_a_slow_mirror_does_not_write_over_the_record_of_a_later_attempt(job, tmp_path):
    store, before = objects.Folder(tmp_path / "store"), {"request": job.request, "state": job.saved_state()}
    job.update(attempts=[ATTEMPT, ATTEMPT])
    job_records.write_state(store, job, "node0", job.request, job.saved_state())
    job_records.write(store, job, "node0", before)
    assert len(objects.read(store, store_keys.record("j", "node0"))["state"]["attempts"]) == 2


@pytest.mark.parametrize(
    ("second", "expected"),
    [((7, True), "succeeded"), ((7, False), "running"), ((6, True), "running"), (None, "running")],
)
def test_the_stores_records_show_a_success_once_every_node_has_stored_the_files_of_that_turn(second, expected):
    def record(queued, has_last_files):
        state = {"state": "running", "phase": "storing", "attempts": [ATTEMPT]}
        request = {"about": {"nodes": ["node0", "node1"], "queued": queued}}
        return {"request": request, "state": state, "has_last_files": has_last_files}

    by_node = {"node0": record(7, True), **({"node1": record(*second)} if second else {})}
    assert state_of(by_node["node0"], by_node)["state"] == expected
