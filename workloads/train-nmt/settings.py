"""What the user asked for, read from the environment, and the recipe for each size."""

import io
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from harness.errors import UserError
from harness.options import Options, choice, integer, number, text

FORMAT = 1  # the version of the cache and of model.pt
LONGEST = 1024  # pieces in a sentence to train on
WARMUP_SHARE = 0.2  # warm-up ends within this share of a run, however short the run is


@dataclass(frozen=True)
class Recipe:
    size: str
    layers: int  # in the encoder, and again in the decoder
    width: int
    heads: int
    hidden: int
    vocab_size: int
    max_length: int
    batch_tokens: int
    dropout: float
    lr: float
    warmup_steps: int
    steps: int
    eval_steps: int
    rdrop: float = 0

    @property
    def rows(self) -> int:
        return self.batch_tokens // self.max_length

    def with_length(self, length: int) -> "Recipe":
        return replace(self, max_length=length, batch_tokens=max(self.batch_tokens, length))

    def learning_rate(self, step: int, done: float) -> float:
        """Up in a line, then down in a line to zero as `done` reaches 1, by steps or by the clock."""
        rise = max((step + 1) / self.warmup_steps, done / WARMUP_SHARE)
        fall = (1 - done) / (1 - WARMUP_SHARE)
        return self.lr * min(rise, 1, fall)


# fmt: off
RECIPES = {recipe.size: recipe for recipe in (
    #      size  layers width heads hidden vocab length batch dropout lr  warm-up  steps  eval
    Recipe("debug",  1,   32,   2,    64,    512,  64,    256, 0.1, 1e-2,    20,    200,   100),
    Recipe("tiny",   2,  128,   4,   512,  4_000,  64,  1_024, 0.1, 7e-3,   400,  5_000,   500),
    Recipe("small",  4,  256,   4, 1_024,  8_000, 128,  8_192, 0.3, 2e-3, 1_000,  6_000, 1_000),
    Recipe("base",   6,  512,   8, 2_048, 32_000, 128, 25_600, 0.1, 1e-3, 8_000, 50_000, 2_500),
)}
# fmt: on
# On a small corpus R-Drop is worth its second pass, and lets longer training help.
RECIPES["small-rdrop"] = replace(RECIPES["small"], size="small-rdrop", rdrop=5, lr=3e-3, steps=10_000, eval_steps=2_000)

# With fewer pairs than this, Transformer-base learns the corpus by heart.
BASE_NEEDS_PAIRS = 500_000

# The parts of a recipe that a variable can replace: type, lowest and highest value.
OVERRIDES: dict[str, tuple[type, float, float]] = {
    "STEPS": (int, 1, math.inf),
    "WARMUP_STEPS": (int, 1, math.inf),
    "EVAL_STEPS": (int, 1, math.inf),
    "LR": (float, 1e-8, 1),
    "DROPOUT": (float, 0, 0.9),
    "RDROP": (float, 0, 100),
    "BATCH_TOKENS": (int, 8, math.inf),
    "MAX_LENGTH": (int, 8, LONGEST),
    "VOCAB_SIZE": (int, 300, 65_535),
}


class Settings(Options):
    def __init__(self) -> None:
        super().__init__(f"train-nmt/v{FORMAT}", save_minutes=2)
        self.data, self.mirror = text("DATA", "multi30k"), text("DATA_MIRROR")
        self.languages = parse_languages(text("SOURCE_LANG", "en"), text("TARGET_LANG", "de"))
        self.size = choice("SIZE", ["auto", *RECIPES])
        self.beam = integer("BEAM", 4, 1, 64)
        self.overrides: dict[str, Any] = {
            name.lower(): kind(number(name, 0, low, high, whole=kind is int))
            for name, (kind, low, high) in OVERRIDES.items()
            if text(name)
        }

    def recipe(self, on_gpu: bool, pairs: int, resumed_size: str = "", resumed_length: int = 0) -> Recipe:
        """What is not set stays as in the checkpoint, on any hardware."""
        size = self.size
        if size == "auto":
            size = resumed_size or ("tiny" if not on_gpu else "small-rdrop" if pairs < BASE_NEEDS_PAIRS else "base")
        recipe = replace(RECIPES[size], **self.overrides)
        if resumed_length and "max_length" not in self.overrides:
            recipe = recipe.with_length(resumed_length)
        if recipe.rows == 0:
            raise UserError(
                f"A batch of {recipe.batch_tokens} tokens cannot hold a sentence of {recipe.max_length}. "
                "Raise BATCH_TOKENS or lower MAX_LENGTH."
            )
        return recipe


def parse_languages(source: str, target: str) -> tuple[str, str]:
    for name, code in (("SOURCE_LANG", source), ("TARGET_LANG", target)):
        if not re.fullmatch(r"[\w-]+", code):
            raise UserError(f"{name} is {code!r}. Set it to the files' extension with no dot, such as fr.")
    if source == target:
        raise UserError(f"SOURCE_LANG and TARGET_LANG are both {source!r}. Set them to two languages.")
    return source, target


def run_program(main: Callable[[], None]) -> None:
    """Show a user's mistake, or a full or read-only disk, as one message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # translations must print under any locale
    try:
        main()
    except (UserError, OSError) as error:
        print(f"train-nmt: {error}", file=sys.stderr)
        sys.exit(2)
