"""Train six small sweeps to their ends, and write their validation curves to recorded_sweeps.json.

    python benchmarks/record_sweeps.py MULTI30K_FOLDER WIKITEXT_FOLDER DIGITS_CSV

DIGITS_CSV is scikit-learn's `digits.csv.gz`. It takes about six minutes of one core.
early_stopping.py replays the curves.
"""

import gzip
import itertools
import json
import math
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

REPORTS, RUNS = 24, 32
TARGET = Path(__file__).with_name("recorded_sweeps.json")


def train(model, optimizer, batch_loss, validate, steps, warmup):
    """The curve of a run whose rate rises for the share `warmup` of its steps, and then falls along a cosine."""

    def factor(step):
        done = (step + 1) / steps
        return done / warmup if done < warmup else 0.55 + 0.45 * math.cos(math.pi * (done - warmup) / (1 - warmup))

    schedule, curve = torch.optim.lr_scheduler.LambdaLR(optimizer, factor), []
    for _ in range(REPORTS):
        model.train()
        for _ in range(steps // REPORTS):
            optimizer.zero_grad()
            batch_loss().backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            curve.append(round(float(validate()), 4))
    return curve


def log_uniform(dice, low, high):
    return float(f"{math.exp(dice.uniform(math.log(low), math.log(high))):.2g}")


def sentences(path, count, words=None, length=12):
    """Token numbers, with 0 as padding, 1 for a rare word and 2 at the start. Also returns the vocabulary."""
    lines = [
        re.findall(r"\w+", line.lower()) for line in gzip.decompress(path.read_bytes()).decode().splitlines()[:count]
    ]
    common = Counter(itertools.chain(*lines)).most_common(297)
    words = words or {word: number for number, (word, _) in enumerate(common, 3)}
    rows = [([2] + [words.get(word, 1) for word in line] + [0] * length)[:length] for line in lines]
    return torch.tensor(rows), words


class Translator(nn.Module):
    def __init__(self, dropout, width=32):
        super().__init__()
        self.source, self.target = nn.Embedding(300, width), nn.Embedding(300, width)
        self.places, self.drop = nn.Parameter(torch.randn(12, width) / 3), nn.Dropout(dropout)
        self.layer = nn.TransformerDecoderLayer(width, 2, 2 * width, dropout, batch_first=True, norm_first=True)
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 300))
        self.mask = nn.Transformer.generate_square_subsequent_mask(11)

    def forward(self, source, target):
        memory = self.drop(self.source(source) + self.places)
        hidden = self.layer(self.drop(self.target(target[:, :-1]) + self.places[:-1]), memory, self.mask)
        return cross_entropy(self.out(hidden).flatten(0, 1), target[:, 1:].flatten(), ignore_index=0)


def translation(multi30k):
    """A one-layer Transformer on 400 pairs of Multi30k: a grid of rate, dropout and warm-up."""
    (german, known_de), (english, known_en) = (sentences(multi30k / f"train.{side}.gz", 400) for side in ("de", "en"))
    held_out = sentences(multi30k / "val.de.gz", 200, known_de)[0], sentences(multi30k / "val.en.gz", 200, known_en)[0]

    def run(lr, dropout, warmup):
        model = Translator(dropout)

        def batch_loss():
            rows = torch.randint(len(german), (16,))
            return model(german[rows], english[rows])

        optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
        return train(model, optimizer, batch_loss, lambda: model(*held_out), 1680, warmup)

    grid = itertools.product((1e-3, 3e-3, 1e-2, 3e-2), (0.1, 0.2, 0.3, 0.4), (0.05, 0.3))
    return run, [{"lr": lr, "dropout": dropout, "warmup": warmup} for lr, dropout, warmup in grid]


