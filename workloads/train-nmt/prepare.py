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
    from resume import find_checkpoint, saved_size
    from tokens import Vocabulary, check_lengths, learn_vocabulary

    recipe = settings.recipe(pick_device().type == "cuda", corpus.train_pairs, saved_size(settings.output))
    if os.environ.get("NODE_RANK", "0") == "0" and not find_checkpoint(settings.output, corpus, recipe):
        vocabulary = Vocabulary(learn_vocabulary(corpus, recipe.vocab_size, settings.cache))
        check_lengths(corpus, vocabulary, recipe.max_length)


if __name__ == "__main__":
    run_program(main)
