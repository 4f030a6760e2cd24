"""The loss on held-out examples, and the model's answers to some of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from answers import greedy_answers
from batches import Rows
from harness.distributed import World
from model import Lora
from template import Tokenizer
from tokens import Tokens

SAMPLE_TOKENS = 128  # at most, for an answer
MOST_ROWS = 8  # in a pass


def validation_loss(model: Lora, rows: Rows, world: World, stopped: Callable[[], bool] = bool) -> float | None:
    """The mean over the answers' tokens. Each rank takes a share of the rows. None if a signal cut it short."""
    mine, total = range(world.rank, len(rows), world.size), 0.0
    count = model.budget.rows_per_pass(MOST_ROWS, rows.widths)
    for start in range(0, len(mine), count):
        if not stopped():
            batch, _ = rows.batch(mine[start : start + count])
            total += model(*(tensor.to(world.device) for tensor in batch)).item()
    total, signalled = world.sum(total, stopped())
    return None if signalled else total / int(rows.tokens.is_answer.sum())


class Samples:
    """The prompts of the first held-out examples. Plain text is continued from its middle."""

    def __init__(self, tokens: Tokens, tokenizer: Tokenizer, count: int) -> None:
        self.tokenizer, self.prompts, self.expected = tokenizer, [], []
        for index in range(min(count, len(tokens))):
            ids, is_answer = tokens[index]
            start = int(np.flatnonzero(~is_answer[: np.flatnonzero(is_answer)[-1]])[-1]) + 1  # of the last answer
            start = start if start > 1 else len(ids) // 2
            self.prompts.append(ids[:start].tolist())
            self.expected.append(ids[start:].tolist())

    def answers(self, model: Lora) -> list[str]:
        limit = min(SAMPLE_TOKENS, 2 * max(map(len, self.expected), default=0))
        return [answer.text for answer in greedy_answers(model, self.tokenizer, self.prompts, limit)]

    def table(self, before: list[str], after: list[str]) -> list[dict[str, str]]:
        def decode(ids: Any) -> str:
            return str(self.tokenizer.decode(ids, skip_special_tokens=True)).strip()

        columns = map(decode, self.prompts), map(decode, self.expected), before, after
        names = "prompt", "expected", "before", "after"
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
