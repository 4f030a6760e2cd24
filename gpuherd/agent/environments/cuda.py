"""Which build of PyTorch a node's driver and cards can run. Pure decisions."""

from __future__ import annotations

from ..system.gpus import Gpu


def driver(cards: list[Gpu]) -> int:
    return int(cards[0].driver.partition(".")[0])


def capabilities(cards: list[Gpu]) -> list[float]:
    """The cards' compute capabilities.

    Only a driver from before 510 does not say, and it cannot drive anything newer than 8.6.
    """
    return [card.capability or 7.0 for card in cards]


def torch_backend(cards: list[Gpu]) -> str | None:
    """uv's name for the build that fits; None where the default wheels (CUDA 13: driver 580, no V100) do."""
    if not cards:
        return "cpu"
    if driver(cards) >= 580 and min(capabilities(cards)) >= 7.5:
        return None
    if max(capabilities(cards)) >= 10:
        return "cu128"
    return "cu126" if driver(cards) >= 525 else "cu118"
