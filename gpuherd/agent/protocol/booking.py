"""Which waiting jobs start now, and on which nodes and cards. Pure functions."""

from __future__ import annotations

from collections import Counter
from typing import Dict, Iterable, Mapping, NamedTuple, Sequence, Tuple, Union

from .records import Needs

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


class Wish(NamedTuple):
    job: str
    needs: Needs
    pinned: Sequence[str] = ()
    """The nodes that it must begin with."""


class Claim(NamedTuple):
    """What a job has booked on one node."""

    node: str
    machine: str
    cards: Sequence[int]
    of_each_card: int
    cpus: int
    memory: int


def decide(sizes: Mapping[str, NodeSize], booked: Iterable[Claim], waiting: Iterable[Wish]) -> dict[str, list[Claim]]:
    """The jobs that start now, with a claim for each of their nodes.

    First come, first served. Nobody knows which running job will end first, so a job that has to wait keeps what it
    could use on every node, and later jobs get only the rest.
    """
    empty, free, load, started = _all_of(sizes), _all_of(sizes), Counter(dict.fromkeys(sizes, 0)), {}
    for claim in booked:
        _take(free, claim)
        load[claim.node] += 1
    for wish in waiting:
        if claims := _place(wish, sizes, free, load):
            started[wish.job] = claims
            for claim in claims:
                _take(free, claim)
                load[claim.node] += 1
        elif _place(wish, sizes, empty, load):
            _keep_for(wish, sizes, free, empty)
    return started


def fits(wish: Wish, sizes: Mapping[str, NodeSize]) -> bool:
    """Whether it could start if nothing else ran."""
    return bool(_place(wish, sizes, _all_of(sizes), Counter()))


def _all_of(sizes: Mapping[str, NodeSize]) -> Free:
    free: Free = {}
    for size in sizes.values():
        free.update({(size.machine, card): WHOLE for card in size.cards})
        free.update({(size.machine, "cpus"): size.cores * WHOLE, (size.machine, "memory"): size.memory})
    return free


def _take(free: Free, claim: Claim) -> None:
    taken: dict[str | int, int] = dict.fromkeys(claim.cards, claim.of_each_card)
    taken.update(cpus=claim.cpus, memory=claim.memory)
    for kind, amount in taken.items():
        free[claim.machine, kind] = max(0, free.get((claim.machine, kind), 0) - amount)


def _wanted(node: str, needs: Needs, sizes: Mapping[str, NodeSize]) -> tuple[Claim, int]:
    """A claim on all the cards that would do, and how many of them the job needs."""
    size, asked, each = sizes[node], needs["gpus"], WHOLE
    cards = size.cards
    if isinstance(asked, list):
        cards, count = [card for card in asked if card in size.cards], len(asked)
    elif asked == "one":
        count = min(1, len(cards))
    elif isinstance(asked, str):
        count = len(cards) // min(needs["nodes"], sum(other.machine == size.machine for other in sizes.values()))
    elif 0 < asked < 1:
        count, each = 1, int(round(asked * WHOLE, 6))
    else:
        count = int(asked)
    return Claim(node, size.machine, cards, each, round(needs["cpus"] * WHOLE), needs["memory"]), count


def _with_cards(claim: Claim, count: int, free: Free) -> Claim | None:
    """The fullest cards that have room are taken, which keeps whole ones free."""
    room = {card: left for card in claim.cards for left in [free[claim.machine, card]] if left >= claim.of_each_card}
    return claim._replace(cards=sorted(room, key=room.__getitem__)[:count]) if len(room) >= count else None


def _claim(node: str, needs: Needs, sizes: Mapping[str, NodeSize], free: Free) -> Claim | None:
    claim, count = _wanted(node, needs, sizes)
    enough = free[claim.machine, "cpus"] >= claim.cpus and free[claim.machine, "memory"] >= claim.memory
    return _with_cards(claim, count, free) if enough else None


def _place(wish: Wish, sizes: Mapping[str, NodeSize], free: Free, load: Counter[str]) -> list[Claim] | None:
    left, claims = dict(free), []
    for node in [*wish.pinned, *sorted((each for each in sizes if each not in wish.pinned), key=load.__getitem__)]:
        if node in sizes and (claim := _claim(node, wish.needs, sizes, left)):
            claims.append(claim)
            if len(claims) == wish.needs["nodes"]:
                return claims
            _take(left, claim)
        elif node in wish.pinned:
            break
    return None


def _keep_for(wish: Wish, sizes: Mapping[str, NodeSize], free: Free, empty: Free) -> None:
    kept: Counter[str] = Counter()
    for node in wish.pinned if len(wish.pinned) == wish.needs["nodes"] else sizes:
        claim, count = _wanted(node, wish.needs, sizes)
        if kept[claim.machine] < wish.needs["nodes"] and _claim(node, wish.needs, sizes, empty):
            kept[claim.machine] += 1
            _take(free, _with_cards(claim, count, free) or claim._replace(of_each_card=WHOLE))


def share_of_node(claim: Claim, sizes: Mapping[str, NodeSize]) -> float:
    """The part of its node that a claim takes: of the cards, or with none, of the cores."""
    size = sizes[claim.node]
    part = len(claim.cards) * claim.of_each_card / len(size.cards) if claim.cards else claim.cpus / size.cores
    return min(1.0, part / WHOLE * sum(other.machine == size.machine for other in sizes.values()))
