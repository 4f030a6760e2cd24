"""The guard's decisions, alone and over whole simulated lives of a cluster."""

import time

import pytest

from gpuherd.agent.guard import ledgers
from gpuherd.agent.protocol import budget
from gpuherd.agent.protocol.budget import Ledger, Limits, StoredLedger
from gpuherd.agent.store import objects
from tests.agent.guard.simulation import DISK_SHARE, YEAR, World, history, year
from tests.agent.guard.spot_simulation import SpotWorld, spot_history

REAL_TIME = time.time


@pytest.fixture(autouse=True)
def _records_stay_records(monkeypatch):
    """Turning them into JSON and back, and checking that, would take half of the time."""
    for kind in (Ledger, Limits):
        monkeypatch.setattr(kind, "_asdict", lambda self: self)
    monkeypatch.setattr(objects, "write", lambda store, key, record: store.put(key, record))
    monkeypatch.setattr(objects, "read_intact", lambda store, key, shape: store.get(key))
    monkeypatch.setattr(ledgers, "decode", lambda kind, record: record)


def overspent(seeds, monkeypatch, history=history):
    found = {}
    for seed in seeds:
        world = history(seed)
        monkeypatch.setattr(time, "time", lambda world=world: world.now + world.wall_clock)
        world.run()
        if (excess := world.spent - world.unseen - world.allowed) > 0:
            found[seed] = round(excess, 1)
    monkeypatch.setattr(time, "time", REAL_TIME)
    return found


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.heavy)])
def test_no_history_overspends(count, monkeypatch):
    assert overspent(range(count), monkeypatch) == {}


