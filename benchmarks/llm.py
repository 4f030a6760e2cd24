"""finetune-llm against the typical script, in tokens a second: `python benchmarks/llm.py`.

Both train LoRA of rank 16 on all linear layers of a model with Llama-3.2-1B's shape and random weights, on the
same made-up examples, whose lengths are log-normal with a median of 148. Padding counts for neither.
"""

import argparse
import sys
from itertools import count
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "workloads" / "finetune-llm"))

from batches import NO_LABEL, Rows
from comparison import report, report_peers
from harness.distributed import World
from harness.hardware import DTYPES, pick_precision
from harness.trainer import Trainer
from model import OPTIMIZER, Lora
from settings import Settings
from step_timing import alone_and_with_peers, rate, world_of_one
from tokens import Tokens

TARGET = 5
EXAMPLES, MEDIAN, SPREAD, WIDTH, ROWS, LR = 4000, 148, 0.8, 1024, 8, 1e-4
TYPICAL_BATCH, TYPICAL_BATCHES = 8, 10  # few, because cuDNN's attention stalls on each new shape
FIELDS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {"1b": (128_256, 2048, 8192, 16, 32), "debug": (512, 32, 64, 2, 8)}


def config(size: str) -> LlamaConfig:
    return LlamaConfig(**dict(zip(FIELDS, SHAPES[size], strict=True)), num_key_value_heads=8, tie_word_embeddings=True)


def base_model(size: str, world: World) -> torch.nn.Module:
    with world.device:
        return AutoModelForCausalLM.from_config(config(size), dtype=DTYPES[pick_precision("auto", world.hardware)])


def examples(size: str) -> Tokens:
    """The second half of each is its answer."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(MEDIAN), SPREAD, EXAMPLES).round().clip(8, WIDTH).astype(int)
    is_answer = np.concatenate([np.arange(length) >= length // 2 for length in lengths])
    return Tokens(random.integers(SHAPES[size][0], size=len(is_answer), dtype=np.int32), is_answer, lengths.cumsum())


def typical(size: str, world: World) -> float:
    """At its best: the batches are already on the device, and every shape has been seen once."""
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model, tokens, batches = get_peft_model(base_model(size, world), lora).train(), examples(size), []
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], LR)
    for start in range(0, TYPICAL_BATCH * TYPICAL_BATCHES, TYPICAL_BATCH):
        chosen = [tokens[index] for index in range(start, start + TYPICAL_BATCH)]
        ids, is_answer, real = (
            pad_sequence([torch.tensor(each) for each in column], batch_first=True).long().to(world.device)
            for column in (*zip(*chosen, strict=True), [np.ones(len(ids)) for ids, _ in chosen])
        )
        batches.append({"input_ids": ids, "attention_mask": real, "labels": ids.where(is_answer > 0, NO_LABEL)})
    real = sum(int(batch["attention_mask"].sum()) for batch in batches)
    print(f"Typical script: {1 - real / sum(batch['labels'].numel() for batch in batches):.0%} padding")

    def every_batch() -> None:
        for batch in batches:
            with torch.autocast(world.device.type, model.dtype, model.dtype != torch.float32):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return rate(every_batch, real, warm_up=1)


def ours(size: str, world: World) -> list[float]:
    rows, model = Rows(examples(size), WIDTH, packed=True), Lora(base_model(size, world), 16, 32)
    model.answers_per_row = rows.tokens.is_answer.sum() / len(rows)
    trainer = Trainer(model, OPTIMIZER, Settings(), world, max_grad_norm=1.0)
    batches = (rows.training_batch(step, ROWS, seed=1)[0] for step in count())
    return alone_and_with_peers(trainer, batches, LR, ROWS * len(rows.tokens.ids) / len(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1b", choices=SHAPES, help="debug tries the benchmark on a CPU")
    size = parser.parse_args().size
    if size == "1b" and not torch.cuda.is_available():
        parser.error("This size needs a GPU. To try the benchmark on a CPU, add: --size debug")
    world = world_of_one()
    alone, with_peers = ours(size, world)
    report("finetune-llm", "tokens/s", TARGET, alone, typical(size, world))
    report_peers("finetune-llm", "tokens/s", with_peers, alone)


if __name__ == "__main__":
    main()
