"""Fine-tune a language model, or do another TASK: `python train.py`, or `torchrun train.py` on every node."""

import gc
import io
import os
import sys

from adapter import find_adapter
from examples import Example
from settings import Settings
from splits import Splits, for_evaluation, for_training, read_files


def read_data(settings: Settings) -> Splits:
    """For TASK=generate, the prompts are in `val`."""
    seen = find_adapter(settings.adapter).seen if settings.adapter else frozenset()
    if settings.task == "train":
        return for_training(settings.data, seen)
    if settings.task == "evaluate":
        return for_evaluation(settings.data, seen)
    prompts: list[Example] = []
    if settings.task == "generate":
        train, val = read_files(settings.data, answered=False)
        prompts = val or train
    return Splits([], prompts)


def main() -> None:
    # Passes differ in size, and memory that is kept in fixed blocks would be left in pieces.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    settings = Settings()
    splits = read_data(settings)
    # These take seconds to load, and a bad row need not wait for them.
    from loading import Source
    from merge import merge
    from tasks import evaluate, generate
    from training import train

    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    source = Source.of(settings)
    match settings.task:
        case "train":
            train(source, splits)
        case "evaluate":
            evaluate(source, splits)
        case "generate":
            generate(source, splits.val)
        case "merge":
            merge(source)


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # answers must print under any locale
    gc.disable()  # until the libraries are loaded: their objects stay, and it would go through them again and again
    main()
