"""train-nmt's score on Multi30k test2016 with its defaults, and its time: `python benchmarks/multi30k.py`.

It also gives the score as papers report it: lower-cased, and tokenised as the data set's own scripts do. That needs
`sacremoses`. DATA names a folder with the corpus; without it the corpus is downloaded.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import sacrebleu
import torch
from comparison import WORKLOADS, report, run_workload
from sacremoses import MosesPunctNormalizer, MosesTokenizer

sys.path.insert(0, str(WORKLOADS / "train-nmt"))

from corpus import open_corpus
from settings import Settings

TARGET, SECONDS = 40, 180
BEST_PUBLISHED = 41.02  # from text alone, lower-cased and tokenised


def as_in_papers(lines: list[str]) -> list[str]:
    normaliser, tokeniser = MosesPunctNormalizer("de"), MosesTokenizer("de")
    return [tokeniser.tokenize(normaliser.normalize(line.lower()), return_str=True) for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available() and "SIZE" not in os.environ:
        parser.error("This needs a GPU. To try the benchmark on a CPU, set SIZE=debug.")
    references = [target for _, target in open_corpus(Settings()).pairs("test")]
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        metrics = run_workload("train-nmt", Path(scratch))
        seconds = time.perf_counter() - began
        hypotheses = (Path(scratch) / "hypotheses.txt").read_text().splitlines()
    print(f"{metrics['steps']:,} steps in {metrics['train_seconds']} s; validation BLEU {metrics['val_bleu']}")
    tokenised = sacrebleu.corpus_bleu(as_in_papers(hypotheses), [as_in_papers(references)], tokenize="none", force=True)
    report("Multi30k", "sacreBLEU", 1, metrics["test_bleu"], TARGET)
    report("Multi30k, lower-cased and tokenised", "BLEU", 0, tokenised.score, BEST_PUBLISHED, public=BEST_PUBLISHED)
    report("Multi30k, three minutes beside the whole run", "s", 1, SECONDS, seconds)


if __name__ == "__main__":
    main()
