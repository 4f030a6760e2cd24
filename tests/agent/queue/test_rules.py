"""The journal and what follows from it: by table, and on seeded random histories."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuherd.agent.protocol import kinds
from gpuherd.agent.protocol.batches import is_stalled
from gpuherd.agent.protocol.early_stopping import curve_of
from gpuherd.agent.protocol.records import Outcome
from gpuherd.agent.queue import rules
from gpuherd.agent.queue.booking import Claim
from gpuherd.agent.queue.journal import Began, Booked, Ended, Gathered, Journal, Lost, Released, Unbooked
from gpuherd.provision.jobs import losses

CLAIM = Claim("node1", "m", [0], 1000, 1000, 0)
INPUT = {"kind": "job", "job": "parent", "path": ""}


def batch(jobs="abcde", inputs=(), queued=5.0, **more):
    about = {"id": "a", "vars": {}, "secrets": [], "nodes": [], "hourly_usd": 2, "queued": queued, "name": "lr"}
    about |= {"needs": {"nodes": 1}, "stop_early": {"metric": "loss"}}
    members = [{"id": job, "vars": {"N": job}, **more} for job in jobs]
    return {"version": 2, "request": {"about": about, "inputs": dict.fromkeys(inputs, INPUT)}, "jobs": members}


def as_lines(events):
    return "".join(f"{json.dumps(kinds.encode(event))}\n" for event in events).encode()


def journal(*events, **options):
    found = Journal(batch(**options))
    found.replay(as_lines(events))
    return found


def booked(job):
    return Booked(job, [CLAIM], [0.25], 0)


def ended(job, state="failed", code=1, **more):
    return Ended(job, Outcome(state, code, "It broke.", cause="script").as_state(9), **more)


@pytest.mark.parametrize(
    ("events", "state", "nodes", "price"),
    [
        ([], "queued", [], 2),
        ([booked("a")], "queued", [], 2),
        ([booked("a"), Unbooked("a")], "queued", [], 2),
        ([booked("a"), Began("a")], "running", ["node1"], 0.5),
        ([booked("a"), Began("a"), ended("a")], "failed", ["node1"], 0.5),
        ([booked("a"), ended("a")], "failed", [], 2),
        ([ended("a", "cancelled"), booked("a"), Began("a"), ended("a")], "cancelled", [], 2),
    ],
)
def test_a_job_has_nodes_once_they_have_it_and_its_first_end_stands(events, state, nodes, price):
    record = journal(*events).record("a")
    assert (record["state"], record["nodes"], record["hourly_usd"], record["vars"]) == (state, nodes, price, {"N": "a"})


def test_a_journal_of_version_1_reads_the_same():
    lines = [
        {"after": []},
        {"job": "a", "claims": [list(CLAIM[:6])], "shares": [0.25], "lane": 0},
        {"job": "a", "began": 1.0},
        {"job": "a", "ended": ended("a").state, "last_line": "oops"},
        {"job": "b", "claims": [list(CLAIM[:6])], "shares": [0.25], "lane": 0},
        {"job": "b", "claims": []},
        {"released": True},
    ]
    old = Journal(batch())
    old.replay("".join(f"{json.dumps(line)}\n" for line in lines).encode())
    new = journal(booked("a"), Began("a"), ended("a", last_line="oops"), booked("b"), Unbooked("b"), Released())
    assert vars(old) == vars(new)


EVENTS = st.lists(
    st.one_of(*(st.sampled_from("abcz").map(kind) for kind in (booked, Unbooked, Began, ended))), max_size=20
)


@given(EVENTS, st.data())
def test_a_journal_read_in_pieces_or_with_a_torn_line_says_the_same(events, data):
    whole, lines = journal(*events), as_lines(events)
    pieces, cut = Journal(batch()), data.draw(st.integers(0, len(lines)))
    read = pieces.replay(lines[:cut])
    pieces.replay(b'{"kind": "Ended", "jo\n' + lines[read:])
    assert vars(pieces) == vars(whole)
    assert whole.ended.keys().isdisjoint({*whole.waiting, *whole.running})
    assert whole.waiting.keys().isdisjoint(whole.running)


@pytest.mark.parametrize(
    ("events", "seen", "taken"),
    [
        (None, None, True),
        (None, {"queued": 0, "waiting": False}, True),
        ([], None, False),
        ([ended("a")], {"queued": 5.0, "waiting": False}, True),
        ([booked("a"), Began("a")], {"queued": 5.0, "waiting": False}, True),
        ([ended("a")], {"queued": 4.0, "waiting": False}, False),
        ([ended("a")], {"queued": 5.5, "waiting": False}, True),
        ([booked("a"), Began("a")], {"queued": 5.5, "waiting": False}, False),
        ([], {"queued": 5.0, "waiting": True}, True),
        ([booked("a")], {"queued": 5.0, "waiting": True}, False),
        ([ended("a", "cancelled")], {"queued": 5.0, "waiting": True}, False),
    ],
)
def test_a_job_is_taken_again_only_if_it_is_as_the_client_saw_it(events, seen, taken):
    again = batch("a", queued=6.0, **({"follows": seen} if seen else {}))
    admitted, refused = rules.admit(again, lambda job: None if events is None else journal(*events))
    assert (len(admitted["jobs"]), refused) == ((1, []) if taken else (0, ["a"]))


@given(st.lists(st.sampled_from(["look", "resume"]), max_size=12), st.randoms(use_true_random=False))
def test_of_clients_who_saw_the_same_turn_one_resumes_it(steps, dice):
    latest, looks, followed = journal(jobs="a"), [5.0], []
    for step in steps:
        if step == "look":
            looks.append(latest.queued)
            continue
        seen = dice.choice(looks)
        admitted, _ = rules.admit(
            batch("a", queued=seen + 1, follows={"queued": seen, "waiting": False}), {"a": latest}.get
        )
        if admitted["jobs"]:
            latest = Journal(admitted)
            followed.append(seen)
    assert len(followed) == len(set(followed))
    assert bool(followed) == ("resume" in steps)


@pytest.mark.parametrize(
    ("events", "held"),
    [
        ([ended("a"), ended("b"), ended("c")], True),
        ([ended("a"), ended("b")], False),
        ([ended("a"), ended("b"), ended("d")], False),
        ([ended("a"), ended("b"), ended("c", code=2)], False),
        ([ended("a"), ended("b"), ended("c", "cancelled")], False),
        ([ended("a"), ended("b"), ended("c"), ended("d", "succeeded", 0)], False),
        ([ended("a"), ended("b"), ended("c"), Released()], False),
    ],
)
def test_a_sweep_is_held_if_its_first_runs_fail_alike_and_none_succeeds(events, held):
    outcome = rules.hold(journal(*events))
    assert bool(outcome) == held
    assert not held or "fab resume --name lr --code FOLDER" in outcome.remedy


def parent(state, cause="", queued=1.0):
    return {"id": "parent", "state": state, "cause": cause, "reason": "", "queued": queued}


@pytest.mark.parametrize(
    ("first", "second", "state", "stalled"),
    [
        (parent("succeeded"), parent("succeeded"), None, False),
        (parent("succeeded"), parent("running"), "queued", False),
        (parent("queued"), parent("succeeded"), "queued", False),
        (parent("running"), parent("interrupted"), "queued", True),
        (parent("queued", "held"), parent("succeeded"), "queued", True),
        (None, parent("succeeded"), "queued", True),
        (parent("interrupted"), parent("failed"), "cancelled", False),
        (parent("cancelled"), parent("running"), "cancelled", False),
        (parent("succeeded"), parent("unknown"), "cancelled", False),
    ],
)
def test_a_job_waits_for_its_parents_and_is_cancelled_only_if_one_did_wrong(first, second, state, stalled):
    outcome = rules.dependency(journal(inputs="XY"), {"X": first, "Y": second})
    assert (outcome and outcome.state, bool(outcome) and is_stalled(outcome.as_state())) == (state, stalled)


@pytest.mark.parametrize(
    ("events", "now", "lacking"),
    [
        ([], parent("succeeded"), ["X"]),
        ([Gathered("X", INPUT, 1.0)], parent("succeeded"), []),
        ([Gathered("X", INPUT, 1.0)], None, []),
        ([Gathered("X", INPUT, 1.0)], parent("running", queued=2.0), ["X"]),
        ([Gathered("X", INPUT, 1.0), booked("a"), Began("a"), ended("a")], parent("running", queued=2.0), []),
        ([Gathered("X", INPUT, None)], parent("failed", queued=2.0), []),
    ],
)
def test_a_batch_follows_its_parent_until_its_first_job_starts(events, now, lacking):
    assert rules.to_gather(journal(*events, inputs="X"), {"X": now}) == lacking


def test_a_running_job_is_judged_beside_those_that_have_ended():
    def curve(floor, reports):
        return curve_of([floor + 1 / step for step in range(1, reports + 1)], True, None)

    done = [
        ended(job, "succeeded", 0, curve=rules.last_curve(curve(n, 40), "succeeded")) for n, job in enumerate("abc")
    ]
    stopped = rules.stop_early(journal(*done), {"d": curve(90, 21), "e": curve(0, 21), "a": curve(99, 21)})
    assert {job: outcome.cause for job, outcome in stopped.items()} == {"d": "stopped-early"}


def after_losses(*saves, cause="lost"):
    """The journal of the next turn of a spot job that has run for 100 seconds each time. It saved at these seconds."""
    turn = batch("a")
    turn["request"]["about"] |= {"spot": True}
    for number, saved in enumerate(saves, 1):
        found, start = Journal(turn), 1000 * number
        attempts = [*turn.get("attempts", []), {"began": start - 5, "started": start, "ended": start + 100}]
        state = Outcome("interrupted", cause=cause).as_state(start + 100)
        found.take(booked("a"))
        end = rules.ending(found, Ended("a", state | {"attempts": attempts, "saved_at": saved and start + saved}))
        found.replay(as_lines([end]))
        if not found.lost:
            return None
        turn = rules.next_turn(found, "a", now=0)
    return Journal(turn)


def test_a_lost_job_goes_back_to_its_nodes_unless_it_was_stopped_or_keeps_saving_nothing():
    turn = after_losses(70, None, -900)
    assert (turn.about["nodes"], len(turn.batch["attempts"]), turn.request("a")["about"]["vars"]) == (
        ["node1"],
        3,
        {"N": "a"},
    )
    assert turn.queued > 5 and [loss["work_seconds"] for loss in turn.about["losses"]] == [30, 100, 100]
    held = {
        saves: rules.hold(after_losses(*saves)) is not None
        for saves in [(None, None), (None, None, None), (70, -900, -1900, None), (None, None, 70, None, None)]
    }
    assert list(held.values()) == [False, True, True, False]
    causes = ("spot", "lost", "shutdown", "budget", "idle", "requested", "cut-off")
    assert [cause for cause in causes if after_losses(70, cause=cause)] == ["spot", "lost", "shutdown"]
    on_demand = Ended("a", Outcome("interrupted", cause="lost").as_state(9))
    assert not isinstance(rules.ending(journal(booked("a")), on_demand), Lost)


def test_the_time_that_a_lost_job_has_run_adds_up():
    assert after_losses(70, 70, 70).request("a")["seconds_run"] == 300


@pytest.mark.parametrize(("cause", "listed"), [("spot", 1), ("lost", 1), ("shutdown", 0)])
def test_a_shutdown_is_not_listed_as_a_loss(cause, listed):
    assert len(losses.of_job(after_losses(70, cause=cause).record("a"))) == listed
