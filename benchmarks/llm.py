"""finetune-llm beside Liger and Unsloth, and from a cold start: `python benchmarks/llm.py`.

All train LoRA of rank 16 on the same files of llm_inputs.py, with 8,192 tokens a step. Padding counts for none.
Ours runs the last feed-forward part and the output layer only where there is a label, which is half of these tokens.
Its attention skips the pairs that lie in different examples, which Liger's rows only mask.
On an H100 our 8B model's frozen products are in 8-bit integers, and Unsloth's in bf16.
The peers must be installed: `pip install liger-kernel unsloth`.
"""

import argparse
import gc
import os
import subprocess
import sys
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from llm_inputs import LONGEST, WORKLOAD, examples, model_folder, run_cold

sys.path.insert(0, str(WORKLOAD))

from batches import Rows
from comparison import NO_SLOWER, report, report_peers
from harness.distributed import World
from loading import Source
from settings import Settings
from step_timing import alone_and_with_peers, world_of_one
from tokens import Tokens
from training import LoraTrainer

ROWS, LR = 8, 1e-4
LIGER_TARGET, UNSLOTH_TARGET, COLD_SECONDS = 2, 1.5, 25


def prepared(size: str, world: World) -> tuple[LoraTrainer, Rows]:
    ids = examples(size)
    is_answer = np.concatenate([np.arange(len(each)) >= len(each) // 2 for each in ids])
    rows = Rows(Tokens(np.concatenate(ids), is_answer, np.cumsum([len(each) for each in ids])), LONGEST, packed=True)
    with patch.dict(os.environ, MODEL=str(model_folder(size)), QUANTIZE="4bit" if size == "8b" else "none"):
        settings = Settings()
    model, _ = Source.of(settings).load(world, LONGEST)
    model.answers_per_row = is_answer.sum() / len(rows)
    return LoraTrainer(model, rows, ROWS, settings, world), rows


def ours(size: str, world: World) -> list[float]:
    """Tokens a second, alone and on the path of several GPUs. Each batch is made as it is needed."""
    trainer, rows = prepared(size, world)
    batches = (rows.training_batch(step, ROWS, seed=1)[0] for step in count())
    rates = alone_and_with_peers(trainer, batches, LR, ROWS * (len(rows.tokens.ids) - len(rows.tokens)) / len(rows))
    del trainer
    gc.collect()
    torch.cuda.empty_cache()
    return rates


def peer(name: str, size: str) -> float:
    script = Path(__file__).with_name("llm_peers.py")
    done = subprocess.run(
        [sys.executable, script, name, size], cwd=model_folder(size).parent, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return float(done.stdout.partition("Tokens a second:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["debug"], help="try our side of the benchmark on a CPU")
    if parser.parse_args().size:
        alone, with_peers = ours("debug", world_of_one())
        report_peers("finetune-llm", "tokens/s", with_peers, alone)
        return
    if not torch.cuda.is_available():
        parser.error("This size needs a GPU. To try the benchmark on a CPU, add: --size debug")

    cold = run_cold("1b")
    print(
        f"One epoch of {cold['train_examples']:,} examples: {cold['seconds']:.1f} s, {cold['train_seconds']} training"
    )
    epochs_an_hour = 3600 / cold["seconds"], 3600 / COLD_SECONDS
    report(f"finetune-llm, an epoch from a cold start, beside {COLD_SECONDS} s", "epochs/hour", 1, *epochs_an_hour)
    plain = 3600 / run_cold("1b", COMPILE=0)["seconds"]
    report("finetune-llm, that epoch beside COMPILE=0", "epochs/hour", NO_SLOWER, epochs_an_hour[0], plain)
    world, liger = world_of_one(), peer("liger", "1b")
    small, with_peers = ours("1b", world)
    report("finetune-llm, 1B, beside Liger", "tokens/s", LIGER_TARGET, small, liger)
    report_peers("finetune-llm", "tokens/s", with_peers, small)
    unsloth = peer("unsloth", "8b")
    report("finetune-llm, 8B in 4 bits, beside Unsloth", "tokens/s", UNSLOTH_TARGET, ours("8b", world)[0], unsloth)
    report("finetune-llm, 1B, beside Unsloth", "tokens/s", 0, small, peer("unsloth", "1b"))


if __name__ == "__main__":
    main()
