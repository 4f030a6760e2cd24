"""What a metric's name says: which data it is of, what it measures and which way is better. Pure functions.

The spellings are those of our workloads, Hugging Face, Lightning, Keras, timm, OpenMMLab, Ultralytics and tutorials.
"""

from __future__ import annotations

import functools
import re
from typing import Collection, Mapping, NamedTuple

VALIDATION, UNSAID, TEST, TRAINING = "validation", "unsaid", "test", "training"
_SPLITS = (VALIDATION, UNSAID, TEST, TRAINING)
"""In the order in which they are fit to choose a model on."""
_SPLIT_WORDS = {
    **dict.fromkeys(("val", "valid", "validation", "validate", "eval", "evaluation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("train", "training", "trn"), TRAINING),
}
_SYNONYMS = {"acc": "accuracy", "err": "error", "losses": "loss", "ppl": "perplexity", "sacrebleu": "bleu"}
_ONE_BATCH = {"step", "batch", "iter", "minibatch"}
_FILLER = {*_ONE_BATCH, "epoch", "total", "summed", "avg", "average", "mean", "running", "lm", "metrics", "scalars"}
_BOOKKEEPING = re.compile(
    r"\b(lr|lr\d|learning rate|momentum|scale|weight|coef|threshold|std|stderr|\w*(grad|gradient|param) norm"
    r"|time|runtime|seconds|latency"
    r"|per (s|sec|second)|throughput|examples|samples|tokens|steps|count|size|memory|parameters|flos|hp metric)\b"
)
_NOT_AFTER_TOP_K = r"(?<!token )(?<!top[2-9] )(?<!top [2-9k] )"
_DURATION = re.compile(r"\b(time|runtime|seconds|latency)\b")
_ROLES = {
    "step_time": r"(time|timing|perf) (step|iter|iteration)( s)?|(\w+ )?(step|iter|iteration) time( s)?",
    "data_wait": r"(time|timing|perf) data( wait| loading)?( s)?|(\w+ )?data (wait|time)( s)?",
    "comm_wait": r"(time|timing|perf) comm( wait)?( s)?|(\w+ )?comm (wait|time)( s)?",
    "rate": r"(\w+ )*(?!steps )\w+ per (s|sec|second)|(\w+ )?throughput( \w+)?",
    "lr": r"(\w+ )?(lr|learning rate)( \w+)?",
}


class Kind(NamedTuple):
    """A family of metrics."""

    name: str
    spellings: str
    """A regular expression for some of a name's words, in lower case and with a space between them."""
    lower_is_better: bool
    needs_evaluation: bool = False
    """It is too dear to compute while training, so it is of held-out data even where its name does not say so."""


LOSS = Kind("loss", r"loss\d*", True)
ERROR = Kind("error", r"error\d*", True)
KINDS = (
    Kind("nds", r"nds", False, True),
    Kind("pq", r"pq", False, True),
    Kind(
        "map", r"map50 95|map 0 5 0 95|m?ap$|^map(?! \d)|ap (bbox|segm)|coco (bbox|masks|segm|keypoints)$", False, True
    ),
    Kind("map50", r"m?ap ?\d+|m?ap", False, True),
    Kind("miou", r"m ?iou|jaccard", False, True),
    Kind("dice", r"m?dice", False),
    Kind("iou", r"iou", False),
    Kind("bleu", r"bleu\d?", False, True),
    Kind("chrf", r"chrf\d?|comet|cider|meteor", False, True),
    Kind("wer", r"wer", True, True),
    Kind("cer", r"cer|ter|eer", True, True),
    Kind("rouge", r"rouge ?l", False, True),
    Kind("rouge", r"rouge\w*", False, True),
    Kind("fid", r"fid\w*k|fid|kid|fvd", True, True),
    Kind("psnr", r"psnr", False),
    Kind("ssim", r"ssim", False),
    Kind("lpips", r"lpips", True),
    Kind("ndcg", r"ndcg\d*|mrr\d*", False, True),
    Kind("perplexity", r"perplexity|bpc|bpb|bpd", True),
    Kind("correlation", r"matthews|mcc|spearmanr?|pearsonr?|kappa", False),
    Kind("f1", r"f1|f1score|fscore|f measure", False),
    Kind("match", r"exact match|em|pass \d+", False, True),
    Kind("auc", r"auc|auroc|auprc|rocauc", False),
    Kind("accuracy", rf"{_NOT_AFTER_TOP_K}accuracy(?! (top ?)?[2-9])|top ?1|acc1|prec ?1", False),
    Kind("rmse", r"rmse|rmsle|root squared error", True),
    Kind("mae", r"mae|mape|smape|absolute error", True),
    Kind("mse", r"mse|squared error", True),
    Kind("distance", r"hausdorff|hd95|chamfer|epe|mpjpe|abs rel|crps", True),
    Kind("r2", r"r2", False),
    ERROR,
    Kind("reward", r"rewards?$|rew|returns?|success rate", False),
    Kind("calibration", r"brier|ece", True),
    Kind("score", r"score|fitness", False),
    Kind("top5", r"top ?\d+|acc\d+|prec\d+|accuracy \d+", False),
    LOSS,
    Kind("nll", r"nll|logloss|cross ?entropy", True),
    Kind("precision", r"precision", False),
    Kind("recall", r"recall", False),
    Kind("token accuracy", r"token accuracy", False),
)
"""The usual metrics. Of those that a run has, the first is its task's headline."""


class Meaning(NamedTuple):
    split: str
    measure: tuple[str, ...]
    """Its words, sorted, without the split and without those that say nothing, such as `avg`."""
    kind: Kind | None
    one_batch: bool
    bookkeeping: bool
    """A rate, a count or a setting, which says nothing of how good the model is."""


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text).lower())


