"""Whether int8 products train 4-bit weights as well as bf16 products: `python benchmarks/llm_quality.py`, on an H100.

finetune-llm teaches its default model, or MODEL, to translate the first pairs of Multi30k, and validates in bf16 on
that corpus's validation pairs. MULTI30K names a folder with the corpus. The runs share the card.
"""

import argparse
import gzip
import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from comparison import run_workload

PAIRS, SEEDS = (400, 4000), (1, 2, 3, 4)
PRECISIONS = {"bf16": "bf16", "int8": "auto"}  # for the products of each kind


def write_pairs(folder: Path, count: int) -> Path:
    folder.mkdir()
    for split, most in ("train", count), ("val", None):
        paths = (Path(os.environ["MULTI30K"], f"{split}.{language}.gz") for language in ("en", "de"))
        english, german = (gzip.decompress(path.read_bytes()).decode().splitlines() for path in paths)
        pairs = islice(zip(english, german, strict=True), most)
        rows = ({"prompt": f"In German: {asked}", "completion": answer} for asked, answer in pairs)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def validation_loss(data: Path, products: str, seed: int) -> float:
    settings = {"DATA": data, "QUANTIZE": "4bit", "PRECISION": PRECISIONS[products], "SEED": seed, "SAMPLES": 0}
    with tempfile.TemporaryDirectory() as output:
        metrics = run_workload("finetune-llm", Path(output), **settings)
    if metrics["int8"] != (products == "int8"):
        sys.exit("This card or model does not train in int8.")
    return metrics["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if "MULTI30K" not in os.environ:
        parser.error("Set MULTI30K to a folder with train.en.gz, train.de.gz, val.en.gz and val.de.gz.")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2 * len(SEEDS)) as pool:
        for count in PAIRS:
            data = write_pairs(Path(scratch, str(count)), count)
            runs = {kind: [pool.submit(validation_loss, data, kind, seed) for seed in SEEDS] for kind in PRECISIONS}
            for kind, started in runs.items():
                losses = [run.result() for run in started]
                print(f"{count:,} pairs, {kind}: mean loss {statistics.mean(losses):.4f} of", *losses, flush=True)


if __name__ == "__main__":
    main()
