"""A model of Llama-3-8B's shape on a small card: `python benchmarks/llm_memory.py [CARD ...]`.

This process holds the rest of a large card's memory, while finetune-llm trains, validates, answers and saves.
"""

import argparse

import torch
from llm_inputs import run_cold

GIB = 2**30
AS_A_T4 = {"PRECISION": "fp16", "fused": False}
CARDS = {"a10g": (22, {}), "t4": (14.5, AS_A_T4), "8gib": (8, {}), "8gib-as-t4": (8, AS_A_T4)}  # GiB left free
SHORT_RUN = {"STEPS": 2, "BATCH_TOKENS": 8192}  # of the size that a long run has
SHOWN = "precision", "quantized", "fused", "recomputed", "passes", "peak_gpu_mib", "seconds", "val_loss", "samples"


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


if __name__ == "__main__":
    main()
