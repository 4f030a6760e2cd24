"""A model of Llama-3-8B's shape on a small card: `python benchmarks/llm_memory.py [CARD ...]`.

This process holds the rest of a large card's memory, while finetune-llm trains, validates, answers and saves.
"""

import argparse
import sys

import torch
from comparison import report
from llm_inputs import run_cold

GIB = 2**30
AS_A_T4, AS_AN_A10G = {"PRECISION": "fp16", "fused": False}, {"PRECISION": "bf16"}  # neither has int8
CARDS = {  # with the GiB that are left free
    "a10g": (22, AS_AN_A10G),
    "t4": (14.5, AS_A_T4),
    "8gib": (8, {}),
    "8gib-as-a10g": (8, AS_AN_A10G),
    "8gib-as-t4": (8, AS_A_T4),
}
SHORT_RUN = {"STEPS": 2, "BATCH_TOKENS": 8192}  # of the size that a long run has
SHOWN = "precision", "quantized", "fused", "int8", "recomputed", "passes", "seconds", "val_loss"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", default=list(CARDS), help=", ".join(CARDS))
    for card in parser.parse_args().cards:
        gib, settings = CARDS[card]
        torch.cuda.empty_cache()
        held = torch.empty(int(torch.cuda.mem_get_info()[0] - gib * GIB), dtype=torch.uint8, device="cuda")
        metrics = run_cold("8b", **SHORT_RUN, **settings)
        print(f"{card}, {gib} GiB:", *(f"{name}={metrics[name]}" for name in SHOWN), flush=True)
        del held
        if not metrics["samples"]:
            sys.exit("It had no room to answer the samples.")
        report(f"finetune-llm, 8B's peak beside what is free, {card}", "GiB", 0, metrics["peak_gpu_mib"] / 1024, gib)


if __name__ == "__main__":
    main()
