"""Text to piece ids: one SentencePiece vocabulary for both languages, and the training set on disk."""

import hashlib
import io
from itertools import chain, islice
from pathlib import Path

import numpy as np
import sentencepiece
from corpus import Corpus
from harness.errors import UserError
from harness.files import locked, whole_file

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


def encode_corpus(corpus: Corpus, vocabulary: Vocabulary, max_length: int, cache: Path) -> Tokens:
    """Encode once, a chunk at a time. Pairs that are too long or have an empty side are left out."""
    key = hashlib.sha256(f"{corpus.fingerprint} {max_length} ".encode() + vocabulary.model).hexdigest()[:16]
    folder = cache / "tokens" / key
    with locked(folder):
        if not (folder / "lengths").exists():
            check_lengths(corpus, vocabulary, max_length)
            write_tokens(corpus, vocabulary, max_length, folder)
    return Tokens(folder)


def check_lengths(corpus: Corpus, vocabulary: Vocabulary, max_length: int) -> None:
    pairs = (vocabulary.encode(list(pair)) for pair in filter(all, corpus.pairs("train")))
    if all(max(map(len, pair)) > max_length for pair in pairs):
        raise UserError(
            f"Every training pair is longer than {max_length} pieces. "
            "Raise MAX_LENGTH, or put one sentence on each line."
        )


def write_tokens(corpus: Corpus, vocabulary: Vocabulary, max_length: int, folder: Path) -> None:
    stream, done = filter(all, corpus.pairs("train")), 0
    # `lengths` is renamed last, so it marks the folder as complete.
    with whole_file(folder / "lengths") as lengths, whole_file(folder / "pieces") as pieces:
        while chunk := list(islice(stream, CHUNK_PAIRS)):
            encoded = vocabulary.encode(list(chain.from_iterable(chunk)))
            both = zip(encoded[0::2], encoded[1::2], strict=True)
            kept = [side for pair in both if max(map(len, pair)) <= max_length for side in pair]
            lengths.write(np.fromiter(map(len, kept), np.uint16).tobytes())
            pieces.write(np.fromiter(chain.from_iterable(kept), np.uint16).tobytes())
            done += len(chunk)
            if done % 500_000 == 0:
                print(f"Encoded {done:,} pairs", flush=True)
