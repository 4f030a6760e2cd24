"""The loss on held-out examples, and the model's answers to some of them."""

from itertools import takewhile
from typing import Any

import numpy as np
import torch
from batches import Rows
from harness.run import Run
from model import Lora
from tokens import Tokenizer, Tokens

MOST_NEW_TOKENS = 128


def validation_loss(run: Run, model: Lora, rows: Rows) -> float | None:
    """The mean over the answers' tokens. Each rank takes a share of the rows. None if a signal cut it short."""
    world, total = run.world, 0.0
    with run.evaluating():
        for row in takewhile(lambda _: not run.signalled, range(world.rank, len(rows), world.size)):
            total += model(*(tensor.to(world.device) for tensor in rows.batch([row])[0])).item()
    total, signalled = world.sum(total, run.signalled)
    return None if signalled else total / int(rows.tokens.is_answer.sum())


def sample_answers(run: Run, model: Lora, tokenizer: Tokenizer, tokens: Tokens, count: int) -> list[dict[str, str]]:
    """On rank 0, greedy answers without the adapter and with it. Plain text is continued from its middle."""

    def decode(ids: Any) -> str:
        return str(tokenizer.decode(ids.tolist(), skip_special_tokens=True)).strip()

    def answer(prompt: torch.Tensor, limit: int) -> str:
        options = {"do_sample": False, "max_new_tokens": limit, "pad_token_id": tokenizer.eos_token_id}
        return decode(
            model.peft.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.size(1) :]
        )

    samples = []
    with run.evaluating():
        for index in takewhile(lambda _: not run.signalled, range(min(count, len(tokens)) * run.world.is_main)):
            ids, is_answer = tokens[index]
            start = int(np.flatnonzero(~is_answer[: np.flatnonzero(is_answer)[-1]])[-1]) + 1  # of the last answer
            start = start if start > 1 else len(ids) // 2
            prompt = torch.tensor([ids[:start].tolist()], device=run.world.device)
            positions = getattr(model.peft.config, "max_position_embeddings", None) or np.inf
            limit = int(min(MOST_NEW_TOKENS, 2 * (len(ids) - start), positions - start))
            with model.peft.disable_adapter():
                before = answer(prompt, limit)
            expected, after = decode(ids[start:]), answer(prompt, limit)
            samples.append({"prompt": decode(ids[:start]), "expected": expected, "before": before, "after": after})
    return samples
