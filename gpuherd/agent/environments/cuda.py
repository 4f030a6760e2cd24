"""Which build of PyTorch or RAPIDS a node's driver and cards can run. Pure decisions."""

from __future__ import annotations

from ..protocol.errors import SetupError
from ..system.gpus import Gpu


def _driver(cards: list[Gpu]) -> int:
    return int(cards[0].driver.partition(".")[0])


def _capabilities(cards: list[Gpu]) -> list[float]:
    """The cards' compute capabilities.

    Only a driver from before 510 does not say, and it cannot drive anything newer than 8.6.
    """
    return [card.capability or 7.0 for card in cards]


def torch_backend(cards: list[Gpu]) -> str | None:
    """uv's name for the build that fits; None where the default wheels (CUDA 13: driver 580, no V100) do."""
    if not cards:
        return "cpu"
    if _driver(cards) >= 580 and min(_capabilities(cards)) >= 7.5:
        return None
    if max(_capabilities(cards)) >= 10:
        return "cu128"
    return "cu126" if _driver(cards) >= 525 else "cu118"


def rapids_cuda(version: str, cards: list[Gpu]) -> str:
    """The conda constraint on CUDA for this RAPIDS release."""
    release = tuple(int(part) for part in version.split("."))
    driver, oldest = _driver(cards), min(_capabilities(cards))
    if release >= (25, 10) and driver >= 580 and oldest >= 7.5:
        return "cuda-version>=13.0,<14"
    if oldest < 7.0:
        raise SetupError(
            f"RAPIDS {version} needs compute capability 7.0; {cards[0].name} has {oldest}.",
            "Use a newer GPU.",
        )
    if release < (23, 8):
        return "cuda-version>=11.4,<12"
    if driver < 535:
        raise SetupError(
            f"RAPIDS {version} needs NVIDIA driver 535 or later; the node has {cards[0].driver}.",
            "Update the driver, or use a current Deep Learning AMI.",
        )
    return "cuda-version>=12.0,<13"
