"""Processor time and memory for reading a log of a million rows: `python benchmarks/curves.py`.

Each is read in a process of its own, as a node reads it. pandas reads the same files as a peer.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_rig import report

from tests.made_up_runs import scalar_record

ROWS = 1_000_000
OURS = """
from gpuherd.agent.telemetry.run_reader import Reader
reader = Reader({"loss": "loss ([0-9.]+)"} if path.endswith(".out") else {})
def read():
    reader.update({f"outputs/{os.path.basename(path)}": path}, path, [], False)
    return len(reader.runs()[-1].curves["loss"].series)
"""
PANDAS = """
import pandas
def read():
    return len(pandas.read_csv(path) if path.endswith(".csv") else pandas.read_json(path, lines=True))
"""
MEASURE = """
began = time.process_time(); rows = read(); first = time.process_time(); read(); again = time.process_time()
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps({"rows": rows, "seconds": first - began, "next_look_seconds": again - first, "peak_mb": peak / 1000}))
"""
LINES = {
    "metrics.csv": lambda step: (b"step,loss\n" if step == 1 else b"") + f"{step},{1 + 1 / step}\n".encode(),
    "metrics.jsonl": lambda step: json.dumps({"step": step, "loss": 1 + 1 / step}).encode() + b"\n",
    "printed.out": lambda step: f"step {step}: loss {1 + 1 / step:.4f}\n".encode(),
    "events.out.tfevents.1": lambda step: scalar_record("loss", step, step, 1 + 1 / step),
}


def measure(reader, path):
    script = f"import json, os, time\npath = {str(path)!r}\n{reader}{MEASURE}"
    figures = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert figures.pop("rows") == ROWS
    return figures


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name, line in LINES.items():
            path = Path(scratch, name)
            with path.open("wb") as file:
                file.writelines(map(line, range(1, ROWS + 1)))
            figures = measure(OURS, path)
            if name.startswith("metrics"):
                peer = measure(PANDAS, path)
                figures |= {"times_pandas": figures["seconds"] / peer["seconds"], "pandas_mb": peer["peak_mb"]}
            report(name, **figures)


if __name__ == "__main__":
    main()
