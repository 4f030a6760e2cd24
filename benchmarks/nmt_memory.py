"""Host memory of train-nmt's data path on a corpus of WMT16's length: `python benchmarks/nmt_memory.py`.

It checks, learns, encodes and packs made-up text with the `base` recipe, at a tenth of the length and
at the full length. It needs 2.5 GB of disk and no GPU.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from comparison import WORKLOADS
from nmt_corpus import write_corpus

sys.path.insert(0, str(WORKLOADS / "train-nmt"))

BATCHES = 500


def memory_mib(field: str) -> int:
    found = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) // 1024


def measure(folder: Path) -> dict[str, int]:
    """Run once to fill the cache, and again to see what training holds."""
    from batches import Place, training_batches
    from corpus import open_corpus
    from settings import RECIPES, Settings
    from tokens import Vocabulary, encode_corpus, learn_vocabulary

    imported, began = memory_mib("RssAnon"), time.process_time()
    os.environ.update(DATA=str(folder), CACHE_DIR=str(folder))
    settings, recipe = Settings(), RECIPES["base"]
    corpus = open_corpus(settings)
    vocabulary = Vocabulary(learn_vocabulary(corpus, recipe.vocab_size, settings.cache))
    tokens = encode_corpus(corpus, vocabulary, settings.cache)
    tokens.keep_within(recipe.max_length)
    seconds, peak = round(time.process_time() - began), memory_mib("VmHWM")
    batches = training_batches(tokens, recipe.rows, recipe.max_length, 1, 0, 1, Place())
    held = max(memory_mib("RssAnon") for _ in islice(batches, BATCHES)) - imported
    return {"seconds": seconds, "peak": peak, "held": held, "on_disk": tokens.pieces.nbytes // 2**20}


def in_new_process(folder: Path) -> dict[str, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, folder).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4_500_000)
    full = parser.parse_args().pairs
    peaks = []
    for pairs in full // 10, full:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "text"
            write_corpus(folder, pairs)
            text = sum(path.stat().st_size for path in folder.iterdir()) // 2**20
            first, again = in_new_process(folder), in_new_process(folder)
        peaks.append(first["peak"])
        print(
            f"{pairs:,} pairs, {text:,} MiB of text, {first['on_disk']:,} MiB encoded. Preparing: "
            f"{first['seconds']} CPU seconds, peak {first['peak']:,} MiB resident (PyTorch included). "
            f"Training: the data path holds {again['held']:,} MiB.",
            flush=True,
        )
    print(f"Ten times the text takes {peaks[1] / peaks[0]:.2f}x the peak memory.")


if __name__ == "__main__":
    main()
