"""Beam search. With a trained model: `python translate.py model.pt sentences.txt`.

Shapes are named as in model.py; K is the beam's width.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from batches import padded
from corpus import read_lines
from harness import checkpoint
from harness.errors import UserError
from model import Cache, Transformer
from settings import Recipe, run_program
from tokens import END, PAD, START, UNKNOWN, Vocabulary
from torch import Tensor

MAX_SOURCE = 512  # pieces; the rest of a longer line is not translated
SEARCH_TOKENS = {"cpu": 4_000, "cuda": 32_000}  # source pieces times beams, searched together
REMEDY = "Give the model.pt from a run's outputs."


@torch.no_grad()
def beam_search(model: Transformer, source_BS: Tensor, limits_B: Tensor, beam: int) -> list[list[int]]:
    """For each row, the translation of at most `limits_B` pieces with the best mean log-probability."""
    count, device = len(source_BS), source_BS.device
    mask = (source_BS != PAD)[:, None, None, :]
    memory = model.encode(source_BS, torch.arange(source_BS.size(1), device=device), mask)
    memory, mask = memory.repeat_interleave(beam, dim=0), mask.repeat_interleave(beam, dim=0)
    caches = [Cache() for _ in model.decoder]

    results_BT = torch.full((count, int(limits_B.max())), PAD, device=device)
    active_B = torch.arange(count, device=device)  # the sentences that are not finished
    pieces_BKT = torch.full((count, beam, 1), START, device=device)
    scores_BK = torch.full((count, beam), -math.inf, device=device)
    scores_BK[:, 0] = 0  # the beams start out identical, so only one may count
    lengths_BK = torch.zeros_like(scores_BK)

    while len(active_B):
        length, last_BK = pieces_BKT.size(-1), pieces_BKT[..., -1]
        next_BKV = model.predict(last_BK.flatten(), length - 1, memory, mask, caches).view(*last_BK.shape, -1)
        next_BKV[..., [PAD, UNKNOWN, START]] = -math.inf
        # An ended hypothesis stays in the beam: its one continuation is another END, which is free.
        ended_BK = last_BK == END
        next_BKV[ended_BK] = -math.inf
        next_BKV[..., END].masked_fill_(ended_BK, 0)
        totals_BKV, lengths_BK = scores_BK[..., None] + next_BKV, lengths_BK + ~ended_BK

        best_BK = (totals_BKV / lengths_BK[..., None]).flatten(1).topk(beam).indices
        parent_BK, piece_BK = best_BK // next_BKV.size(-1), best_BK % next_BKV.size(-1)
        rows_B1 = torch.arange(len(active_B), device=device)[:, None]
        scores_BK, lengths_BK = totals_BKV[rows_B1, parent_BK, piece_BK], lengths_BK[rows_B1, parent_BK]
        pieces_BKT = torch.cat([pieces_BKT[rows_B1, parent_BK], piece_BK[..., None]], dim=-1)
        results_BT[active_B, :length] = pieces_BKT[:, 0, 1:]

        going = ((piece_BK != END).any(dim=1) & (length < limits_B[active_B])).nonzero()[:, 0]
        active_B, pieces_BKT, scores_BK, lengths_BK = (x[going] for x in (active_B, pieces_BKT, scores_BK, lengths_BK))
        parents = (rows_B1 * beam + parent_BK)[going].flatten()
        mask = mask[parents]
        for cache in caches:
            cache.keep(parents)

    return [[piece for piece in row if piece not in (END, PAD)] for row in results_BT.tolist()]


def similar_lengths(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Indices in groups that pad to at most `budget` tokens (or hold one long sentence)."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not groups or (len(groups[-1]) + 1) * lengths[index] > budget:
            groups.append([])
        groups[-1].append(index)
    return groups


def translate(
    model: Transformer,
    vocabulary: Vocabulary,
    sentences: list[str],
    beam: int,
    give_up: Callable[[], bool] = lambda: False,
) -> list[str]:
    device = model.embedding.weight.device
    sources = [pieces[:MAX_SOURCE] for pieces in vocabulary.encode(sentences)]
    translations = [""] * len(sources)
    for group in similar_lengths([len(pieces) for pieces in sources], SEARCH_TOKENS[device.type] // beam):
        if give_up():
            break
        source_BS = padded([sources[index] for index in group]).to(device)
        limits_B = 2 * (source_BS != PAD).sum(dim=1) + 8
        for index, pieces in zip(group, beam_search(model, source_BS, limits_B, beam), strict=True):
            translations[index] = vocabulary.decode(pieces) if sentences[index] else ""
    return translations


def main() -> None:
    parser = argparse.ArgumentParser(description="Translate a file, one sentence a line.")
    parser.add_argument("model", type=Path, help="a run's model.pt or checkpoint.pt")
    parser.add_argument("text", type=Path, nargs="?", default="/dev/stdin", help="default: standard input")
    parser.add_argument("--beam", type=int, choices=range(1, 65), default=4, metavar="1..64")
    given = parser.parse_args()
    saved = checkpoint.load(given.model, REMEDY)
    if "recipe" not in saved:
        raise UserError(f"{given.model} is not from train-nmt. {REMEDY}")
    vocabulary = Vocabulary(saved["vocabulary"])
    model = Transformer(Recipe(**saved["recipe"]), len(vocabulary)).eval()
    model.load_state_dict(saved["weights"])
    for line in translate(model, vocabulary, list(read_lines(given.text)), given.beam):
        print(line)


if __name__ == "__main__":
    run_program(main)
