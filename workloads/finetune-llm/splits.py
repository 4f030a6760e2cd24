"""Which examples are trained on, and which are held out. None is both."""

import hashlib
import json
import random
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass

import demo
from examples import Example, parse, read_file
from harness.errors import UserError
from sources import find_files

HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT = 0.05, 12, 500


@dataclass(frozen=True)
class Splits:
    train: list[Example]
    val: list[Example]
    marked: int = 0  # rows that say that they are not to be learnt
    leaked: int = 0  # validation rows that were set aside, since they are trained on
    fingerprint: str = ""  # of the data, which a resume may not change

    def notes(self) -> list[str]:
        counts = {
            "Rows that are marked as not to be learnt": self.marked,
            "Rows that are not validated on, since the adapter is trained on them": self.leaked,
        }
        return [f"{what}: {count:,}" for what, count in counts.items() if count]


def read_files(data: str, answered: bool = True) -> tuple[list[Example], list[Example]]:
    """The examples of the training files, and of the validation files if there are any."""
    if data.lower() == "demo":
        return [parse("The demo", {"prompt": ask, "completion": answer}) for ask, answer in demo.requests()], []
    train, val = ([example for path in paths for example in read_file(path, answered)] for paths in find_files(data))
    return train, val


def teaching(data: str, examples: list[Example]) -> list[Example]:
    kept = [example for example in examples if example.teaches]
    if examples and not kept:
        raise UserError(f"{examples[0].place} is marked as not to be learnt, as are all rows beside it. Mend {data}.")
    return kept


def for_training(data: str, seen: Set[int] = frozenset()) -> Splits:
    """`seen` has the digests of what the starting adapter was trained on."""
    files = read_files(data)
    train, val = (teaching(data, examples) for examples in files)
    marked = sum(map(len, files)) - len(train) - len(val)
    if not train:
        raise UserError(f"{data} holds nothing to train on. Add a train.jsonl, a train.csv or a train.parquet.")
    if val:
        kept = unseen(val, seen | {example.digest for example in train})
        return Splits(train, kept, marked, len(val) - len(kept), fingerprint(train, val))
    count = min(MOST_HELD_OUT, max(FEWEST_HELD_OUT, int(HELD_OUT_SHARE * len(train))), len(train) // 5) or 1
    random.Random(0).shuffle(train)
    return Splits(*hold_out(data, train, count, seen), marked, 0, fingerprint(train[count:], train[:count]))


def for_evaluation(data: str, seen: Set[int]) -> Splits:
    """The validation files, or with none all the examples that the adapter has not seen."""
    train, val = read_files(data)
    examples = teaching(data, val or train)
    kept = unseen(examples, seen)
    return Splits([], kept, len(val or train) - len(examples), len(examples) - len(kept))


def unseen(examples: list[Example], seen: Set[int]) -> list[Example]:
    kept = [example for example in examples if example.digest not in seen]
    if not kept:
        raise UserError(
            f"{examples[0].place} is trained on, as is every other row to validate on, so their loss would mislead. "
            "Give examples that training does not have."
        )
    return kept


def hold_out(data: str, examples: list[Example], count: int, seen: Set[int]) -> tuple[list[Example], list[Example]]:
    """About `count` of the first examples, each with all its copies. One that is repeated more often is passed over."""
    copies = Counter(example.digest for example in examples)
    if len(copies) < 2:
        raise UserError(f"{data} has one example, and a different one is needed to validate on. Add more.")
    candidates = list(dict.fromkeys(example.digest for example in unseen(examples, seen)))
    held, size = set(), 0
    for digest in candidates:
        if size + copies[digest] <= count:
            held.add(digest)
            size += copies[digest]
    held = held or {min(candidates, key=copies.__getitem__)}
    train = [example for example in examples if example.digest not in held]
    return train, [example for example in examples if example.digest in held]


def fingerprint(*splits: list[Example]) -> str:
    content = hashlib.sha256()
    for examples in splits:
        content.update(b"\n")
        for example in examples:
            content.update(json.dumps([example.content, example.tools], default=str).encode())
    return content.hexdigest()[:16]
