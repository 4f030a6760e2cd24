"""Greedy answers to prompts, in batches that fit the memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from model import Lora
from pretrained import NO_LIMIT
from template import Tokenizer

MOST_PROMPTS = 64  # in a batch


@dataclass(frozen=True)
class Answer:
    text: str
    finished: bool  # the model ended it, and not the limit of tokens


def greedy_answers(model: Lora, tokenizer: Tokenizer, prompts: list[list[int]], limit: int) -> list[Answer]:
    """Each of up to `limit` tokens, or as many as the model has positions for."""
    positions = getattr(model.base.config.get_text_config(), "max_position_embeddings", None) or NO_LIMIT
    stops = model.base.generation_config.eos_token_id
    stops = {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None}
    answers = {}
    for batch in batches(model, prompts, limit, positions):
        room = min(limit, positions - len(prompts[batch[0]]))
        written = generate(model, [prompts[index] for index in batch], room, sorted(stops))
        for index, ids in zip(batch, written, strict=True):
            end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
            answers[index] = Answer(tokenizer.decode(ids[:end], skip_special_tokens=True).strip(), end < len(ids))
    return [answers[index] for index in range(len(prompts))]


def batches(model: Lora, prompts: list[list[int]], limit: int, positions: int) -> Iterator[list[int]]:
    """The prompts' numbers, longest first. One whose answer may reach the model's last position goes alone."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while order:
        longest = len(prompts[order[0]])
        count = min(MOST_PROMPTS, model.budget.prompts_at_once(longest, limit)) if longest + limit < positions else 1
        yield order[:count]
        order = order[count:]


def generate(model: Lora, prompts: list[list[int]], limit: int, stops: list[int]) -> Any:
    # With no padding at all there would be no mask, and on a T4 the attention would then hold all of its scores.
    width = len(prompts[0]) + (model.base.device.type == "cuda" and model.packs)
    filler = stops[0] if stops else 0
    ids = torch.tensor([[filler] * (width - len(prompt)) + prompt for prompt in prompts], device=model.base.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
    options = {"do_sample": False, "num_beams": 1, "eos_token_id": stops or None, "pad_token_id": filler}
    written = model.peft.generate(ids, attention_mask=mask, max_new_tokens=limit, use_cache=True, **options)
    return written[:, width:].tolist()
