"""Sweeps on one real GPU, through the queue of a local node: `python benchmarks/sweep_gpu.py [PART]...`.

shares  Eight runs of a small, eager Transformer at `--gpus 0.25`, against the same eight at `--gpus 1`.
full    Sixteen runs of train-nmt, each to its end. Their curves are written to the file given with --keep.
early   The same sixteen with --stop-early, judged by that file.

The jobs run in this Python's environment, which needs train-nmt's requirements. DATA names a
folder with Multi30k; without it the corpus is downloaded. To try the benchmark on a CPU, add --debug.
"""

import argparse
import json
import os
import shutil
import statistics
from pathlib import Path
from typing import Any

from bench_rig import bench, report, seconds

from gpuherd.agent.protocol.records import JobSummary
from gpuherd.provision.report import folders
from gpuherd.provision.report.entrants import Entrant
from gpuherd.provision.report.ranking import direction
from tests.rig import REPO, Project

SHARE, SPEEDUP_GOAL, TIME_GOAL, PLACE_GOAL = 0.25, 3, 0.5, 2
GRID = {"LR": "3e-4,1e-3,3e-3,1e-2", "DROPOUT": "0.1,0.2,0.3,0.4"}
NMT = {"SIZE": "small", "STEPS": 2400, "WARMUP_STEPS": 400, "EVAL_STEPS": 150, "COMPILE": 0}
"""Not compiled: shares suit a script that waits for the host, and each dropout would be compiled anew."""
DEBUG_NMT = {"SIZE": "debug", "STEPS": 2400, "WARMUP_STEPS": 200, "EVAL_STEPS": 100, "BEAM": 1}
SMALL_RUN = """
import json, os, torch

torch.manual_seed(int(os.environ["SEED"]))
device, size = ("cuda", 32) if torch.cuda.is_available() else ("cpu", 1)
layers = (torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
model = torch.nn.Sequential(torch.nn.Embedding(1000, 256), *layers, torch.nn.Linear(256, 1000)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
text = torch.randint(1000, (8, size, 64), device=device)
for step in range(int(os.environ["STEPS"])):
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = torch.nn.functional.cross_entropy(model(text[step % 8]).flatten(0, 1), text[step % 8].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
with open(os.environ["OUTPUT_DIR"] + "/metrics.json", "w") as file:
    json.dump({"loss": loss.item()}, file)
"""


def deploy(project: Project, name: str, gpus: float, debug: bool, *words: object) -> tuple[float, list[Entrant]]:
    """The seconds that `fab deploy` took, and its runs. With `debug` they book cores instead of a card."""
    booking = ("--nodes", 1) if debug else ("--gpus", gpus)
    took = seconds(lambda: project.fab("deploy", *words, "--name", name, *booking))
    found = (Entrant(folders.read_job(path.parent), path.parent) for path in project.folder.glob("runs/20*/job.json"))
    return took, sorted((run for run in found if run.job["name"] == name), key=lambda run: run.job["submitted"])


def flags(flag: str, values: dict[str, Any]) -> list[str]:
    return [f"{flag}={name}={value}" for name, value in values.items()]


def gaps(jobs: list[JobSummary]) -> list[float]:
    """From each job's end to the start of the script that takes its place."""
    ends = sorted(job["attempts"][-1]["ended"] or 0 for job in jobs)
    starts = sorted(job["attempts"][0]["started"] or 0 for job in jobs)
    return [start - end for end, start in zip(ends, [each for each in starts if each > ends[0]], strict=False)]


def shares(project: Project, debug: bool) -> None:
    yaml = f"environment: host\nrun: python train.py\nvars: {{SEED: '0', STEPS: '{2 if debug else 1000}'}}"
    folder = project.workload("small", yaml, {"train.py": SMALL_RUN})
    deploy(project, "warm-up", 1, debug, folder, "--set=STEPS=2")
    took = {}
    for name, gpus in (("one after another", 1), ("four at a time", SHARE)):
        took[gpus], runs = deploy(project, name, gpus, debug, folder, "--sweep=SEED=1,2,3,4,5,6,7,8")
        between = gaps([run.job for run in runs])
        report(
            f"eight small runs, {name}",
            card=next((card["name"] for card in runs[0].job["gpus"]), None),
            seconds=took[gpus],
            run_seconds=statistics.median(run.job["seconds"] for run in runs),
            median_gap_ms=1000 * statistics.median(between),
            longest_gap_ms=1000 * max(between),
        )
    report("shares of a card", speedup=took[1] / took[SHARE], goal=SPEEDUP_GOAL)