def split_word(text: str) -> str:
    """The last word that names a split, if there is one."""
    return next((word for word in reversed(words(text)) if word in _SPLIT_WORDS), "")


def with_split(split: str, name: str) -> str:
    """The name of a metric whose split only its folder or another column says."""
    return f"{split}/{name}" if split and not split_word(name) else name


@functools.lru_cache(maxsize=4096)
def meaning(name: str) -> Meaning:
    said = [_SYNONYMS.get(word, word) for word in " ".join(words(name)).replace("average precision", "ap").split()]
    splits = {_SPLIT_WORDS[word] for word in said if word in _SPLIT_WORDS}
    # `train_eval/loss` is of the training set, and `test_coco_eval_bbox` of the test set.
    split = next((each for each in (TRAINING, TEST, VALIDATION) if each in splits), UNSAID)
    measure = [word for word in said if word not in _SPLIT_WORDS and word not in _FILLER]
    bookkeeping = not measure or bool(_BOOKKEEPING.search(" ".join(said)))
    kind = None if bookkeeping else _kind(" ".join(measure))
    return Meaning(split, tuple(sorted(set(measure))), kind, not _ONE_BATCH.isdisjoint(said), bookkeeping)


def _kind(measure: str) -> Kind | None:
    """A `dice_loss` is a loss, and a `top1_error` an error."""
    kinds = [kind for kind in KINDS if re.search(rf"\b(?:{kind.spellings})\b", measure)]
    if LOSS in kinds:
        return LOSS
    if ERROR in kinds:
        return next(kind for kind in kinds if kind.lower_is_better)
    return kinds[0] if kinds else None


def lower_is_better(name: str) -> bool | None:
    """None if the name does not say."""
    kind = meaning(name).kind
    if kind:
        return kind.lower_is_better
    return True if _DURATION.search(" ".join(words(name))) else None


@functools.lru_cache(maxsize=4096)
def role(name: str) -> str:
    """A curve's part in a report: `train_loss`, `eval_loss`, `bleu`, `accuracy`, a key of `_ROLES` or none.

    A loss with any other word, like a GAN's `g_loss`, need not fall, and so has no role.
    """
    split, measure, kind, _, _ = meaning(name)
    held_out = split in (VALIDATION, TEST)
    if measure == ("loss",):
        return "eval_loss" if held_out else "train_loss"
    if kind and kind.name == "bleu" and split != TRAINING:
        return "bleu"
    if kind and kind.name == "accuracy" and held_out:
        return "accuracy"
    text = " ".join(words(name))
    return next((role for role, form in _ROLES.items() if not held_out and re.fullmatch(form, text)), "")


