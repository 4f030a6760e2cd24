"""pretrain-bert beside transformers' BERT at its fastest, in sequences a second: `python benchmarks/bert.py`.

BERT-Large, phase 1, batch 64 x 128, random tokens. The peer is compiled, scores only the masked positions, has a fused
AdamW and reuses one batch on the GPU. Ours also cuts, masks and uploads each batch, and clips the gradient.
After its attention, our last layer computes only the positions that the loss reads, which changes no gradient.
"""

import argparse
import importlib.util
import sys
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "workloads" / "pretrain-bert"))

from batches import sample
from comparison import report, report_peers
from corpus import FIRST_PIECE
from harness.distributed import World
from harness.trainer import Trainer
from lamb import Lamb
from model import Bert
from settings import SIZES, Settings, Size
from step_timing import alone_and_with_peers, peer_rate, world_of_one

TARGET = 1
BEST_PUBLISHED = 243_000 / 128  # tokens a second for each H100 in MLPerf Training 3.0, whose rows hold 512
PIECES, LENGTH = 30_528, 128
SHARDS = [np.random.default_rng(0).integers(FIRST_PIECE, PIECES, 1_000_000, dtype=np.uint16)]


def peer(size: Size, world: World) -> float:
    from transformers import BertConfig, BertForPreTraining

    config = BertConfig(
        vocab_size=PIECES,
        hidden_size=size.width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        intermediate_size=4 * size.width,
    )
    with world.device:
        model = BertForPreTraining(config).train()
    if world.on_gpus:
        for part in (model.bert.embeddings, *model.bert.encoder.layer, model.cls):
            part.compile(dynamic=False)
    tokens, segments, positions, answers, unrelated = (
        tensor.to(world.device) for tensor in sample(SHARDS, PIECES, size.batch, LENGTH, [0])
    )

    def loss() -> torch.Tensor:
        x = model.bert.embeddings(tokens, segments)
        for layer in model.bert.encoder.layer:  # `model.bert` itself would wait for the GPU, to look for padding
            x = layer(x)
        masked = x.gather(1, positions[..., None].expand(-1, -1, size.width))
        words, order = model.cls(masked, model.bert.pooler(x))
        return cross_entropy(words.flatten(0, 1), answers.flatten()) + cross_entropy(order, unrelated)

    return peer_rate(loss, torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=True), size.batch)


def ours(size: Size, world: World) -> list[float]:
    with world.device:
        model = Bert(size, PIECES)
    trainer = Trainer(model, Lamb, Settings(), world, max_grad_norm=1.0)
    batches = (sample(SHARDS, PIECES, size.batch, LENGTH, [step]) for step in count())
    return alone_and_with_peers(trainer, batches, 1e-4, size.batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="large", choices=SIZES, help="debug tries the benchmark on a CPU")
    name = parser.parse_args().size
    if name == "large" and not torch.cuda.is_available():
        parser.error("BERT-Large needs a GPU. To try the benchmark on a CPU, add: --size debug")
    if not importlib.util.find_spec("transformers"):
        parser.error("The peer needs: pip install transformers")
    world = world_of_one()
    alone, with_peers = ours(SIZES[name], world)
    report(
        "pretrain-bert, beside transformers",
        "sequences/s",
        TARGET,
        alone,
        peer(SIZES[name], world),
        public=BEST_PUBLISHED,
    )
    report_peers("pretrain-bert", "sequences/s", with_peers, alone)


if __name__ == "__main__":
    main()