def test_a_replacement_near_the_cap_and_a_hang_after_a_cut_do_not_overspend(monkeypatch):
    assert overspent([3866, 4911, 6116, 6492], monkeypatch) == {}


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (StoredLedger, "settled", lambda self, limits: self.ledger),
        (Limits, "reserve", property(lambda self: self.grace)),
        (budget, "spent", lambda limits, entries: max(entry.settled(limits).usd for entry in entries)),
    ],
    ids=["silent nodes are free", "no time to save", "peers are not counted"],
)
def test_the_simulation_catches_a_careless_guard(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    assert overspent(range(25), monkeypatch)


@pytest.mark.heavy
def test_no_history_of_losses_failed_boots_and_price_changes_overspends(monkeypatch):
    assert overspent(range(10_000), monkeypatch, spot_history) == {}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Ledger, "is_open", property(lambda self: self.running)),
        (ledgers, "_closed", lambda entry, *_: entry.ledger._replace(running=False, awaits_successor=False)),
        (ledgers, "PRICE_DELAY", 0),
        (Limits, "buys", lambda self, usd: usd * 3600 / (0.7 * self.hourly_usd * self.nodes)),
    ],
    ids=["a notice ends the account", "failed boots are free", "the history is up to date", "the price will not rise"],
)
def test_the_simulation_catches_a_careless_spot_guard(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    assert any(overspent([seed], monkeypatch, spot_history) for seed in range(1000))


@pytest.mark.heavy
def test_on_spot_a_budget_buys_the_hours_that_the_spot_price_gives_and_a_loss_costs_minutes():
    world = SpotWorld(0, 3 * 3600, 1, share=0.25)
    world.at(3600, world.notice)
    world.at(7200, world.loss)
    world.run()
    assert 0.85 * world.allowed < world.spent <= world.allowed
    assert sum(machine.ran for machine in world.machines) > 3.4 * 3 * 3600
    closed = [entry.ledger for entry in ledgers.read_ledgers(world.bucket).values()]
    assert [each.follows for each in closed] == ["", "spot", "lost"]
    assert [(each.cause, each.is_open) for each in closed[:2]] == [("spot", False), ("lost", False)]


def overspent_in_a_year(seeds):
    """Only a disk that holds the only copy of something may take the bill past the cap."""
    found = {}
    for seed in seeds:
        world = year(seed)
        world.run()
        bill = world.spent - world.unseen + world.disks(YEAR) - world.kept_disks(YEAR)
        if bill > world.allowed:
            found[seed] = round(bill - world.allowed, 1)
    return found


@pytest.mark.parametrize("count", [30, pytest.param(400, marks=pytest.mark.heavy)])
def test_the_cap_holds_for_a_year_with_the_stopped_disks(count):
    assert overspent_in_a_year(range(count)) == {}


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Ledger, "after_rest", lambda self, seconds: self),
        (Limits, "set_aside", 0),
    ],
    ids=["stopped disks are free", "nothing is set aside"],
)
def test_the_simulated_year_catches_a_careless_guard(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    assert any(overspent_in_a_year([seed]) for seed in range(60))


@pytest.mark.parametrize(("idle_after", "least_days"), [(1800, 47), (None, 2.9)])
def test_a_forgotten_default_stack_keeps_its_disk_for_as_long_as_the_budget_pays(idle_after, least_days):
    world = World(0, 20 / 0.547 * 3600, 1, DISK_SHARE)
    world.scheduler_works = False  # Or it cuts off a last mirror that takes all of its time, and the disk is kept.
    if idle_after:
        world.at(idle_after, world.idle_stop)
    world.run()
    (machine,) = world.machines
    assert machine.ended - machine.stopped > least_days * budget.DAY
    assert 0.99 * world.allowed < world.spent + world.disks(YEAR) <= world.allowed


def test_a_node_that_runs_on_brings_the_deletion_of_a_stopped_one_forward():
    world = World(0, 10 * 3600, 2, DISK_SHARE)
    world.scheduler_works = False
    world.at(1800, lambda: world.machines[1].wind_down("idle", 5))
    world.run()
    assert all(machine.gone for machine in world.machines)
    assert world.spent + world.disks(YEAR) <= world.allowed


@pytest.mark.parametrize("nodes", [1, 2, 4])
@pytest.mark.parametrize("worth", [3600, 7200])
@pytest.mark.parametrize("others_idle", [False, True])
def test_nine_tenths_of_a_budget_worth_an_hour_are_spent_before_sigterm(nodes, worth, others_idle):
    world, at_sigterm = World(0, worth, nodes), []
    first = world.machines[0]
    wind_down = first.wind_down
    first.wind_down = lambda *why: (at_sigterm.append(world.spent), wind_down(*why))
    for machine in world.machines[1:] if others_idle else ():
        world.at(1800, lambda machine=machine: machine.wind_down("idle", 5))
    world.run()
    assert 0.9 * world.allowed <= at_sigterm[0] < world.spent <= world.allowed


@pytest.mark.parametrize("backend", ["aws", "local"])
def test_a_budget_worth_150_seconds_leaves_time_to_run_and_a_full_minute_to_save(backend):
    limits = Limits(backend, 2, 12.0, budget=1.0)
    assert (limits.worth, limits.grace) == (150, 60)
    assert limits.worth - limits.reserve >= 50


def test_the_warning_comes_at_four_fifths_and_always_before_the_stop():
    large, small = Limits("aws", 1, 1.0, budget=20), Limits("aws", 1, 24.0, budget=1)
    assert [large.nearly_spent(usd) for usd in (15.9, 16.0)] == [False, True]
    assert small.nearly_spent(0.9 * (small.worth - small.reserve) / 150) and not small.nearly_spent(0.2)


def test_a_free_node_has_no_cap_and_one_with_no_limit_no_lease():
    assert budget.seconds_left(Limits("local", 2, 0, budget=20), []) == budget.FOREVER
    assert not Limits("aws", 1, 1.0).leased
    assert Limits("aws", 1, 1.0, idle_timeout=1800).leased and Limits("aws", 1, 1.0, spot=True).leased


def test_a_lost_node_is_charged_until_its_lease_ends_and_a_stopped_one_is_not():
    limits, ledger = Limits("aws", 1, 2.0, budget=20), Ledger("node0", 0, usd=5, hourly_usd=2)
    assert [budget.spent(limits, [StoredLedger(ledger, age)]) for age in (0, 900, 86400)] == [5, 5.5, 6]
    assert budget.spent(limits, [StoredLedger(ledger._replace(running=False), 86400)]) == 5


def test_a_waiting_rank_is_not_idle_while_another_node_of_its_job_works():
    working, jobless = (StoredLedger(Ledger("node1", 0, quiet=quiet), 5) for quiet in (10, None))
    assert budget.idle_for(2000, True, [working, jobless]) == 15
    assert budget.idle_for(2000, True, [jobless]) == 2000
    assert budget.idle_for(2000, False, [working]) == 2000
