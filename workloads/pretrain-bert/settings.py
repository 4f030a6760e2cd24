"""The sizes of BERT, and this workload's own settings."""

from dataclasses import dataclass

from harness.options import Options, choice, integer, number, text


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    batch: int  # sequences for each process in phase 1
    steps: int
    lr: float


SIZES = {
    "debug": Size(layers=2, width=32, heads=2, batch=4, steps=20, lr=2e-2),
    "tiny": Size(layers=2, width=128, heads=2, batch=16, steps=1_000, lr=1e-2),
    "small": Size(layers=4, width=512, heads=8, batch=64, steps=10_000, lr=4e-3),
    "base": Size(layers=12, width=768, heads=12, batch=64, steps=100_000, lr=1e-3),
    "large": Size(layers=24, width=1024, heads=16, batch=64, steps=100_000, lr=6e-4),
}


class Settings(Options):
    def __init__(self) -> None:
        super().__init__("pretrain-bert")
        self.phase2 = number("PHASE2", 0.1, 0, 1)
        self.data, self.mirror = text("DATA", "wikitext-2"), text("DATA_MIRROR")
        self.size = choice("SIZE", ["auto", *SIZES])
        self.accumulate = integer("ACCUMULATE", 1, 1)
        # Where the rest are not set, the size, the data or the hardware decides.
        self.steps, self.batch, self.lr = integer("STEPS", 0, 1), integer("BATCH", 0, 2), number("LR", 0, 1e-9)
        self.vocab_size = integer("VOCAB_SIZE", 0, 300, 2**16)  # shards hold 16-bit ids
