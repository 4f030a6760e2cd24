"""The lines that gpu.py gathers from the training benchmarks, and a way to run a workload for its metrics."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

WORKLOADS = Path(__file__).resolve().parents[1] / "workloads"
PEERS_TARGET = 0.9
NO_SLOWER = 0.97  # within the noise of starting Python
FEW_CORES = 4  # as the cheapest GPU instances have


def report(name: str, unit: str, target: float, ours: float, peer: float, **more: float) -> None:
    """`public`, among `more`, is the highest published figure in the same unit."""
    ratio = round(ours / peer, 3)
    print(f"{name}: {ours:,.1f} beside {peer:,.1f} {unit}, {ratio}x")
    figures = {key: round(value, 2) for key, value in {"ours": ours, "peer": peer, **more}.items()}
    print(json.dumps({"name": name, "ratio": ratio, "target": target, "unit": unit, **figures}), flush=True)


def report_peers(name: str, unit: str, with_peers: float, alone: float) -> None:
    report(f"{name}, the path of several GPUs", unit, PEERS_TARGET, with_peers, alone)


def run_workload(name: str, output: Path, **settings: object) -> dict[str, Any]:
    environment = os.environ | {key: str(value) for key, value in {"OUTPUT_DIR": output, **settings}.items()}
    command = [sys.executable, WORKLOADS / name / "train.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    metrics: dict[str, Any] = json.loads((output / "metrics.json").read_text())
    return metrics


def use_cores(cores: list[int]) -> None:
    """Keep all threads of this process, and whatever it starts from now on, to these cores."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)
