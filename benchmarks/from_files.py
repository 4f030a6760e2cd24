"""Short runs from files on four cores, from start to end, beside COMPILE=0: `python benchmarks/from_files.py`.

Each run is `python train.py` with empty caches, so it also prepares its data. MULTI30K and WIKITEXT name folders with
those corpora; without them each run downloads its own. The photos are made up.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from comparison import FEW_CORES, report, run_workload, use_cores
from photos import write_photos

TARGET = 0.97  # no slower, within the noise of starting Python


def compare(folder: Path, name: str, unit: str, **settings: object) -> None:
    runs_an_hour = []
    for mode in "auto", "0":
        place = folder / name / mode
        caches = {cache: place / cache for cache in ("CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        began = time.perf_counter()
        metrics = run_workload(name, place, COMPILE=mode, **settings, **caches)
        seconds = time.perf_counter() - began
        print(f"{name}, COMPILE={mode}: {seconds:.1f} s in all; {metrics[f'{unit}_per_s']:,.0f} {unit}/s in training")
        runs_an_hour.append(3600 / seconds)
    report(f"{name}, {settings['STEPS']} steps from start to end, beside COMPILE=0", "runs/hour", TARGET, *runs_an_hour)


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
