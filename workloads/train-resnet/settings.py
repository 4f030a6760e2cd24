"""The sizes of ResNet, and this workload's own settings."""

import os
from dataclasses import dataclass

from harness.options import Options, choice, integer, number, text


@dataclass(frozen=True)
class Size:
    blocks: tuple[int, ...]  # in each stage
    width: int  # of the first stage
    bottleneck: bool
    pixels: int  # the side of a crop from an image file
    batch: int  # for each process
    epochs: int


SIZES = {
    "debug": Size((1, 1), width=8, bottleneck=False, pixels=32, batch=16, epochs=1),
    "tiny": Size((1, 1, 1), width=16, bottleneck=False, pixels=48, batch=64, epochs=3),
    "resnet18": Size((2, 2, 2, 2), width=64, bottleneck=False, pixels=224, batch=256, epochs=30),
    "resnet50": Size((3, 4, 6, 3), width=64, bottleneck=True, pixels=224, batch=256, epochs=90),
}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spare_cores() -> int:
    """For each training process on this node, which keeps one for itself."""
    return min(24, max(1, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


class Settings(Options):
    def __init__(self) -> None:
        super().__init__("train-resnet")
        self.data, self.mirror = text("DATA", "fashion-mnist"), text("DATA_MIRROR")
        self.size = choice("SIZE", ["auto", *SIZES])
        self.accumulate = integer("ACCUMULATE", 1, 1)
        # Where the rest are not set, the size, the data or the hardware decides.
        self.steps, self.batch, self.lr = integer("STEPS", 0, 1), integer("BATCH", 0, 2), number("LR", 0, 1e-9)
        self.pixels = integer("IMAGE_SIZE", 0, 16, 1024)
        self.workers = integer("WORKERS", -1, 0)

    def loaders(self, on_gpu: bool) -> int:
        """A CPU is much slower to train on an image than to load it, and has no cores to spare."""
        return self.workers if self.workers >= 0 else spare_cores() if on_gpu else 0
