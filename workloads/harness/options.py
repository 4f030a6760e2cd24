"""Settings, which arrive as environment variables. An empty one is not set; workload.yaml describes them."""

import difflib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from .errors import UserError

EXCHANGES = ("fp32", "bf16", "accumulate", "powersgd", "local")


def text(name: str, default: str = "") -> str:
    return os.environ.get(name, "").strip() or default


def number(name: str, default: float, low: float, high: float = math.inf, whole: bool = False) -> float:
    if not text(name):
        return default
    try:
        value = float(text(name))
    except ValueError:
        value = math.nan
    endless = value == math.inf and not name.endswith("MINUTES")  # only a time can be "never"
    if endless or not low <= value <= high or (whole and not value.is_integer()):
        kind = "a whole number" if whole else "a number"
        limits = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{name} is {text(name)!r}. Set it to {kind} {limits}, or leave it empty.")
    return value


def integer(name: str, default: int, low: int, high: float = math.inf) -> int:
    return int(number(name, default, low, high, whole=True))


def choice(name: str, choices: Sequence[str]) -> str:
    """The first choice is the default."""
    if (value := text(name, choices[0]).lower()) not in choices:
        raise UserError(f"{name} is {text(name)!r}.{suggest(value, choices)} Use one of: {', '.join(choices)}.")
    return value


def suggest(typed: str, choices: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(typed.lower(), choices, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


class Options:
    """The settings that the harness reads. A workload adds its own in a subclass."""

    def __init__(self, workload: str, save_minutes: float = 10) -> None:
        self.minutes = number("MINUTES", math.inf, 0.001)
        self.seed = integer("SEED", 1, 0, 2**32 - 1)
        self.precision = choice("PRECISION", ["auto", "bf16", "fp16", "fp32"])
        when = choice("COMPILE", ["auto", "1", "0"])
        self.compile, self.compile_at_once = when != "0", when == "1"
        self.profile = choice("PROFILE", ["0", "1"]) == "1"
        self.save_minutes = number("SAVE_MINUTES", save_minutes, 0)
        self.exchange = choice("EXCHANGE", ["auto", *EXCHANGES])
        self.exchange_steps = integer("EXCHANGE_STEPS", 0, 1, 1000)
        if self.exchange_steps and self.exchange not in ("accumulate", "local"):
            raise UserError("EXCHANGE_STEPS needs EXCHANGE=accumulate or EXCHANGE=local. Set one, or leave it empty.")
        self.output = Path(text("OUTPUT_DIR", "outputs")).expanduser()
        self.cache = Path(text("CACHE_DIR", "~/.cache")).expanduser() / workload
