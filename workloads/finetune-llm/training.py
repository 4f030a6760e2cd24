"""TASK=train: the data, the model, the loop and its results."""

import hashlib
import math
import shutil
from dataclasses import replace
from functools import partial

import torch
from adapter import write_record
from batches import NO_LABEL, Batch, Rows, row_width
from harness.backward import Batch as Tensors
from harness.distributed import World
from harness.errors import UserError
from harness.files import write_json, writing
from harness.run import Run
from harness.trainer import Timestamp, Trainer
from loading import Source
from model import OPTIMIZER, Lora
from settings import Settings
from splits import Splits
from tokens import open_dataset
from validation import Samples, validation_loss

WARM_UP = 0.05  # of the run
GRAPH_SHARE = 0.75  # of the free memory, at most
QUEUEING_SECONDS = 0.006  # that the host needs for a layer, at most; a graph gains little where the GPU needs more
MANY_REPLAYS = 1000  # over which even that little repays the passes that try it


def schedule(done: float, steps: int) -> float:
    """The share of the peak learning rate: up in a line, so that the first step counts, then down to zero."""
    return min(1, (done + 1 / steps) / WARM_UP, (1 - done) / (1 - WARM_UP))


class LoraTrainer(Trainer):
    """Its passes come from the model's budget, since one row's memory says little of a longer row's."""

    def __init__(self, model: Lora, rows: Rows, rows_per_step: int, settings: Settings, world: World) -> None:
        per_pass = min(world.gather(model.budget.rows_per_pass(rows_per_step, rows.widths)))
        self.recomputed = model.budget.recomputed(per_pass * rows.widest, rows.widest)  # layers, at the most
        # Compiled code and graphs have one shape. A graph also keeps its memory while the model validates.
        uniform = rows.widest == rows.width and not self.recomputed
        roomy = replace(model.budget, room=GRAPH_SHARE * model.budget.room).fits(per_pass * rows.width, rows.width, 0)
        compiles = all(world.gather(uniform and not model.kernels and not getattr(model.base, "is_quantized", False)))
        settings.compile_at_once &= compiles
        super().__init__(model, OPTIMIZER, settings, world, max_grad_norm=1.0, fewest_passes=rows_per_step // per_pass)
        self.may_compile &= compiles
        self.captures = bool(model.kernels and uniform and roomy and settings.compile)
        self.lora, self.rows = model, rows

    def fit(self, batch: Tensors, rows: int) -> int:
        return rows

    def capture(self, replays: float) -> None:
        """Keep a graph only if it is faster. It gives every row the work of the one with the most labels."""
        self.backward.run()  # the first pass also compiles kernels
        without = self.pass_seconds()
        if without > QUEUEING_SECONDS * len(self.lora.layers) and replays < MANY_REPLAYS:
            return
        self.lora.most_answers = self.rows.most_answers()
        super().capture(replays)
        if not self.backward.graph or min(self.pass_seconds(), self.pass_seconds()) > without:
            self.backward.graph = self.lora.most_answers = None

    def pass_seconds(self) -> float:
        began = Timestamp(self.device)
        self.backward(self.backward.inputs)
        return began.until(Timestamp(self.device))


def identity(source: Source, splits: Splits) -> dict[str, object]:
    """What a resume may not change."""
    found: dict[str, object] = {
        "MODEL": source.pretrained.fingerprint,
        "DATA": splits.fingerprint,
        "LORA_RANK": source.rank,
        "LORA_ALPHA": source.alpha,
    }
    if source.adapter:
        weights = min(source.adapter.folder.glob("adapter_model.*"))
        found["ADAPTER"] = hashlib.sha256(weights.read_bytes()).hexdigest()[:16]
    return found


def train(source: Source, splits: Splits) -> None:
    settings, pretrained, tokenizer = source.settings, source.pretrained, source.pretrained.tokenizer

    # Data
    limit = pretrained.limit(settings.max_length)
    data = open_dataset(splits, tokenizer, limit, settings.cache)
    world = World(settings)
    heading = f"Training {pretrained.name} on {len(data.train):,} examples and validating on {len(data.val):,}"
    world.print("\n".join([heading, *splits.notes(), *data.notes()]))

    # Model
    model, quantized = source.load(world, data.longest)
    if model.int8:
        world.print("Training multiplies by them in 8 bits, which is faster. PRECISION=bf16 keeps to 16 bits.")
    if not (packed := all(world.gather(model.packs))):
        world.print("This model would let packed examples see each other, so each gets a row of its own")
    model.row_width = row_width(data.longest, limit.tokens, packed)
    train, val = (Rows(split, model.row_width, packed) for split in (data.train, data.val))
    model.answers_per_row = int(data.train.is_answer.sum()) / len(train)
    my_rows = settings.epochs * len(train) / world.size
    rows = train.rows_per_step(settings.batch_tokens, my_rows)
    steps = settings.steps or math.ceil(my_rows / rows)
    as_at_start = partial(model.using, model.adapter_weights()) if source.adapter else model.peft.disable_adapter
    trainer = LoraTrainer(model, train, rows, settings, world)
    if trainer.recomputed:
        world.print(f"Memory is short, so up to {trainer.recomputed} layers run again in the backward pass")
    run = Run(settings, trainer, steps, identity(source, splits), unit="tokens")

    def batch_for(step: int) -> tuple[Batch, int]:
        return train.training_batch(step * world.size + world.rank, rows, settings.seed)

    def validate(show: bool = True) -> float | None:
        with run.evaluating():
            loss = validation_loss(model, val, world, lambda: run.signalled)
        if show and loss is not None:
            run.show_validation(loss)
        return loss

    # Loop
    with as_at_start():
        before = validate(show=not run.step)
    if before is not None and not math.isfinite(before):
        raise UserError(f"The loss is not finite in {trainer.precision} even before training. Set PRECISION=fp32.")
    batch, tokens = batch_for(run.step)
    while run.going and before is not None:
        weight = int((batch.labels != NO_LABEL).sum()) / (rows * model.answers_per_row)
        with run.train_on(batch, settings.lr * schedule(run.done, steps), tokens, weight):
            batch, tokens = batch_for(run.step + 1)
        if run.validation_due:
            validate()

    # Results: the adapter first, since all else could be made from it.
    if run.done >= 1 and world.is_main:
        with writing(folder := settings.output / "adapter") as unfinished:
            model.save_adapter(unfinished, trainer.optimizer.exact_weights())
            tokenizer.save_pretrained(unfinished)
            seen = source.seen | {example.digest for example in splits.train}
            write_record(unfinished, pretrained.fingerprint, pretrained.parameters, quantized, seen)
            shutil.rmtree(folder, ignore_errors=True)  # of an earlier attempt; the checkpoint holds all of this one
    after = validate() if run.done >= 1 else None
    if before is None or after is None:
        return run.finish(None)
    samples, table = Samples(data.val, tokenizer, settings.samples * world.is_main), []
    with run.evaluating():
        try:
            with as_at_start():
                first_answers = samples.answers(model)
            table = samples.table(first_answers, samples.answers(model))
        except torch.OutOfMemoryError:
            world.print("The GPU has no room to answer the samples. TASK=generate has more.")
    if world.is_main:
        write_json(settings.output / "samples.json", {"version": 1, "samples": table})
    for sample in table:
        world.print("".join(f"\n  {name + ':':<10}{' '.join(text.split())[-300:]}" for name, text in sample.items()))
    world.print(f"\nValidation loss {before:.3f} before and {after:.3f} after {run.step:,} steps")
    return run.finish(
        {
            "val_loss": round(after, 4),
            "val_loss_before": round(before, 4),
            "model": pretrained.name,
            "train_examples": len(data.train),
            "val_examples": len(data.val),
            "marked_examples": splits.marked,
            "leaked_examples": splits.leaked,
            "truncated_examples": data.truncated,
            "left_out_examples": data.left_out,
            "quantized": quantized,
            "fused": model.kernels is not None,
            "int8": model.int8 is not None,
            "packed": packed,
            "recomputed": bool(trainer.recomputed),
        }
    )
