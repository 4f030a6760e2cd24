"""Check the settings, the GPU, the corpus and the checkpoint, and fill this node's cache.

train.py can do all this by itself. Doing it first shows a mistake as one message, where torchrun
would bury it under a traceback of its own.
"""

import os

from corpus import open_corpus
from settings import Settings, run_program


def main() -> None:
    settings = Settings()
    settings.output.mkdir(parents=True, exist_ok=True)
    corpus = open_corpus(settings)
    # torch takes seconds to load, and a mistyped setting need not wait for it.
    from harness.hardware import pick_device
    from resume import find_checkpoint, saved_shape
    from tokens import Vocabulary, encode_corpus, learn_vocabulary, long_enough

    recipe = settings.recipe(pick_device().type == "cuda", corpus.train_pairs, *saved_shape(settings.output))
    if os.environ.get("NODE_RANK", "0") == "0" and not find_checkpoint(settings.output, corpus, recipe):
        vocabulary = Vocabulary(learn_vocabulary(corpus, recipe.vocab_size, settings.cache))
        if os.environ.get("NUM_NODES", "1") == "1":  # several encode at the same time, once they have the vocabulary
            long_enough(recipe, encode_corpus(corpus, vocabulary, settings.cache), corpus.train_pairs, settings)


if __name__ == "__main__":
    run_program(main)
