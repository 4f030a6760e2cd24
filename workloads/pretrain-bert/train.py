"""Pre-train BERT: `python train.py`, or `torchrun train.py` on every node."""

from collections.abc import Iterator

import torch
from batches import Pairs, sample
from corpus import open_corpus
from harness.distributed import World
from harness.run import Run
from harness.trainer import Trainer
from lamb import Lamb
from model import Bert
from settings import SIZES, Settings

LENGTHS = {1: 128, 2: 512}
WARM_UP = 0.1  # of each phase
VALIDATION_BATCHES, VALIDATION_ROWS = 16, 16


def schedule(done: float, phase2: float) -> tuple[int, float]:
    """The phase, and the share of the peak learning rate. Each phase has a peak; the second is half."""
    switch = 1 - phase2
    phase, within = (1, done / switch) if done < switch else (2, (done - switch) / phase2)
    return phase, min(within / WARM_UP, (1 - within) / (1 - WARM_UP)) / phase


def main() -> None:
    settings = Settings()
    world = World(settings)

    # Data
    corpus = open_corpus(settings)
    tokens = sum(map(len, corpus.train))
    world.print(f"Training on {tokens:,} tokens, with a vocabulary of {corpus.pieces:,} pieces")

    def held_out() -> Iterator[Pairs]:
        for number in range(world.rank, VALIDATION_BATCHES, world.size):
            yield sample(corpus.val, corpus.pieces, VALIDATION_ROWS, LENGTHS[1], [number])

    # Model
    name = settings.size
    if name == "auto":
        name = "tiny" if not world.on_gpus else "base" if corpus.big else "small"
    size = SIZES[name]
    torch.manual_seed(settings.seed)
    with world.device:
        model = Bert(size, corpus.pieces)
    trainer = Trainer(model, Lamb, settings, world, max_grad_norm=1.0, fewest_passes=settings.accumulate)
    identity = {"SIZE": name, "VOCAB_SIZE": corpus.pieces, "DATA": corpus.fingerprint}
    run = Run(settings, trainer, settings.steps or size.steps, identity, unit="sequences")

    def batch_for(step: int, phase: int) -> Pairs:
        # Both phases take the same number of tokens a step.
        rows = max(1, (settings.batch or size.batch) * LENGTHS[1] // LENGTHS[phase]) * settings.accumulate
        return sample(corpus.train, corpus.pieces, rows, LENGTHS[phase], [settings.seed, world.rank, step])

    # Loop
    previous = 0
    while run.going:
        phase, share = schedule(run.done, settings.phase2)
        if phase != previous:
            world.print(f"Phase {phase}: sequences of {LENGTHS[phase]} tokens")
            previous, batch = phase, batch_for(run.step + 1, phase)
        with run.train_on(batch, share * (settings.lr or size.lr)):
            batch = batch_for(run.step + 2, phase)
        if run.validation_due:
            run.validate(held_out())

    about = {"size": name, "pieces": corpus.pieces, "train_tokens": tokens}
    if scores := {} if run.stopping else run.validate(held_out()):
        run.save_model(**about, vocabulary=corpus.vocabulary)
    run.finish(scores and scores | about)


if __name__ == "__main__":
    main()
