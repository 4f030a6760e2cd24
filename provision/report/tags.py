"""What a TensorBoard tag means, in the spellings of our workloads, Hugging Face, Lightning, Keras and tutorials."""

import functools
import re

_TRAIN = {"train", "training", "trn"}
_EVAL = {"eval", "evaluation", "val", "valid", "validation", "dev", "test"}
_FILLER = {"epoch", "step", "batch", "iter", "total", "avg", "average", "mean", "running", "lm", "metrics", "scalars"}
_ROLES = {
    "step_time": r"(time|timing|perf) (step|iter|iteration)( s)?|(\w+ )?(step|iter|iteration) time( s)?",
    "data_wait": r"(time|timing|perf) data( wait| loading)?( s)?|(\w+ )?data (wait|time)( s)?",
    "comm_wait": r"(time|timing|perf) comm( wait)?( s)?|(\w+ )?comm (wait|time)( s)?",
    "rate": r"(\w+ )*(?!steps )\w+ per (s|sec|second)|(\w+ )?throughput( \w+)?",
    "lr": r"(\w+ )?(lr|learning rate)( \w+)?",
}


def words(text: str) -> list[str]:
    return re.findall("[a-z0-9]+", text.lower())


@functools.lru_cache(maxsize=4096)
def role(tag: str, folder: str = "") -> str:
    """One of `train_loss`, `eval_loss`, `bleu`, `accuracy` and the keys above, or empty.

    Keras and `add_scalars` put "train" or "validation" in the folder's name instead of the tag.
    A loss with any other word, like a GAN's `g_loss`, need not fall, and so has no role.
    """
    said = words(tag)
    split = set(said) & (_TRAIN | _EVAL) or set(words(folder)[-1:])
    held_out = bool(split & _EVAL)
    if set(said) - _TRAIN - _EVAL - _FILLER in ({"loss"}, {"losses"}):
        return "eval_loss" if held_out else "train_loss"
    if {"bleu", "sacrebleu"} & set(said) and not split & _TRAIN:
        return "bleu"
    if {"accuracy", "acc"} & set(said) and held_out:
        return "accuracy"
    return next((name for name, form in _ROLES.items() if not held_out and re.fullmatch(form, " ".join(said))), "")


def rate_unit(tag: str) -> str:
    said = words(tag)
    return said[said.index("per") - 1] if "per" in said[1:] else "items"
