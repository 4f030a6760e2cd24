"""The agent's answers, where the moment that matters cannot be arranged on a live node."""

import os

from gpuherd.agent import serve


def test_a_job_that_is_withdrawn_at_the_second_try_has_its_cause(tmp_path, monkeypatch):
    tries = []
    monkeypatch.setattr(serve.batches, "withdraw", lambda root, ids, outcome, now: tries.append(outcome) or [])
    monkeypatch.setattr(serve.batches, "records", lambda root, ids: [{"state": "queued"}] * (len(tries) < 2))
    reading, writing = os.pipe()
    with open(reading, "rb") as incoming, open(writing, "wb") as outgoing:
        serve.Server(tmp_path, incoming, outgoing).withdraw(["job"], "cancelled", "You asked.")
    assert [each.cause for each in tries] == ["requested"] * 2
