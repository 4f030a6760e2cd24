"""Run the GPU benchmarks one after another, and print each ratio beside its target.

The exit status is 1 if a benchmark failed or a target was missed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

BENCHMARKS = ("nmt", "multi30k", "bert", "resnet", "from_files", "long_run", "llm", "llm_memory", "cuda_kernels")
FIELDS = {"name", "ratio", "target", "unit", "ours", "peer"}


def comparison(line: str) -> dict | None:
    try:
        found = json.loads(line)
    except ValueError:
        return None
    return found if isinstance(found, dict) and found.keys() >= FIELDS else None


def run(script: Path) -> tuple[list[dict], str]:
    """Its comparisons, and what went wrong. A process of its own gives each benchmark an empty GPU."""
    print(f"Running {script.name}", file=sys.stderr, flush=True)
    results = []
    with subprocess.Popen([sys.executable, "-u", script], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if result := comparison(line):
                results.append(result)
            else:
                print(line, end="", file=sys.stderr)
    if process.returncode:
        return results, f"exit status {process.returncode}"
    return results, "" if results else "no result"


def table(results: list[dict]) -> str:
    rows = [["Benchmark", "Unit", "Ours", "Beside", "Ratio", "Of the best published", "Target", "Verdict"]]
    for result in results:
        rates = [f"{result[key]:,.{int(result[key] < 100)}f}" for key in ("ours", "peer")]
        share = f"{result['ours'] / result['public']:.0%}" if "public" in result else ""
        verdict = [f"{result['target']:.2f}x", "met" if met(result) else "MISSED"] if result["target"] else ["", ""]
        rows.append([result["name"], result["unit"], *rates, f"{result['ratio']:.2f}x", share, *verdict])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def met(result: dict) -> bool:
    return result["ratio"] >= result["target"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"{', '.join(BENCHMARKS)} or a script's path (default: all)")
    names = parser.parse_args().names or BENCHMARKS
    scripts = [Path(__file__).with_name(f"{name}.py") if name in BENCHMARKS else Path(name) for name in names]
    for script in scripts:
        if not script.is_file():
            parser.error(f"there is no benchmark {script}. Choose from {', '.join(BENCHMARKS)}.")

    results, failures = [], []
    for script in scripts:
        found, failure = run(script)
        results += found
        if failure:
            failures.append(f"{script.name} FAILED: {failure}")
    print("\n".join([table(results), *failures] if results else failures))
    sys.exit(bool(failures) or not all(map(met, results)))


if __name__ == "__main__":
    main()
