"""The lines that gpu.py gathers from the training benchmarks, and a way to run a workload for its metrics."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

WORKLOADS = Path(__file__).resolve().parents[1] / "workloads"
PEERS_TARGET = 0.9


def report(name: str, unit: str, target: float, ours: float, typical: float, **more: float) -> None:
    """`public`, among `more`, is the highest published figure in the same unit."""
    ratio = round(ours / typical, 3)
    print(f"{name}: {ours:,.1f} beside {typical:,.1f} {unit}, {ratio}x")
    figures = {key: round(value, 2) for key, value in {"ours": ours, "typical": typical, **more}.items()}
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
