"""Which waiting jobs start now, and on which nodes and cards."""

from __future__ import annotations

from collections import Counter
from typing import Dict, Iterable, Mapping, NamedTuple, Sequence, Tuple, Union

from ..protocol.records import JobDescription, Needs

WHOLE = 1000
"""Cards and cores are counted in thousandths, so that ten tenths make one."""
Free = Dict[Tuple[str, Union[str, int]], int]
"""What is not booked, by machine and by `cpus`, `memory` or a card's number."""


class NodeSize(NamedTuple):
    machine: str
    """Nodes on one machine book from the same cards, cores and memory."""
    cards: Sequence[int]
    cores: int
    memory: int
    by_number: Sequence[int] = ()
    """Further cards, which a job gets only by naming them."""
    busy: Sequence[tuple[int, str]] = ()
    """The cards that someone else is using, each with who that is. They too have to be named."""
    fault: Sequence[str] = ()
    """The cause and the remedy, if the driver is broken. The node then takes only jobs that want no card."""


Sizes = Mapping[str, NodeSize]


class Wish(NamedTuple):
    job: str
    needs: Needs
    pinned: Sequence[str] = ()
    """The nodes that it must begin with."""
    ready: bool = True
    """If not, it only keeps its place."""


class Claim(NamedTuple):
    """What a job has booked on one node."""

    node: str
    machine: str
    cards: Sequence[int]
    of_each_card: int
    cpus: int
    memory: int
    whole: bool = False
    """No other job may run on the cluster meanwhile."""


def pinned_nodes(about: JobDescription) -> list[str]:
    """The nodes that a job must have: those with its files, or the cluster's first if it has that to itself."""
    if about["nodes"] or not about["needs"].get("whole"):
        return about["nodes"]
    return [f"node{rank}" for rank in range(about["needs"]["nodes"])]


def decide(sizes: Sizes, booked: Iterable[Claim], waiting: Iterable[Wish]) -> dict[str, list[Claim]]:
    """The jobs that start now, with a claim for each of their nodes.

    First come, first served. Nobody knows which running job will end first, so a job that has to wait keeps what it
    could use on every node, and later jobs get only the rest. One that wants the cluster to itself keeps all of it.
    """
    empty, free = _all_of(sizes), _all_of(sizes)
    load: Counter[str] = Counter()
    started: dict[str, list[Claim]] = {}
    for claim in booked:
        if claim.whole:
            return started
        _take(free, claim)
        load[claim.node] += 1
    is_awaited = False
    for wish in waiting:
        if wish.needs.get("whole"):
            claims = _place(wish, sizes, empty, load)
            if claims is None:
                continue
            if wish.ready and not load and not is_awaited:
                started[wish.job] = claims
            return started
        claims = _place(wish, sizes, free, load) if wish.ready else None
        if claims:
            started[wish.job] = claims
            for claim in claims:
                _take(free, claim)
                load[claim.node] += 1
        elif _place(wish, sizes, empty, load):
            _keep_for(wish, sizes, free, empty)
            is_awaited = True
    return started


def fits(wish: Wish, sizes: Sizes) -> bool:
    """Whether it could start if no other job of this cluster ran."""
    return bool(_place(wish, sizes, _all_of(sizes), Counter()))


def unoccupied(sizes: Sizes) -> Sizes:
    """The nodes as they would be if nobody else used their cards."""
    return {node: size._replace(busy=()) for node, size in sizes.items()}


def _all_of(sizes: Sizes) -> Free:
    free: Free = {}
    for size in sizes.values():
        for card in (*size.cards, *size.by_number):
            free[size.machine, card] = WHOLE
        free[size.machine, "cpus"] = size.cores * WHOLE
        free[size.machine, "memory"] = size.memory
    return free


def _take(free: Free, claim: Claim) -> None:
    taken: dict[str | int, int] = dict.fromkeys(claim.cards, claim.of_each_card)
    taken.update(cpus=claim.cpus, memory=claim.memory)
    for kind, amount in taken.items():
        free[claim.machine, kind] = max(0, free.get((claim.machine, kind), 0) - amount)