def train_nmt(project: Project, debug: bool) -> list[object]:
    """The words that deploy it. A short run fills the cache first, so that neither sweep pays for that."""
    folder = project.root / "workloads" / "train-nmt"
    words: list[object] = [folder, *([f"--input=DATA={os.environ['DATA']}"] if "DATA" in os.environ else [])]
    settings = DEBUG_NMT if debug else NMT
    if not folder.exists():
        shutil.copytree(REPO / "workloads" / "train-nmt", folder)
        with (folder / "workload.yaml").open("a") as file:
            file.write("environment: host\n")
        short = flags("--set", settings | {"STEPS": 10, "BEAM": 1})
        took, _ = deploy(project, "cache", SHARE, debug, *words, *short)
        report("filling the cache", seconds=took)
    return [*words, *flags("--set", settings), *flags("--sweep", GRID)]


def described(run: Entrant) -> dict[str, Any]:
    started = run.job["attempts"][0]["started"] or 0
    return {
        "vars": {name: run.job["vars"][name] for name in GRID},
        "state": run.job["state"],
        "card": next((card["name"] for card in run.job["gpus"]), None),
        "seconds": run.job["seconds"],
        "results": run.metrics.results,
        "curves": {
            curve.tag: {
                "seconds": (curve.time - started).tolist(),
                "step": curve.step.tolist(),
                "value": curve.value.tolist(),
            }
            for curve in run.curves
            if curve.role in ("train_loss", "eval_loss", "bleu")
        },
    }


def gpu_seconds(runs: list[dict[str, Any]]) -> float:
    return SHARE * sum(float(run["seconds"]) for run in runs)


def steps(runs: list[dict[str, Any]]) -> float:
    return sum(float(max((curve["step"][-1] for curve in run["curves"].values()), default=0)) for run in runs)


def best_first(runs: list[dict[str, Any]], metric: str) -> list[dict[str, Any]]:
    finished = [run for run in runs if run["state"] == "succeeded"]
    return sorted(finished, key=lambda run: run["results"][metric], reverse=not direction(metric)[1])


def full(project: Project, debug: bool, kept: Path) -> None:
    took, runs = deploy(project, "full", SHARE, debug, *train_nmt(project, debug))
    kept.write_text(json.dumps(found := [described(run) for run in runs]))
    report("sixteen runs to their end", card=found[0]["card"], seconds=took, gpu_seconds=gpu_seconds(found))


def early(project: Project, debug: bool, kept: Path, metric: str) -> None:
    took, runs = deploy(project, metric, SHARE, debug, *train_nmt(project, debug), f"--stop-early={metric}")
    cut, whole = [described(run) for run in runs], json.loads(kept.read_text())
    kept.with_suffix(f".{metric}.json").write_text(json.dumps(cut))
    winner, order = best_first(cut, metric)[0], best_first(whole, metric)
    report(
        f"--stop-early {metric}",
        card=winner["card"],
        seconds=took,
        stopped=sum(run["state"] == "cancelled" for run in cut),
        winner={**winner["vars"], metric: winner["results"][metric]},
        best={**order[0]["vars"], metric: order[0]["results"][metric]},
        place=[run["vars"] for run in order].index(winner["vars"]) + 1,
        place_goal=PLACE_GOAL,
        gpu_seconds=gpu_seconds(cut),
        gpu_time_share=gpu_seconds(cut) / gpu_seconds(whole),
        time_goal=TIME_GOAL,
        steps_share=steps(cut) / steps(whole),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["shares", "full", "early"], metavar="PART")
    parser.add_argument("--keep", type=Path, default=REPO / "build" / "sweep_gpu.json")
    parser.add_argument("--metric", action="append", choices=["val_loss", "val_bleu"], help="default: both")
    parser.add_argument("--debug", action="store_true")
    asked = parser.parse_args()
    if unknown := set(asked.parts) - {"shares", "full", "early"}:
        parser.error(f"There is no part {min(unknown)!r}. Choose from: shares, full, early")
    if "early" in asked.parts and "full" not in asked.parts and not asked.keep.exists():
        parser.error(f"There is no {asked.keep} to judge the part `early` by. Add the part `full`.")
    if not (asked.debug or shutil.which("nvidia-smi")):
        parser.error("This needs a GPU. To try the benchmark on a CPU, add --debug.")
    asked.keep.parent.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    with bench() as (project, _):
        project.up(backend="local")
        if "shares" in asked.parts:
            shares(project, asked.debug)
        if "full" in asked.parts:
            full(project, asked.debug, asked.keep)
        for metric in (asked.metric or ["val_loss", "val_bleu"]) if "early" in asked.parts else ():
            early(project, asked.debug, asked.keep, metric)


if __name__ == "__main__":
    main()
