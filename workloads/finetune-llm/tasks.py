"""What is done with a model and its adapter after training, except merging: TASK=evaluate and TASK=generate."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from answers import greedy_answers
from batches import Rows, row_width
from examples import Example
from harness.distributed import World
from harness.errors import UserError
from harness.files import whole_file, write_json
from loading import Source
from model import Lora
from splits import Splits
from template import render_prompt
from tokens import open_dataset
from validation import validation_loss

PROMPTS_BETWEEN_REPORTS = 512


@contextmanager
def inference(model: Lora) -> Iterator[None]:
    """In the precision of training, which also rounds the adapter."""
    dtype, device = model.base.dtype, model.base.device
    torch.backends.cuda.enable_cudnn_sdp(False)  # it stalls on every new shape
    model.eval()
    with torch.no_grad(), torch.autocast(device.type, dtype, dtype != torch.float32):
        yield


def finish(source: Source, world: World, quantized: bool, results: dict[str, Any]) -> None:
    if world.is_node_main:
        metrics = {"version": 1, **results, "model": source.pretrained.name, "quantized": quantized}
        write_json(source.settings.output / "metrics.json", metrics)
    world.exit(0)


def evaluate(source: Source, splits: Splits) -> None:
    settings, pretrained = source.settings, source.pretrained
    limit = pretrained.limit(settings.max_length)
    data = open_dataset(splits, pretrained.tokenizer, limit, settings.cache)
    world = World(settings)
    world.print(
        "\n".join([f"Evaluating {pretrained.name} on {len(data.val):,} examples", *splits.notes(), *data.notes()])
    )
    model, quantized = source.load(world, data.longest)
    model.row_width = row_width(data.longest, limit.tokens, model.packs)
    rows = Rows(data.val, model.row_width, model.packs)
    with inference(model):
        loss = before = validation_loss(model, rows, world)
        if source.adapter:
            with model.peft.disable_adapter():
                before = validation_loss(model, rows, world)
    assert loss is not None and before is not None
    if not math.isfinite(loss + before):
        raise UserError(f"The loss is not finite in {model.base.dtype}. Set PRECISION=fp32.")
    world.print(f"Loss {loss:.3f}" + f" with the adapter, and {before:.3f} without" * bool(source.adapter))
    results = {
        "val_loss": round(loss, 4),
        "val_loss_before": round(before, 4),
        "val_examples": len(data.val),
        "leaked_examples": splits.leaked,
        "truncated_examples": data.truncated,
        "left_out_examples": data.left_out,
    }
    finish(source, world, quantized, results)


def encode_prompts(source: Source, examples: list[Example]) -> tuple[list[list[int]], list[str | None]]:
    """Each example's prompt, and the answer that it has."""
    tokenizer, limit = source.pretrained.tokenizer, source.pretrained.positions
    prompts, expected = [], []
    for example in examples:
        prompt, answer = render_prompt(example, tokenizer)
        prompts.append(tokenizer.encode(prompt, add_special_tokens=False, verbose=False))
        if len(prompts[-1]) >= limit:
            raise UserError(
                f"{example.place} has a prompt of {len(prompts[-1]):,} tokens, and the model takes {limit:,} with its "
                "answer. Shorten it, or choose a MODEL that takes more."
            )
        if answer is not None:
            ids = tokenizer.encode(answer, add_special_tokens=False, verbose=False)
            answer = tokenizer.decode(ids, skip_special_tokens=True).strip()
        expected.append(answer)
    return prompts, expected


def prompt_of(example: Example) -> str:
    """The last thing that the model is told."""
    if isinstance(example.content, str):
        return example.content
    return str(next((each["content"] for each in reversed(example.content) if each["role"] != "assistant"), ""))


def generate(source: Source, examples: list[Example]) -> None:
    settings, tokenizer = source.settings, source.pretrained.tokenizer
    prompts, expected = encode_prompts(source, examples)
    world = World(settings)
    world.print(f"Answering {len(prompts):,} prompts with {source.pretrained.name}")
    model, quantized = source.load(world, max(map(len, prompts)))
    mine, answers = prompts[world.rank :: world.size], []
    with inference(model):
        for start in range(0, len(mine), PROMPTS_BETWEEN_REPORTS):
            part = mine[start : start + PROMPTS_BETWEEN_REPORTS]
            answers += greedy_answers(model, tokenizer, part, settings.max_new_tokens)
            world.print(f"{len(answers) / len(mine):4.0%} answered")
    shares = world.gather(answers)
    answers = [shares[index % world.size][index // world.size] for index in range(len(prompts))]
    if world.is_main:
        with whole_file(settings.output / "answers.jsonl") as file:
            for example, answer, wanted in zip(examples, answers, expected, strict=True):
                row = {
                    "prompt": prompt_of(example),
                    "answer": answer.text,
                    "expected": wanted,
                    "finished": answer.finished,
                }
                file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
    if unfinished := sum(not answer.finished for answer in answers):
        world.print(f"Answers that reached MAX_NEW_TOKENS or the model's last position: {unfinished:,}")
    results: dict[str, Any] = {"answers": len(answers), "unfinished_answers": unfinished}
    finish(source, world, quantized, results)
