"""Loss and sacreBLEU on held-out text. Each process takes a share of the sentences."""

from collections.abc import Callable
from dataclasses import dataclass

from batches import Batch, unpacked
from harness.run import Run
from model import Transformer
from sacrebleu.metrics.bleu import BLEU
from tokens import Vocabulary
from translate import MAX_SOURCE, similar_lengths, translate

LOSS_TOKENS = 2_000
# Scripts without spaces between words. sacreBLEU's own choice for Japanese and Korean needs MeCab.
BLEU_TOKENIZERS = {"zh": "zh", "ja": "char", "ko": "char", "th": "char"}


@dataclass(frozen=True)
class Score:
    loss: float
    bleu: float
    signature: str
    hypotheses: list[str]


def evaluate(
    run: Run, model: Transformer, vocabulary: Vocabulary, pairs: list[tuple[str, str]], language: str, beam: int
) -> Score | None:
    """None if a signal cut it short on any rank."""
    world = run.world
    mine = pairs[world.rank :: world.size]
    with run.evaluating():
        my_loss, my_tokens = summed_loss(model, vocabulary, list(filter(all, mine)), lambda: run.signalled)
        share = translate(model, vocabulary, [source for source, _ in mine], beam, lambda: run.signalled)
        loss, tokens, signalled = world.sum(my_loss, my_tokens, run.signalled)
        if signalled:
            return None
        hypotheses = [""] * len(pairs)
        for rank, translations in enumerate(world.gather(share)):
            hypotheses[rank :: world.size] = translations
        metric = BLEU(tokenize=BLEU_TOKENIZERS.get(language, "13a"), force=True)
        bleu = metric.corpus_score(hypotheses, [[target for _, target in pairs]]).score
    return Score(loss / tokens, bleu, str(metric.get_signature()), hypotheses)


def summed_loss(
    model: Transformer, vocabulary: Vocabulary, pairs: list[tuple[str, str]], give_up: Callable[[], bool]
) -> tuple[float, int]:
    sources, targets = (
        [pieces[:MAX_SOURCE] for pieces in vocabulary.encode([pair[side] for pair in pairs])] for side in (0, 1)
    )
    lengths = [max(len(source), len(target)) for source, target in zip(sources, targets, strict=True)]
    loss = 0.0
    for group in similar_lengths(lengths, LOSS_TOKENS):
        if give_up():
            break
        batch = unpacked([sources[index] for index in group], [targets[index] for index in group])
        loss += model(Batch(*(field.to(model.embedding.weight.device) for field in batch))).item()
    return loss, sum(map(len, targets))
