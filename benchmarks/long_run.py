"""A run that is only just long enough to compile, beside COMPILE=0: `python benchmarks/long_run.py`.

Compiling pays least there. The run is from_files.py's for ResNet-50, the workload that gains least by it.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from comparison import FEW_CORES, WORKLOADS, run_workload, use_cores
from from_files import compare, logged
from photos import write_photos

sys.path.insert(0, str(WORKLOADS / "train-resnet"))

from harness.compiling import FIRST_LOOK, MARGIN
from model import ResNet

SPARE = 1.06  # for a step that is a little faster than in the trial


def main() -> None:
    use_cores(sorted(os.sched_getaffinity(0))[:FEW_CORES])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = {"SIZE": "resnet50", "DATA": write_photos(folder / "photos", 300)}
        run_workload("train-resnet", folder, STEPS=FIRST_LOOK, CACHE_DIR=folder, **settings)
        step = statistics.median(logged(folder, "seconds"))
        threshold = MARGIN * ResNet.compile_seconds / ResNet.compile_saving
        steps = FIRST_LOOK + round(SPARE * threshold / step)
        if not compare(folder, "train-resnet", "images", STEPS=steps, **settings):
            sys.exit("The run did not compile.")


if __name__ == "__main__":
    main()
