"""Everything that a resume needs, in one file. Rank 0 writes it, reads it and hands it to the others."""

import pickle
import sys
from pathlib import Path
from typing import Any

import torch

from harness.files import whole_file
from harness.learner import Learner

VERSION = 1


def save(path: Path, learner: Learner, identity: dict[str, Any], progress: dict[str, Any]) -> None:
    if learner.team.leads:
        notes = {
            "progress": progress,
            "scale": (learner.precision, learner.loss_scale, learner.steps_at_scale),
        }
        with whole_file(path) as file:
            torch.save({"version": VERSION, "identity": identity, "notes": notes, "tensors": learner.state()}, file)


def read(path: Path, learner: Learner, identity: dict[str, Any]) -> dict[str, Any] | str | None:
    """Load the tensors and return the notes; or say why not; or None if nothing was saved."""
    if not path.exists():
        return None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if saved["version"] != VERSION:
            return f"{path} has format {saved['version']}, and this workload reads format {VERSION}."
        for name, value in identity.items():
            if (was := saved["identity"][name]) != value:
                return f"{path} was trained with {name} {was}, not {value}. To resume, go back to that."
        for name, tensor in learner.state().items():
            tensor.copy_(saved["tensors"][name])
        return dict(saved["notes"])
    except (OSError, RuntimeError, ValueError, EOFError, KeyError, pickle.UnpicklingError):
        return f"{path} is damaged or is not from this workload."


def restore(path: Path, learner: Learner, identity: dict[str, Any]) -> dict[str, Any]:
    """Give every process rank 0's weights, saved or new, and return the progress so far."""
    team = learner.team
    notes = team.gather(read(path, learner, identity) if team.leads else None)[0]
    if isinstance(notes, str):
        sys.exit(f"{notes} To start afresh, deploy a new job, or by hand use another OUTPUT_DIR.")
    team.copy_from_leader(*learner.state().values())
    learner.optimizer.publish()
    if notes is None:
        return {}
    if notes["scale"][0] == learner.precision:
        _, learner.loss_scale, learner.steps_at_scale = notes["scale"]
    return dict(notes["progress"])
