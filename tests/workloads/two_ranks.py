"""A program for each of two ranks: it trains small models by each method of exchange, and saves what came of it.

test_harness.py starts it once and judges the results. With a GPU, the ranks' steps are compiled and captured.
"""

import copy
import os
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import BERT, LLM, NMT, RESNET, settings, small_llama

ROWS, STEPS = 4, 4  # rows of both ranks together


def bert_case(bert, random):
    shard = random.integers(4, 128, 2000, dtype=np.uint16)
    batches = [bert.batches.sample([shard], 128, ROWS, 32, [step]) for step in range(STEPS)]
    return bert.model.Bert(bert.settings.SIZES["debug"], 128, dropout=0.0), bert.lamb.Lamb, batches


def resnet_case(resnet, _):
    batches = [
        (torch.randint(256, (ROWS, 16, 16, 3), dtype=torch.uint8), torch.randint(5, [ROWS])) for _ in range(STEPS)
    ]
    return resnet.model.ResNet(resnet.settings.SIZES["debug"], 5, 16), partial(resnet.sgd.Sgd, weight_decay=0), batches


def nmt_case(nmt, random):
    lengths = random.integers(2, 20, (12 * STEPS, 2))
    starts = lengths.cumsum().reshape(-1, 2) - lengths
    tokens = SimpleNamespace(pieces=random.integers(4, 48, lengths.sum()), lengths=lengths, starts=starts)
    batches = [nmt.batches.assemble(tokens, range(12 * step, 12 * step + 12), ROWS, 64)[:1] for step in range(STEPS)]
    recipe = nmt.settings.replace(nmt.settings.RECIPES["debug"], dropout=0.0)
    return nmt.model.Transformer(recipe, 48), nmt.model.OPTIMIZER, batches


def llm_case(llm, random):
    ends = random.integers(4, 30, 100).cumsum()
    tokens = llm.tokens.Tokens(random.integers(128, size=ends[-1]), random.random(ends[-1]) < 0.5, ends)
    batches = [llm.batches.Rows(tokens, 64, True).training_batch(step, ROWS, 1)[0] for step in range(STEPS)]
    model = llm.model.Lora(llm.model.new_adapter(small_llama(128), 4, 8))
    model.row_width = 64
    return model, llm.model.OPTIMIZER, batches


CASES = {NMT: nmt_case, BERT: bert_case, RESNET: resnet_case, LLM: llm_case}


def train(workload, world, case, plan=None, lr=0.0, passes=1, rows=slice(None), steps=STEPS):
    """The flat gradient and the weights after each step, and the weights once the ranks have been synchronised."""
    model, optimizer, batches = case
    options = settings(workload, PRECISION="fp32", COMPILE=int(bool(plan)))
    trainer = workload.trainer.Trainer(copy.deepcopy(model), optimizer, options, world, fewest_passes=passes)
    result = {"start": trainer.optimizer.weights.cpu().clone(), "gradients": [], "weights": []}
    trainer.prepare([tensor[rows] for tensor in batches[0]])
    if plan:
        trainer.use(workload.link.Plan(*plan))
    for batch in batches[:steps]:
        if trainer.on_gpu:
            torch.cuda._sleep(10**8)  # a bucket that is sent before its event would then be the last step's
        trainer.start([tensor[rows] for tensor in batch], lr)
        trainer.finish()
        result["gradients"].append(trainer.optimizer.gradient.cpu().clone())
        result["weights"].append(trainer.optimizer.weights.cpu().clone())
    trainer.synchronize()
    return result | {"end": trainer.optimizer.weights.cpu().clone(), "captured": trainer.backward.graph is not None}


class AbortsAtShutdown:
    """Gloo's threads sometimes do that, in a race. It must not fail a job that has finished."""

    def __del__(self, abort=os.abort):
        abort()


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    world, results = None, {}
    for folder in [folder for folder in CASES if folder.name in sys.argv[2:]]:
        with modules(folder) as workload:
            world = world or workload.distributed.World(settings(workload))
            mine = slice(world.rank * ROWS // 2, (world.rank + 1) * ROWS // 2)
            torch.manual_seed(0)
            case = CASES[folder](workload, np.random.default_rng(0))
            for parameter in case[0].parameters():  # some begin at zero, and would hide others' gradients
                parameter.data += 0.05 * torch.randn_like(parameter)
            run = partial(train, workload, world, case)
            # Batch norm sees one rank's rows, so the lone process takes the batch in the same halves.
            found = {"whole": run(passes=2 if folder == RESNET else 1), "fp32": run(["fp32"], rows=mine)}
            if folder == BERT:
                found |= {
                    "two passes": run(["fp32"], rows=mine, passes=2),
                    "bf16": run(["bf16"], rows=mine),
                    "powersgd": run(["powersgd"], rows=mine),
                    "accumulate": run(["accumulate", 3], rows=mine, lr=0.01),
                    "local": run(["local", 3], rows=mine, lr=0.01),
                    "alone": run(rows=mine, lr=0.01, steps=3),
                }
            results[folder.name] = found
    torch.save(results, f"{sys.argv[1]}/{world.rank}.pt")
    trap = AbortsAtShutdown()
    print("last words")
    world.exit(7)