def rate_unit(name: str) -> str:
    said = words(name)
    return said[said.index("per") - 1] if "per" in said[1:] else "items"


def splits(points: Mapping[str, int]) -> dict[str, str]:
    """The data that each of a run's metrics is of. `points` has the length of each curve, and 0 for a lone number.

    Where a name does not say, the other names do: Keras marks what is of validation data, and fastai the training loss.
    """
    marked = {(meaning(name).split, meaning(name).measure) for name in points}
    train_losses = [name for name in points if role(name) == "train_loss" and points[name]]
    train_points = max((points[name] for name in train_losses), default=0)
    validations = {points[name] for name in points if meaning(name).split == VALIDATION}
    training_is_marked = any(meaning(name).split == TRAINING for name in train_losses)

    def split_of(name: str) -> str:
        said, count = meaning(name), points[name]
        if said.split != UNSAID:
            return said.split
        if (VALIDATION, said.measure) in marked or name in train_losses:
            return TRAINING
        if said.kind and said.kind.needs_evaluation:
            return VALIDATION
        if (TEST, said.measure) in marked:
            return TRAINING
        if not count or not train_points:
            return UNSAID
        if count <= train_points / 2 or (training_is_marked and count in validations):
            return TRAINING if said.kind == LOSS else VALIDATION
        return TRAINING

    return {name: split_of(name) for name in points}


def by_merit(offered: Mapping[str, str]) -> list[str]:
    """The metrics that say how good a model is, the fittest to rank by first. `offered` is as `splits` returns it."""

    def merit(name: str) -> tuple[object, ...]:
        said = meaning(name)
        unfit = not said.kind and meaning(name).split != VALIDATION
        headline = KINDS.index(said.kind) if said.kind else len(KINDS)
        split = _SPLITS.index(offered[name])
        # A plain `loss` goes before a part of it, and `val/acc` before `val/acc_best`.
        return unfit, split, said.one_batch, headline, len(said.measure)

    return sorted((name for name in offered if not meaning(name).bookkeeping), key=merit)


def resolve(asked: str, offered: Mapping[str, str]) -> str:
    """The metric that a user means by `asked`, or nothing. `offered` is as `splits` returns it.

    That of the very name, or else one of the same kind that has all its words. A split that `asked` names must match.
    """
    if asked in offered:
        return asked
    wanted = meaning(asked)

    def fits(name: str) -> bool:
        said = meaning(name)
        if not wanted.measure or wanted.split not in (UNSAID, offered[name]):
            return False
        if said.kind and wanted.measure == (said.kind.name,):
            return True
        return said.kind == wanted.kind and set(wanted.measure) <= set(said.measure)

    def distance(name: str) -> tuple[object, ...]:
        said = meaning(name)
        headline = KINDS.index(said.kind) if said.kind else 0
        return _SPLITS.index(offered[name]), said.one_batch != wanted.one_batch, headline, len(said.measure)

    return min(filter(fits, offered), key=distance, default="")


def same(name: str, offered: Collection[str]) -> str:
    """A run's own spelling of that very metric, such as `bleu/eval` for `val_bleu`, or nothing."""
    if name in offered:
        return name
    return next((each for each in offered if meaning(each) == meaning(name) and meaning(name).measure), "")


class Goal(NamedTuple):
    """What to rank by, as in `val_acc:max:best`."""

    metric: str = ""
    lower_is_better: bool | None = None
    best_point: bool = False

    @classmethod
    def parse(cls, text: str) -> Goal:
        metric, suffixes = text.strip(), []
        while found := re.search(r"\s*:\s*(min|max|best)$", metric, re.IGNORECASE):
            metric = metric[: found.start()]
            suffixes.append(found[1].lower())
        direction = next((suffix == "min" for suffix in suffixes if suffix != "best"), None)
        return cls(metric, direction, "best" in suffixes)
