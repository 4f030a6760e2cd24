"""Train a translator: `python train.py`, or `torchrun train.py` on every node.

Start reading here: data, model, loop, results. workload.yaml lists the settings.
"""

import hashlib
from dataclasses import asdict
from typing import Any

import numpy as np
import resume
import torch
from batches import Batch, Place, training_batches
from corpus import Corpus, open_corpus
from evaluate import Score, evaluate
from harness.distributed import World
from harness.errors import UserError
from harness.files import whole_file
from harness.run import Run
from harness.trainer import Trainer
from model import OPTIMIZER, Transformer
from settings import Recipe, Settings, run_program
from tokens import PAD, Vocabulary, encode_corpus, learn_vocabulary, long_enough

EXAMPLES = 3


def starting_point(settings: Settings, world: World, corpus: Corpus, recipe: Recipe) -> tuple[Vocabulary, Place]:
    """The vocabulary and this rank's place in the text. Both come from rank 0, and from its checkpoint if any."""

    def find() -> tuple[bytes, list[Place]]:
        if saved := resume.find_checkpoint(settings.output, corpus, recipe):
            return saved["vocabulary"], [Place(*place) for place in saved["progress"]["places"]]
        return learn_vocabulary(corpus, recipe.vocab_size, settings.cache), [Place()]

    vocabulary, places = world.from_main(find)
    return Vocabulary(vocabulary), places[world.rank] if len(places) == world.size else Place(places[0].cursor)


def main() -> None:
    settings = Settings()
    world = World(settings)

    # Data
    corpus = open_corpus(settings)
    if len(set(world.gather(corpus.fingerprint))) > 1:
        raise UserError("The nodes hold different training text. Upload it with: --input DATA=FOLDER")
    resumed_size, resumed_length = world.from_main(lambda: resume.saved_shape(settings.output))
    recipe = settings.recipe(world.on_gpus, corpus.train_pairs, resumed_size, resumed_length)
    vocabulary, place = starting_point(settings, world, corpus, recipe)
    data = encode_corpus(corpus, vocabulary, settings.cache)
    if not resumed_length:
        recipe = long_enough(recipe, data, corpus.train_pairs, settings)
    data.keep_within(recipe.max_length)
    batches = training_batches(data, recipe.rows, recipe.max_length, settings.seed, world.rank, world.size, place)
    languages = "-".join(settings.languages)
    world.print(
        f"Training the {recipe.size} model on {len(data):,} {languages} pairs "
        f"({corpus.train_pairs - len(data):,} left out for having over {recipe.max_length} pieces)"
    )

    # Model
    torch.manual_seed(settings.seed)
    model = Transformer(recipe, len(vocabulary))
    trainer = Trainer(model, OPTIMIZER, settings, world, max_grad_norm=1.0)
    about = {"recipe": asdict(recipe), "vocabulary": vocabulary.model}

    def extras() -> dict[str, Any]:
        """With these, translate.py reads a checkpoint as it reads model.pt."""
        progress = {"step": run.step, "places": world.gather(tuple(place))}
        return {**about, "weights": trainer.optimizer.exact_weights(), "progress": progress}

    identity = resume.identity(corpus.fingerprint, recipe)
    run = Run(settings, trainer, recipe.steps, identity, "tokens", extras, resume.upgrade, count_pauses=True)

    def score(split: str, beam: int) -> Score | None:
        found = evaluate(run, model, vocabulary, list(corpus.pairs(split)), settings.languages[1], beam)
        if found and split == "val":
            run.show_validation(found.loss, f"BLEU {found.bleu:.1f}", bleu=found.bleu)
        return found

    # Loop
    batch, next_place = next(batches)
    while run.going:
        tokens = int(np.count_nonzero(Batch(*batch.unbind(1)).labels.numpy() != PAD))
        lr = recipe.learning_rate(run.step, run.done)
        with run.train_on([batch], lr, tokens, weight=tokens / (recipe.rows * recipe.max_length)):
            place, (batch, next_place) = next_place, next(batches)
        if run.going and run.step % recipe.eval_steps == 0:
            score("val", beam=1)

    # Results
    validation = score("val", beam=1) if run.done >= 1 else None
    test = score("test", settings.beam) if validation else None
    if not (validation and test):
        return run.finish(None)
    run.save_model(**about)
    if world.is_main:
        with whole_file(settings.output / "hypotheses.txt") as file:
            file.writelines(f"{line}\n".encode() for line in test.hypotheses)
    for (source, reference), hypothesis in zip(corpus.pairs("test"), test.hypotheses[:EXAMPLES], strict=False):
        world.print(f"\n  source:    {source}\n  model:     {hypothesis}\n  reference: {reference}")
    world.print(f"\nTest sacreBLEU {test.bleu:.1f} after {run.step:,} steps, {run.progress.seconds / 60:.1f} minutes")
    digest = hashlib.sha256(trainer.optimizer.weights.numpy(force=True).data).hexdigest()
    return run.finish(
        {
            "test_bleu": round(test.bleu, 2),
            "test_loss": round(test.loss, 4),
            "val_bleu": round(validation.bleu, 2),
            "val_loss": round(validation.loss, 4),
            "bleu_signature": test.signature,
            "beam": settings.beam,
            "languages": languages,
            "train_pairs": len(data),
            "recipe": asdict(recipe),
            "weights_sha256": world.gather(digest),  # one for each rank, and equal when all trained one model
        }
    )


if __name__ == "__main__":
    run_program(main)