def _wanted(node: str, wish: Wish, sizes: Sizes) -> tuple[Claim, int]:
    """A claim on all the cards that would do, and how many of them the job needs."""
    size, needs = sizes[node], wish.needs
    asked, of_each = needs["gpus"], WHOLE
    busy = {card for card, _ in size.busy}
    cards = [card for card in size.cards if card not in busy]
    if isinstance(asked, list):
        cards = [card for card in asked if card in size.cards or card in size.by_number]
        count = len(asked)
    elif asked == "one":
        count = min(1, len(size.cards))
    elif isinstance(asked, str):
        count = 0
        if size.cards and len(size.cards) >= (sharers := _sharers(size.machine, wish, sizes)):
            count = max(1, len(cards) // sharers)  # NCCL refuses two ranks on one card.
    elif 0 < asked < 1:
        count, of_each = 1, int(round(asked * WHOLE, 6))
    else:
        count = int(asked)
    cpus = round(needs["cpus"] * WHOLE)
    return Claim(node, size.machine, cards, of_each, cpus, needs["memory"], needs.get("whole", False)), count


def _sharers(machine: str, wish: Wish, sizes: Sizes) -> int:
    """The most of a job's nodes that can be on this machine."""
    candidates = wish.pinned if len(wish.pinned) == wish.needs["nodes"] else sizes
    return min(wish.needs["nodes"], sum(node in sizes and sizes[node].machine == machine for node in candidates))


def _with_cards(claim: Claim, count: int, free: Free) -> Claim | None:
    """The fullest cards that have room are taken, which keeps whole ones free."""
    roomy = [card for card in claim.cards if free[claim.machine, card] >= claim.of_each_card]
    if len(roomy) < count:
        return None
    return claim._replace(cards=sorted(roomy, key=lambda card: free[claim.machine, card])[:count])


def _claim(node: str, wish: Wish, sizes: Sizes, free: Free) -> Claim | None:
    if node not in sizes or (sizes[node].fault and wish.needs["gpus"] != 0):
        return None
    claim, count = _wanted(node, wish, sizes)
    if free[claim.machine, "cpus"] < claim.cpus or free[claim.machine, "memory"] < claim.memory:
        return None
    return _with_cards(claim, count, free)


def _place(wish: Wish, sizes: Sizes, free: Free, load: Counter[str]) -> list[Claim] | None:
    left, claims = dict(free), []
    others = sorted((node for node in sizes if node not in wish.pinned), key=load.__getitem__)
    for node in [*wish.pinned, *others]:
        if claim := _claim(node, wish, sizes, left):
            claims.append(claim)
            if len(claims) == wish.needs["nodes"]:
                return claims
            _take(left, claim)
        elif node in wish.pinned:
            break
    return None


def _keep_for(wish: Wish, sizes: Sizes, free: Free, empty: Free) -> None:
    kept: Counter[str] = Counter()
    candidates = wish.pinned if len(wish.pinned) == wish.needs["nodes"] else sizes
    for node in candidates:
        claim, count = _wanted(node, wish, sizes)
        if kept[claim.machine] < wish.needs["nodes"] and _claim(node, wish, sizes, empty):
            kept[claim.machine] += 1
            _take(free, _with_cards(claim, count, free) or claim._replace(of_each_card=WHOLE))


def share_of_node(claim: Claim, sizes: Sizes) -> float:
    """The part of its node that a claim takes: of the cards, or with none, of the cores."""
    if claim.whole:
        return 1.0
    size = sizes[claim.node]
    if claim.cards:
        part = len(claim.cards) * claim.of_each_card / max(len(size.cards), len(claim.cards))
    else:
        part = claim.cpus / size.cores
    nodes_on_machine = sum(other.machine == size.machine for other in sizes.values())
    return min(1.0, part / WHOLE * nodes_on_machine)
