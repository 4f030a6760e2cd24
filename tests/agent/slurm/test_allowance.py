"""Allocations that share one budget, on a clock that the test turns."""

import random
from types import SimpleNamespace

import pytest

from gpuherd.agent.guard import on_host
from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.slurm import allowance, turns
from gpuherd.agent.slurm.allowance import Allowance
from tests.hooks import Hook

PRICE = 36
"""A cent for each GPU-second."""


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, time=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr(allowance, "time", clock)
    monkeypatch.setattr("os.fsync", lambda _: None)
    return clock


def set_budget(root, usd):
    on_host.keep_limits(root, Limits("slurm", nodes=1, hourly_usd=PRICE, budget=usd)._asdict())


@pytest.mark.parametrize("budget", [5, 20, 80])
def test_jobs_that_come_and_go_spend_most_of_the_budget_and_no_more(tmp_path, clock, budget):
    chance = random.Random(budget)
    set_budget(tmp_path, budget)
    ends, spent = {Allowance(tmp_path, "first", 1): float("inf")}, 0
    assert next(iter(ends)).open()
    while ends:
        if chance.random() < 0.02:
            new = Allowance(tmp_path, f"job{clock.now}", chance.choice([1, 4, 8]))
            ends[new] = clock.now + (chance.randrange(10, 900) if new.open() else 0)
        for each in list(ends):
            if verdict := each.verdict():
                ends[each] = min(ends[each], clock.now + int(verdict[1]))
            if ends[each] <= clock.now:
                each.close()
                del ends[each]
        spent += sum(each.hourly_usd for each in ends) / 3600
        clock.now += 1
    assert allowance.ledger(tmp_path).usd == pytest.approx(spent)
    assert 0.8 * budget < spent <= budget


def test_of_all_the_jobs_that_see_the_budget_run_low_one_tells_the_hook(tmp_path):
    limits = Limits("slurm", nodes=1, hourly_usd=PRICE, budget=100)
    with Hook() as hook:
        on_host.set_limits(tmp_path, {**limits._asdict(), "notify": {"url": hook.url, "stack": "lab/campus"}})
        for name in ("one", "two"):
            turns.tell_of_budget(JobFolder(tmp_path, name), limits, spent=81)
    assert [event["text"].partition(" The")[0] for event in hook.events] == [
        "lab/campus: $81.00 of the $100 budget is spent."
    ]


def test_a_killed_allocation_stops_counting_and_a_higher_budget_reaches_one_that_runs(tmp_path, clock):
    set_budget(tmp_path, 20)
    killed, running = Allowance(tmp_path, "killed", 1), Allowance(tmp_path, "running", 1)
    assert killed.open() and running.open()
    set_budget(tmp_path, 1000)
    clock.now = 3600
    assert running.verdict() is None
    assert allowance.ledger(tmp_path).usd == pytest.approx(36 + 0.3)
