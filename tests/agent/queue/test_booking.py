"""Which jobs start: by example, and on seeded random clusters and queues."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuherd.agent.queue.booking import WHOLE, NodeSize, Wish, decide, fits, share_of_node

FOUR = {"node0": NodeSize("a", [0, 1, 2, 3], 16, 64)}
TWO_NODES = {**FOUR, "node1": NodeSize("b", [0, 1, 2, 3], 16, 64)}


def wish(job, gpus=1, nodes=1, cpus=1, memory=0, pinned=()):
    return Wish(job, {"nodes": nodes, "gpus": gpus, "cpus": cpus, "memory": memory}, pinned)


def claims_of(started):
    return [claim for claims in started.values() for claim in claims]


def cards(started):
    return {job: [(claim.node, *claim.cards) for claim in claims] for job, claims in started.items()}


@pytest.mark.parametrize(("share", "together"), [(1, 4), (2, 2), (3, 1), (0.5, 8), (0.3, 12), (0.1, 40), (0.333, 12)])
def test_as_many_start_as_the_cards_hold(share, together):
    assert len(decide(FOUR, [], [wish(str(n), share, cpus=0) for n in range(50)])) == together


def test_cores_and_memory_are_booked_too():
    assert len(decide(FOUR, [], [wish(str(n), 0, cpus=5) for n in range(9)])) == 3
    assert len(decide(FOUR, [], [wish(str(n), 0, memory=30) for n in range(9)])) == 2


def test_shares_fill_one_card_before_they_take_the_next():
    started = decide(FOUR, [], [wish("a", 0.5), wish("b", 0.25), wish("c", 0.25), wish("d", 3)])
    assert cards(started) == {**{key: [("node0", 0)] for key in "abc"}, "d": [("node0", 1, 2, 3)]}


def test_a_small_job_passes_a_large_one_only_with_what_that_cannot_use():
    booked = claims_of(decide(FOUR, [], [wish("running")]))
    assert [*decide(FOUR, booked, [wish("large", 4), wish("one card"), wish("no card", 0)])] == ["no card"]
    assert [*decide(FOUR, booked, [wish("card 0", [0]), wish("any card")])] == ["any card"]


def test_a_job_that_cannot_fit_holds_up_nobody():
    assert not fits(wish("huge", 5), TWO_NODES)
    assert [*decide(TWO_NODES, [], [wish("huge", 5), wish("small")])] == ["small"]


def test_nodes_on_one_machine_share_its_cards():
    sizes = dict.fromkeys(("node0", "node1"), FOUR["node0"])
    assert len(decide(sizes, [], [wish(str(n)) for n in range(9)])) == 4
    assert cards(decide(sizes, [], [wish("both", "all", nodes=2)])) == {"both": [("node0", 0, 1), ("node1", 2, 3)]}


def test_a_pinned_job_waits_for_its_node():
    booked = claims_of(decide(TWO_NODES, [], [wish("running", 4, pinned=["node1"])]))
    assert cards(decide(TWO_NODES, booked, [wish("back", pinned=["node1"]), wish("any")])) == {"any": [("node0", 0)]}


def test_a_job_pays_for_its_part_of_the_cards_or_else_of_the_cores():
    started = decide(FOUR, [], [wish("a", 0.25), wish("b", 2), wish("c", 0, cpus=2)])
    assert [share_of_node(claim, FOUR) for claim in claims_of(started)] == [1 / 16, 1 / 2, 1 / 8]


@st.composite
def clusters(draw):
    size = st.tuples(st.integers(0, 4), st.integers(1, 8), st.integers(4, 16))
    machines = [
        NodeSize(f"m{n}", range(each[0]), *each[1:])
        for n, each in enumerate(draw(st.lists(size, min_size=1, max_size=3)))
    ]
    return {
        f"node{n}": each for n, each in enumerate(draw(st.lists(st.sampled_from(machines), min_size=1, max_size=4)))
    }


ASKED = st.tuples(
    st.sampled_from([0, 0.1, 0.25, 0.5, 0.75, 1, 1, 2, 4, "one", "all", [0], [1, 2]]),
    st.sampled_from([1, 1, 1, 2, 3]),
    st.sampled_from([0, 0.5, 1, 1, 3]),
    st.sampled_from([0, 0, 2, 8]),
)
QUEUES = st.lists(ASKED, min_size=3, max_size=25).map(
    lambda asked: [wish(str(n), *each) for n, each in enumerate(asked)]
)


def play(sizes, queue, dice):
    """Run a queue, whose jobs end in a random order. Yields what runs and what waits after each decision."""
    waiting, running = [each for each in queue if fits(each, sizes)], {}
    while waiting or running:
        running |= decide(sizes, claims_of(running), waiting)
        waiting = [each for each in waiting if each.job not in running]
        assert running, "jobs wait on an empty cluster"
        yield running, waiting
        del running[dice.choice([*running])]


@given(clusters(), QUEUES, st.randoms(use_true_random=False))
def test_nothing_is_booked_twice_and_each_job_gets_what_it_asked(sizes, queue, dice):
    machines = {size.machine: size for size in sizes.values()}
    for running, _ in play(sizes, queue, dice):
        used = Counter()
        for job, claims in running.items():
            needs = queue[int(job)].needs
            assert len({claim.node for claim in claims}) == needs["nodes"]
            for claim in claims:
                assert {*claim.cards} <= {*sizes[claim.node].cards}
                if isinstance(needs["gpus"], int | float):
                    assert len({*claim.cards}) * claim.of_each_card == needs["gpus"] * WHOLE
                used.update({(claim.machine, card): claim.of_each_card for card in claim.cards})
                used.update({(claim.machine, "cpus"): needs["cpus"], (claim.machine, "memory"): needs["memory"]})
        for (machine, kind), amount in used.items():
            assert amount <= {"cpus": machines[machine].cores, "memory": machines[machine].memory}.get(kind, WHOLE)


@given(clusters(), QUEUES, st.randoms(use_true_random=False))
def test_nothing_is_idle_while_the_first_in_line_could_start(sizes, queue, dice):
    for running, waiting in play(sizes, queue, dice):
        assert decide(sizes, claims_of(running), waiting[:1]) == {}


@given(clusters(), QUEUES, st.randoms(use_true_random=False))
def test_no_job_starts_later_for_those_that_came_after_it(sizes, queue, dice):
    """So none starves: the first in line starts as soon as the jobs before it leave room, whatever has passed it."""
    for running, waiting in play(sizes, queue, dice):
        for first in waiting[:1]:
            earlier = {job: claims for job, claims in running.items() if int(job) < int(first.job)}
            assert decide(sizes, claims_of(earlier), [first]) == {}


def alone(job, gpus="all", nodes=2):
    return Wish(job, {"nodes": nodes, "gpus": gpus, "cpus": 0, "memory": 0, "whole": True}, ["node0", "node1"][:nodes])


def test_a_job_that_wants_the_cluster_to_itself_waits_for_all_before_it_and_holds_up_all_after_it():
    small = claims_of(decide(TWO_NODES, [], [wish("small", 0, pinned=["node1"])]))
    assert decide(TWO_NODES, small, [alone("alone", nodes=1), wish("later", 0)]) == {}
    started = decide(TWO_NODES, [], [alone("alone", nodes=1), wish("later", 0)])
    assert cards(started) == {"alone": [("node0", 0, 1, 2, 3)]}
    assert decide(TWO_NODES, claims_of(started), [wish("later", 0)]) == {}
    assert [share_of_node(claim, TWO_NODES) for claim in claims_of(decide(TWO_NODES, [], [alone("cpu", 0)]))] == [1, 1]


def test_a_job_whose_inputs_are_on_their_way_keeps_its_place():
    assert [*decide(FOUR, [], [wish("child", 3)._replace(ready=False), wish("one"), wish("more")])] == ["one"]
    assert decide(FOUR, [], [wish("child")._replace(ready=False), alone("alone", nodes=1)]) == {}


@pytest.mark.parametrize(
    ("gpus", "busy", "expected"),
    [
        ("all", [0], [1, 2, 3]),
        ("one", [0, 1], [2]),
        (0.5, [0], [1]),
        (4, [0], None),
        ("all", [0, 1, 2, 3], None),
        ("one", [0, 1, 2, 3], None),
        ([0], [0], [0]),
        (0, [0, 1, 2, 3], []),
    ],
)
def test_a_card_that_someone_else_uses_is_given_only_to_a_job_that_names_it(gpus, busy, expected):
    sizes = {"node0": FOUR["node0"]._replace(busy=[(card, "ann") for card in busy])}
    started = decide(sizes, [], [wish("job", gpus)])
    assert (list(started["job"][0].cards) if started else None) == expected


def test_a_node_with_a_broken_driver_takes_only_jobs_that_want_no_card():
    sizes = {"node0": NodeSize("a", [], 4, 16, fault=["It is broken.", ""])}
    assert [*decide(sizes, [], [wish("any", "one"), wish("every", "all"), wish("none", 0)])] == ["none"]
