"""Short runs from files on four cores, from start to end, beside COMPILE=0: `python benchmarks/from_files.py`.

Each run is `python train.py` with empty caches, so it also prepares its data. MULTI30K and WIKITEXT name folders with
those corpora; without them each run downloads its own. The photos are made up.
"""

import argparse
import csv
import os
import tempfile
import time
from pathlib import Path

from comparison import FEW_CORES, NO_SLOWER, report, run_workload, use_cores
from photos import write_photos


def logged(output: Path, column: str) -> list[float]:
    """A figure of each step."""
    with (output / "iterations.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file)]


def compare(folder: Path, name: str, unit: str, **settings: object) -> bool:
    """Say whether the run with COMPILE=auto compiled."""
    runs_an_hour, compiled = [], False
    for mode in "auto", "0":
        place = folder / name / mode
        caches = {cache: place / cache for cache in ("CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        began = time.perf_counter()
        metrics = run_workload(name, place, COMPILE=mode, **settings, **caches)
        seconds = time.perf_counter() - began
        waiting = sum(logged(place, "data_wait")) / sum(logged(place, "seconds"))
        training = f"{metrics[f'{unit}_per_s']:,.0f} {unit}/s in training, of which {waiting:.1%} waits for data"
        print(f"{name}, COMPILE={mode}: {seconds:.1f} s in all; {training}")
        runs_an_hour.append(3600 / seconds)
        compiled |= metrics["compiled"]
    title = f"{name}, {settings['STEPS']:,} steps from start to end, beside COMPILE=0"
    report(title, "runs/hour", NO_SLOWER, *runs_an_hour)
    return compiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["debug"], help="try the benchmark itself on a CPU")
    size = parser.parse_args().size
    use_cores(sorted(os.sched_getaffinity(0))[:FEW_CORES])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sentences, text = (os.environ.get(name) for name in ("MULTI30K", "WIKITEXT"))
        settings = {"DATA": Path(sentences).resolve() if sentences else "multi30k", "STEPS": 200, "BEAM": 1}
        compare(folder, "train-nmt", "tokens", SIZE=size or "small", **settings)
        settings = {"DATA": Path(text).resolve() if text else "wikitext-2", "STEPS": 200}
        compare(folder, "pretrain-bert", "sequences", SIZE=size or "small", **settings)
        settings = {"DATA": write_photos(folder / "photos", 300), "STEPS": 40}
        compare(folder, "train-resnet", "images", SIZE=size or "resnet50", **settings)


if __name__ == "__main__":
    main()
