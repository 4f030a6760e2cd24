"""Everything that a resume or a translation needs, in one file. Rank 0 writes it and hands it out."""

import io
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from corpus import Corpus
from files import whole_file
from settings import FORMAT, Recipe, UserError

NAME = "checkpoint.pt"
AFRESH = "To start afresh, deploy a new job, or by hand use another OUTPUT_DIR."


class Progress(TypedDict):
    corpus: str  # its fingerprint
    learner: dict[str, Any]
    places: list[tuple[int, tuple[int, ...]]]  # one for each rank
    step: int
    seconds: float
    tokens: int


class Saved(TypedDict):
    version: int
    recipe: dict[str, Any]
    vocabulary: bytes
    weights: dict[str, Any]
    progress: NotRequired[Progress]  # in checkpoint.pt, but not in model.pt


def save(saved: Saved, path: Path) -> None:
    with whole_file(path) as file:
        torch.save(saved, file)


def read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def parse(raw: bytes, path: Path, remedy: str) -> Saved:
    try:
        saved: Saved = torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
        version, _ = saved["version"], saved["recipe"]
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(f"{path} is damaged or is not from train-nmt. {remedy}") from error
    if version != FORMAT:
        raise UserError(f"{path} has format {version}, and this train-nmt reads format {FORMAT}. {remedy}")
    return saved


def resumable(raw: bytes, path: Path, corpus: Corpus, recipe: Recipe) -> Saved:
    saved = parse(raw, path, AFRESH)
    if "progress" not in saved:
        raise UserError(f"{path} is a finished model with no optimiser state, so it cannot resume. {AFRESH}")
    for name, before, now in (
        ("training text", saved["progress"]["corpus"], corpus.fingerprint),
        ("SIZE", saved["recipe"]["size"], recipe.size),
        ("VOCAB_SIZE", saved["recipe"]["vocab_size"], recipe.vocab_size),
        ("MAX_LENGTH", saved["recipe"]["max_length"], recipe.max_length),
    ):
        if before != now:
            raise UserError(
                f"{path} was trained with {name} {before}, and this run has {now}. "
                f"To resume, use the earlier settings. {AFRESH}"
            )
    return saved
