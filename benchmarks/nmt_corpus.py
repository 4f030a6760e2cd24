"""Made-up parallel text for the train-nmt benchmarks: sentences of about 28 pieces, as in WMT."""

from pathlib import Path

import numpy as np

WORDS = 40_000
MEDIAN_WORDS, SPREAD, MOST_WORDS = 22, 0.55, 120
CHUNK_PAIRS = 20_000


def write_corpus(folder: Path, train_pairs: int) -> None:
    """Word frequencies follow Zipf's law, lengths are log-normal, and a pair's two lengths are close."""
    random = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(random.choice(letters, random.integers(3, 7))) for _ in range(WORDS)], object)
    folder.mkdir(parents=True)
    for split, count in ("train", train_pairs), ("val", 4), ("test", 4):
        typical = random.lognormal(np.log(MEDIAN_WORDS), SPREAD, count)
        for language in "en", "de":
            lengths = (typical * random.lognormal(0, 0.1, count)).round().clip(1, MOST_WORDS).astype(int)
            with (folder / f"{split}.{language}").open("w") as file:
                for start in range(0, count, CHUNK_PAIRS):
                    ends = lengths[start : start + CHUNK_PAIRS].cumsum().tolist()
                    text = words[(WORDS ** random.random(ends[-1])).astype(int)].tolist()
                    file.writelines(" ".join(text[a:b]) + "\n" for a, b in zip([0, *ends], ends, strict=False))