def next_token(tokens, held_out, context, make_optimizer, steps):
    """A function that trains a perceptron to tell a token from the `context` before it."""
    windows, checks = tokens.unfold(0, context + 1, 1), held_out.unfold(0, context + 1, 1)
    size = int(tokens.max()) + 1

    def run(lr, dropout, warmup, width):
        hidden = nn.Linear(16 * context, width), nn.ReLU(), nn.Dropout(dropout)
        model = nn.Sequential(nn.Embedding(size, 16), nn.Flatten(), *hidden, nn.Linear(width, size))

        def loss(rows):
            return cross_entropy(model(rows[:, :-1]), rows[:, -1])

        def batch_loss():
            return loss(windows[torch.randint(len(windows), (64,))])

        return train(model, make_optimizer(model.parameters(), lr), batch_loss, lambda: loss(checks), steps, warmup)

    return run


def draws(seed, low, high):
    dice = random.Random(seed)
    return [
        {
            "lr": log_uniform(dice, low, high),
            "dropout": round(dice.uniform(0, 0.5), 2),
            "warmup": dice.choice((0.02, 0.1, 0.3)),
            "width": dice.choice((32, 64, 128)),
        }
        for _ in range(RUNS)
    ]


def characters(wikitext):
    """The next character of WikiText-2, with too much text to overfit, by SGD: a random search."""
    text = torch.tensor(list((wikitext / "valid.txt").read_bytes()[:503_000])).clamp(32, 127) - 32

    def sgd(parameters, lr):
        return torch.optim.SGD(parameters, lr, momentum=0.9)

    return next_token(text[:-3000], text[-3000:], 6, sgd, 1920), draws(1, 3e-3, 0.5)


def words(multi30k, seed=2):
    """The next word of 1,000 captions of Multi30k, which soon overfits, by AdamW: a random search."""
    tokens, known = sentences(multi30k / "train.en.gz", 1000, length=20)
    held_out = sentences(multi30k / "val.en.gz", 200, known, length=20)[0]

    def adam(parameters, lr):
        return torch.optim.AdamW(parameters, lr, fused=True)

    return next_token(tokens[tokens > 0], held_out[held_out > 0], 3, adam, 1440), draws(seed, 3e-4, 3e-2)


def digits(path, seed=3):
    """Accuracy on 1,297 handwritten digits after training on 500, by SGD: a random search."""
    table = torch.tensor(np.random.default_rng(0).permutation(np.loadtxt(path, delimiter=",")))
    pixels, labels = table[:, :-1].float() / 16, table[:, -1].long()

    def run(lr, dropout, warmup, width):
        layers = [(nn.Linear(size, width), nn.ReLU(), nn.Dropout(dropout)) for size in (64, width)]
        model = nn.Sequential(*itertools.chain(*layers), nn.Linear(width, 10))

        def batch_loss():
            rows = torch.randint(500, (32,))
            return cross_entropy(model(pixels[rows]), labels[rows])

        def accuracy():
            return (model(pixels[500:]).argmax(1) == labels[500:]).float().mean()

        optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
        return train(model, optimizer, batch_loss, accuracy, 960, warmup)

    return run, draws(seed, 3e-3, 0.5)


def record(make, *arguments):
    began, runs = time.process_time(), []
    run, settings = make(*arguments)
    for seed, values in enumerate(settings):
        torch.manual_seed(seed)
        runs.append({"values": values, "curve": run(**values)})
    print(f"{make.__name__}: {time.process_time() - began:.0f} s", flush=True)
    return {"what": make.__doc__, "lower_is_better": make is not digits, "runs": runs}


def save(recorded):
    TARGET.write_text(json.dumps(recorded).replace('{"values"', '\n{"values"') + "\n")


def main():
    multi30k, wikitext, digits_csv = map(Path, sys.argv[1:])
    torch.set_num_threads(1)
    sweeps = {
        "translation": (translation, multi30k),
        "characters": (characters, wikitext),
        "words": (words, multi30k),
        "digits": (digits, digits_csv),
        "words, held out": (words, multi30k, 4),
        "digits, held out": (digits, digits_csv, 5),
    }
    save({name: record(*how) for name, how in sweeps.items()})


if __name__ == "__main__":
    main()
