"""train-nmt beside PyTorch's own layers at their fastest, in target tokens a second: `python benchmarks/nmt.py`.

Both train Transformer-base on the same made-up text. train-nmt's rate is the one in its metrics.json:
the whole loop from the first step, with reading, packing, clipping and logging, and without compiling.

Both pack several sentences into a row. Ours does less work in each layer: it has no biases, no gain in the inner
norms, dropout only on the embeddings and on each block's output, and a bf16 residual stream.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from comparison import report, report_peers, run_workload
from nmt_corpus import write_corpus
from nmt_peer import Settings, tokens_per_second

TARGET, UNIT = 1, "target tokens/s"
PAIRS = 20_000
SMALL_RUNS = 3  # its step lasts 4 ms, so anything that holds up the host shows


def ours(size: str, steps: int, exchange: str) -> float:
    """EXCHANGE=fp32 sends a lone process down the path of several."""
    settings = {"SIZE": size, "STEPS": steps, "EVAL_STEPS": steps, "EXCHANGE": exchange, "COMPILE": 1, "BEAM": 1}
    with tempfile.TemporaryDirectory() as output:
        metrics = run_workload("train-nmt", Path(output), **settings)
    if torch.cuda.is_available() and not metrics["cuda_graph"]:
        print("A run had no CUDA graph")
    return metrics["tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="base", help="debug tries the benchmark itself on a CPU")
    parser.add_argument("--steps", type=int, default=100)
    given = parser.parse_args()
    if given.size == "base" and not torch.cuda.is_available():
        parser.error("Transformer-base needs a GPU. To try the benchmark on a CPU, add: --size debug")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_corpus(folder / "text", PAIRS)
        os.environ.update(DATA=str(folder / "text"), CACHE_DIR=scratch, SIZE=given.size)
        alone = ours(given.size, given.steps, "auto")
        report_peers(f"train-nmt {given.size}", UNIT, ours(given.size, given.steps, "fp32"), alone)
        report("train-nmt, beside PyTorch's layers", UNIT, TARGET, alone, tokens_per_second(Settings()))
        if given.size == "base":
            alone = ours("small", 8 * given.steps, "auto")
            for number in range(1, SMALL_RUNS + 1):
                report_peers(f"train-nmt small, run {number}", UNIT, ours("small", 8 * given.steps, "fp32"), alone)


if __name__ == "__main__":
    main()
