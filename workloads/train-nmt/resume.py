"""What train-nmt asks of a checkpoint, and the conversion of those in format 1."""

from pathlib import Path
from typing import Any

import torch
from corpus import Corpus
from harness import checkpoint
from harness.checkpoint import Saved
from model import OPTIMIZER, Transformer
from settings import Recipe


def identity(fingerprint: str, recipe: Recipe) -> dict[str, Any]:
    """What a resume may not change."""
    return {
        "training text": fingerprint,
        "SIZE": recipe.size,
        "VOCAB_SIZE": recipe.vocab_size,
        "MAX_LENGTH": recipe.max_length,
    }


def saved_shape(output: Path) -> tuple[str, int]:
    """The SIZE and MAX_LENGTH of the checkpoint in `output`. They are empty if there is none."""
    path = output / checkpoint.NAME
    recipe = checkpoint.load(path).get("recipe", {}) if path.exists() else {}
    return recipe.get("size", ""), recipe.get("max_length", 0)


def find_checkpoint(output: Path, corpus: Corpus, recipe: Recipe) -> Saved | None:
    return checkpoint.find(output, identity(corpus.fingerprint, recipe), upgrade)


def upgrade(saved: Saved) -> Saved:
    """Format 1 holds the state of torch.optim.AdamW and of a GradScaler, where format 2 has flat tensors."""
    if saved["version"] > 1 or "progress" not in saved:
        return saved
    recipe, weights, progress = Recipe(**saved["recipe"]), saved["weights"], saved["progress"]
    moments, scaler = progress["learner"]["optimizer"]["state"], progress["learner"]["scaler"]
    with torch.random.fork_rng([]):
        model = Transformer(recipe, len(weights["embedding.weight"]))
    model.load_state_dict(weights)
    optimizer = OPTIMIZER(model, torch.float32)
    numbered = sorted(weights, key=lambda name: weights[name].dim() == 1)  # the matrices, and then the norms
    for flat, key in (optimizer.mean, "exp_avg"), (optimizer.variance, "exp_avg_sq"):
        views = dict(zip(optimizer.named, optimizer.views(flat), strict=True))
        for number, state in moments.items():
            views[numbered[number]].copy_(state[key])
            optimizer.updates.copy_(state["step"])
    notes = {
        "progress": {"step": progress["step"], "seconds": progress["seconds"], "examples": progress["tokens"]},
        "scale": ("fp16", scaler["scale"], 0) if scaler else ("", 1.0, 0),
    }
    return saved | {"identity": identity(progress["corpus"], recipe), "notes": notes, "tensors": optimizer.state_dict()}
