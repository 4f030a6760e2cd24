"""PyTorch's own Transformer layers at their fastest: packed rows, compiled, with fused Adam, as one CUDA graph."""

import math
import sys

import torch
from comparison import WORKLOADS
from torch import Tensor, nn

sys.path.insert(0, str(WORKLOADS / "train-nmt"))

from batches import Batch, Place, training_batches
from corpus import open_corpus
from model import LABEL_SMOOTHING, same_sentence, sinusoids
from settings import Recipe, Settings
from step_timing import peer_rate
from tokens import PAD, Vocabulary, encode_corpus, learn_vocabulary


class Translator(nn.Module):
    def __init__(self, recipe: Recipe, pieces: int) -> None:
        super().__init__()
        self.heads, self.dropout = recipe.heads, nn.Dropout(recipe.dropout)
        self.embedding = nn.Embedding(pieces, recipe.width)
        nn.init.normal_(self.embedding.weight, std=recipe.width**-0.5)
        shape = recipe.width, recipe.heads, recipe.hidden, recipe.dropout
        self.encoder, self.decoder = (
            nn.ModuleList(kind(*shape, batch_first=True) for _ in range(recipe.layers))
            for kind in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
        )

    def embed(self, pieces: Tensor, positions: Tensor) -> Tensor:
        width = self.embedding.embedding_dim
        return self.dropout(self.embedding(pieces) * math.sqrt(width) + sinusoids(positions, width))

    def mask(self, allowed: Tensor) -> Tensor:
        dtype = torch.bfloat16 if allowed.is_cuda else torch.float32
        return torch.where(allowed[:, 0], 0, -math.inf).to(dtype).repeat_interleave(self.heads, 0)

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = (x @ self.embedding.weight.T).float()
        wanted = logits.gather(2, labels.long()[..., None])[..., 0].lerp(logits.mean(2), LABEL_SMOOTHING)
        return ((logits.logsumexp(2) - wanted) * (labels != PAD)).mean()

    def forward(self, batch: Batch) -> Tensor:
        sources, targets = batch.source_sentence, batch.target_sentence
        source_mask = self.mask(same_sentence(sources, sources))
        target_mask = self.mask(same_sentence(targets, targets).tril())
        memory_mask = self.mask(same_sentence(targets, sources))
        memory, x = self.embed(batch.source, batch.source_position), self.embed(batch.target, batch.target_position)
        for layer in self.encoder:
            memory = layer(memory, source_mask)
        for layer in self.decoder:
            x = layer(x, memory, target_mask, memory_mask)
        return self.loss(x, batch.labels)


def tokens_per_second(settings: Settings) -> float:
    """On one of train-nmt's own batches, which is already on the device."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    corpus = open_corpus(settings)
    recipe = settings.recipe(device.type == "cuda", corpus.train_pairs)
    vocabulary = Vocabulary(learn_vocabulary(corpus, recipe.vocab_size, settings.cache))
    tokens = encode_corpus(corpus, vocabulary, settings.cache)
    tokens.keep_within(recipe.max_length)
    packed, _ = next(training_batches(tokens, recipe.rows, recipe.max_length, 1, 0, 1, Place()))
    batch = Batch(*packed.to(device).unbind(1))

    model = Translator(recipe, len(vocabulary)).to(device)
    if device.type == "cuda":
        model.embed, model.loss = (torch.compile(part, dynamic=False) for part in (model.embed, model.loss))
        for layer in (*model.encoder, *model.decoder):
            layer.compile(dynamic=False)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, (0.9, 0.98), fused=True, capturable=True)
    return peer_rate(lambda: model(batch), optimizer, int((batch.labels != PAD).sum()))
