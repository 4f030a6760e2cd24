"""Fine-tune a language model: `python train.py`, or `torchrun train.py` on every node."""

import io
import math
import sys

import torch
from batches import NO_LABEL, Batch, Rows, row_width
from examples import read_examples
from harness.distributed import World
from harness.files import write_json
from harness.hardware import DTYPES, pick_precision
from harness.run import Run
from harness.trainer import Trainer
from model import OPTIMIZER, Lora
from pretrained import Pretrained
from settings import Settings
from tokens import open_dataset
from validation import sample_answers, validation_loss

WARM_UP = 0.05  # of the run


def schedule(done: float, steps: int) -> float:
    """The share of the peak learning rate: up in a line, so that the first step counts, then down to zero."""
    return min(1, (done + 1 / steps) / WARM_UP, (1 - done) / (1 - WARM_UP))


def main() -> None:
    settings = Settings()

    # Data
    examples = read_examples(settings.data)
    pretrained = Pretrained(settings.model, settings.max_length)
    tokenizer, max_length = pretrained.tokenizer, pretrained.max_length
    data = open_dataset(examples, tokenizer, max_length, settings.cache)
    del examples
    world = World(settings)
    world.print(
        f"Training {settings.model} on {len(data.train):,} examples and validating on {len(data.val):,}. "
        f"Over {max_length:,} tokens: {data.truncated:,} truncated, {data.left_out:,} left out with no answer in reach"
    )

    # Model
    dtype = DTYPES[pick_precision(settings.precision, world.hardware)]
    if recompute := pretrained.must_recompute(row_width(data.longest, max_length, True), dtype, world.device):
        world.print("Memory is short, so each layer runs again in the backward pass")
    torch.manual_seed(settings.seed)
    model = Lora(pretrained.load(dtype, world.device), settings.lora_rank, settings.lora_alpha, recompute)
    if not (packed := all(world.gather(model.keeps_examples_apart()))):
        world.print("This model would let packed examples see each other, so each gets a row of its own")
    train, val = (Rows(split, row_width(data.longest, max_length, packed), packed) for split in (data.train, data.val))
    model.answers_per_row = int(data.train.is_answer.sum()) / len(train)
    my_rows = settings.epochs * len(train) / world.size
    rows = train.rows_per_step(settings.batch_tokens, my_rows)
    steps = settings.steps or math.ceil(my_rows / rows)
    trainer = Trainer(model, OPTIMIZER, settings, world, max_grad_norm=1.0)
    identity = {
        "MODEL": pretrained.fingerprint,
        "DATA": data.fingerprint,
        "LORA_RANK": settings.lora_rank,
        "LORA_ALPHA": settings.lora_alpha,
    }
    run = Run(settings, trainer, steps, identity, unit="tokens")

    def batch_for(step: int) -> tuple[Batch, int]:
        return train.training_batch(step * world.size + world.rank, rows, settings.seed)

    def validate() -> float | None:
        if (loss := validation_loss(run, model, val)) is not None:
            run.show_validation(loss)
        return loss

    # Loop
    with model.peft.disable_adapter():
        before = validation_loss(run, model, val) if run.step else validate()
    batch, tokens = batch_for(run.step)
    while run.going and before is not None:
        weight = int((batch.labels != NO_LABEL).sum()) / (rows * model.answers_per_row)
        with run.train_on(batch, settings.lr * schedule(run.done, steps), tokens, weight):
            batch, tokens = batch_for(run.step + 1)
        if run.validation_due:
            validate()

    # Results
    after = validate() if run.done >= 1 else None
    if before is None or after is None:
        return run.finish(None)
    if world.is_main:
        model.save_adapter(settings.output / "adapter", trainer.optimizer.exact_weights(), tokenizer)
    samples = sample_answers(run, model, tokenizer, data.val, settings.samples)
    if world.is_main:
        write_json(settings.output / "samples.json", {"version": 1, "samples": samples})
    for sample in samples:
        world.print("".join(f"\n  {name + ':':<10}{' '.join(text.split())[-300:]}" for name, text in sample.items()))
    world.print(f"\nValidation loss {before:.3f} before and {after:.3f} after {run.step:,} steps")
    return run.finish(
        {
            "val_loss": round(after, 4),
            "val_loss_before": round(before, 4),
            "model": settings.model,
            "train_examples": len(data.train),
            "val_examples": len(data.val),
            "truncated_examples": data.truncated,
            "left_out_examples": data.left_out,
            "packed": packed,
            "recomputed": recompute,
        }
    )


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # answers must print under any locale
    main()
