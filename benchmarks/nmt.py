"""train-nmt against the typical script, in target tokens a second: `python benchmarks/nmt.py`.

Both train Transformer-base on the same made-up text. train-nmt's rate is the one in its metrics.json:
the whole loop from the first step, with reading, packing, clipping and logging, and without compiling.
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import torch
from comparison import report, report_peers, run_workload
from nmt_corpus import write_corpus
from nmt_typical import BATCHES, SENTENCES, Translator, tokens_per_second
from sentencepiece import SentencePieceProcessor

TARGET, UNIT = 7, "target tokens/s"
PAIRS = 50_000


def alone_and_with_peers(folder: Path, size: str, steps: int) -> list[float]:
    """EXCHANGE=fp32 sends a lone process down the path of several."""
    print(f"Training {size} for {steps:,} steps, twice", flush=True)
    settings = {"DATA": folder / "text", "CACHE_DIR": folder, "SIZE": size, "STEPS": steps, "BEAM": 1}
    runs = [
        run_workload("train-nmt", folder / size / exchange, EXCHANGE=exchange, EVAL_STEPS=steps, **settings)
        for exchange in ("auto", "fp32")
    ]
    if torch.cuda.is_available() and not all(metrics["cuda_graph"] for metrics in runs):
        print("A run had no CUDA graph")
    return [metrics["tokens_per_s"] for metrics in runs]


def run_typical(folder: Path, size: str) -> float:
    """With the vocabulary and the model's size that the workload used."""
    saved = torch.load(folder / size / "auto" / "model.pt", map_location="cpu")
    vocabulary, recipe = SentencePieceProcessor(model_proto=saved["vocabulary"]), saved["recipe"]
    sides = [(folder / "text" / f"train.{language}").read_text().splitlines() for language in ("en", "de")]
    encoded = (vocabulary.encode(list(pair), add_eos=True) for pair in zip(*sides, strict=True))
    fitting = (pair for pair in encoded if max(map(len, pair)) <= recipe["max_length"])
    model = Translator(len(vocabulary), *(recipe[key] for key in ("layers", "width", "heads", "hidden")))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return tokens_per_second(model, list(islice(fitting, BATCHES * SENTENCES)), device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="base", help="debug tries the benchmark itself on a CPU")
    parser.add_argument("--steps", type=int, default=200)
    given = parser.parse_args()
    if given.size == "base" and not torch.cuda.is_available():
        parser.error("Transformer-base needs a GPU. To try the benchmark on a CPU, add: --size debug")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_corpus(folder / "text", PAIRS)
        alone, with_peers = alone_and_with_peers(folder, given.size, given.steps)
        report("train-nmt", UNIT, TARGET, alone, run_typical(folder, given.size))
        report_peers(f"train-nmt {given.size}", UNIT, with_peers, alone)
        if given.size == "base":
            alone, with_peers = alone_and_with_peers(folder, "small", 4 * given.steps)
            report_peers("train-nmt small", UNIT, with_peers, alone)


if __name__ == "__main__":
    main()
