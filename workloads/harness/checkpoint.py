"""Everything that a resume needs, in one file. Rank 0 writes it, reads it and hands it to the others."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .errors import UserError
from .files import whole_file
from .trainer import Trainer

Saved = dict[str, Any]  # version, identity, notes and tensors, beside the keys that a workload adds

NAME = "checkpoint.pt"
VERSION = 2  # format 1 lacks only the workload's keys, except in train-nmt, which converts it
AFRESH = "To start afresh, deploy a new job, or by hand use another OUTPUT_DIR."


def load(path: Path, remedy: str = AFRESH) -> Saved:
    try:
        saved: Saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = saved["version"]
    except FileNotFoundError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"{path} is damaged or is not from this workload. {remedy}") from error
    if version not in range(1, VERSION + 1):
        raise UserError(f"{path} has format {version}, and this workload reads formats up to {VERSION}. {remedy}")
    return saved


def find(output: Path, identity: dict[str, Any], upgrade: Callable[[Saved], Saved] = dict) -> Saved | None:
    """The checkpoint in `output`, if there is one. `identity` is what a resume may not change."""
    if not (path := output / NAME).exists():
        return None
    saved = upgrade(load(path))
    if saved.get("identity", {}).keys() != identity.keys():
        raise UserError(f"{path} holds no training state of this workload, so it cannot resume. {AFRESH}")
    for name, value in identity.items():
        if (was := saved["identity"][name]) != value:
            raise UserError(f"{path} was trained with {name} {was}, not {value}. To resume, go back to that. {AFRESH}")
    return saved


def save(output: Path, trainer: Trainer, identity: dict[str, Any], progress: dict[str, Any], extras: Saved) -> None:
    if trainer.world.is_main:
        notes = {"progress": progress, "scale": (trainer.precision, trainer.loss_scale, trainer.steps_at_scale)}
        saved = {"version": VERSION, "identity": identity, "notes": notes, "tensors": trainer.state(), **extras}
        with whole_file(output / NAME) as file:
            torch.save(saved, file)


def restore(trainer: Trainer, find_saved: Callable[[], Saved | None]) -> dict[str, Any]:
    """Give every rank the state of rank 0, saved or new, and return the progress so far."""
    world, state = trainer.world, trainer.state()

    def read() -> dict[str, Any]:
        if not (saved := find_saved()):
            return {}
        for name, tensor in state.items():
            if name not in saved["tensors"] or saved["tensors"][name].shape != tensor.shape:
                raise UserError(f"{NAME} is from a model of another shape. {AFRESH}")
            tensor.copy_(saved["tensors"][name])
        return dict(saved["notes"])

    notes = world.from_main(read)
    world.broadcast(*(state.values() if notes else [state["weights"]]))
    trainer.optimizer.publish()
    if notes and notes["scale"][0] == trainer.precision:
        _, trainer.loss_scale, trainer.steps_at_scale = notes["scale"]
    return dict(notes.get("progress", {}))
