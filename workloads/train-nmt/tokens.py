"""Text to piece ids: one SentencePiece vocabulary for both languages, and the training set on disk."""

import hashlib
import io
from itertools import chain, islice
from pathlib import Path

import numpy as np
import sentencepiece
from corpus import Corpus
from harness.errors import TRACE, UserError, check_left_out
from harness.files import locked, whole_file
from settings import LONGEST, Recipe, Settings

PAD, UNKNOWN, START, END = range(4)
SAMPLE_PAIRS = 250_000  # SentencePiece holds its input in memory, and more text changes little
CHUNK_PAIRS = 20_000


class Vocabulary:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    def __len__(self) -> int:
        return len(self.processor)

    def encode(self, sentences: list[str]) -> list[list[int]]:
        return [[*pieces, END] for pieces in self.processor.encode(sentences)]

    def decode(self, pieces: list[int]) -> str:
        # A model can spell a line feed in byte pieces; a translation must stay on one line.
        return " ".join(self.processor.decode(pieces).split())


def learn_vocabulary(corpus: Corpus, size: int, cache: Path) -> bytes:
    path = cache / "vocabularies" / f"{corpus.fingerprint}-{size}.model"
    with locked(path.parent):
        if not path.exists():
            print(f"Learning a vocabulary of up to {size:,} pieces", flush=True)
            with whole_file(path) as file:
                file.write(train_sentencepiece(corpus, size))
    return path.read_bytes()


def train_sentencepiece(corpus: Corpus, size: int) -> bytes:
    stride = -(-corpus.train_pairs // SAMPLE_PAIRS)
    sample = islice(filter(all, corpus.pairs("train")), 0, None, stride)
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=chain.from_iterable(sample),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,  # a small corpus gets a smaller vocabulary
            character_coverage=0.9999,
            byte_fallback=True,
            normalization_rule_name="identity",  # the default rewrites punctuation, and costs BLEU
            pad_id=PAD,
            unk_id=UNKNOWN,
            bos_id=START,
            eos_id=END,
            minloglevel=2,
        )
    except RuntimeError as error:
        if "smaller than required_chars" in str(error):
            raise UserError(f"{size:,} pieces are too few for this corpus's characters. Raise VOCAB_SIZE.") from error
        raise UserError(
            f"SentencePiece could not learn a vocabulary ({error}). Check that each line is one sentence."
        ) from error
    return model.getvalue()


class Tokens:
    """Encoded pairs. The pieces stay on disk; memory holds 20 bytes a pair to find them."""

    def __init__(self, folder: Path) -> None:
        self.pieces = np.memmap(folder / "pieces", np.uint16, mode="r")  # source 0, target 0, source 1, ...
        self.lengths = np.fromfile(folder / "lengths", np.uint16).reshape(-1, 2)  # [pair, side]
        self.starts = self.lengths.astype(np.int64)  # [pair, side], into `pieces`
        self.starts.cumsum(out=self.starts.ravel())
        self.starts -= self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def count_within(self, length: int) -> int:
        return int(np.count_nonzero(np.maximum(*self.lengths.T) <= length))

    def keep_within(self, length: int) -> None:
        fits = np.maximum(*self.lengths.T) <= length
        self.lengths, self.starts = self.lengths[fits], self.starts[fits]


def encode_corpus(corpus: Corpus, vocabulary: Vocabulary, cache: Path) -> Tokens:
    """Encode once, a chunk at a time. Pairs with an empty side, or too long for any recipe, are left out."""
    key = hashlib.sha256(f"{corpus.fingerprint} {LONGEST} ".encode() + vocabulary.model).hexdigest()[:16]
    folder = cache / "tokens" / key
    with locked(folder):
        if not (folder / "lengths").exists():
            write_tokens(corpus, vocabulary, folder)
    kept = (folder / "lengths").stat().st_size // 4  # two lengths of 16 bits for each pair
    what = f"training pairs have over {LONGEST:,} pieces"
    check_left_out(corpus.train_pairs - kept, corpus.train_pairs, what, "Put one sentence on each line.")
    return Tokens(folder)


def long_enough(recipe: Recipe, tokens: Tokens, pairs: int, settings: Settings) -> Recipe:
    """The recipe, with its length doubled until nearly all of the corpus's pairs fit. A length that was set stays."""
    length = recipe.max_length
    while length < LONGEST and pairs - tokens.count_within(length) > TRACE * pairs:
        length = min(2 * length, LONGEST)
    if "max_length" in settings.overrides:
        left_out = pairs - tokens.count_within(recipe.max_length)
        what = f"training pairs have over {recipe.max_length} pieces"
        check_left_out(left_out, pairs, what, f"Raise MAX_LENGTH to {length}, or leave it empty.")
    return recipe.with_length(length)


def write_tokens(corpus: Corpus, vocabulary: Vocabulary, folder: Path) -> None:
    stream, done = filter(all, corpus.pairs("train")), 0
    # `lengths` is renamed last, so it marks the folder as complete.
    with whole_file(folder / "lengths") as lengths, whole_file(folder / "pieces") as pieces:
        while chunk := list(islice(stream, CHUNK_PAIRS)):
            encoded = vocabulary.encode(list(chain.from_iterable(chunk)))
            both = zip(encoded[0::2], encoded[1::2], strict=True)
            kept = [side for pair in both if max(map(len, pair)) <= LONGEST for side in pair]
            lengths.write(np.fromiter(map(len, kept), np.uint16).tobytes())
            pieces.write(np.fromiter(chain.from_iterable(kept), np.uint16).tobytes())
            done += len(chunk)
            if done % 500_000 == 0:
                print(f"Encoded {done:,} pairs", flush=True)
