"""A pre-norm Transformer with one embedding for source, target and output.

Names end in their tensor's shape: B rows, S source and T target positions, D width, V vocabulary.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from batches import Batch
from harness.optimizers import AdamW
from harness.trainer import Model
from settings import Recipe
from tokens import PAD
from torch import Tensor, nn
from torch.nn import functional

LABEL_SMOOTHING = 0.1
LOSS_CHUNK = {"cpu": 128, "cuda": 4096}  # tokens whose logits exist at one time, when not compiled
OPTIMIZER = partial(AdamW, betas=(0.9, 0.98), weight_decay=0.05)


@dataclass
class Cache:
    """One decoder layer's keys and values, kept between the steps of a search."""

    source: Tensor | None = None
    target: Tensor | None = None

    def keep(self, rows: Tensor) -> None:
        assert self.source is not None and self.target is not None
        self.source, self.target = self.source[rows], self.target[rows]


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda or not self.training:
            return super().forward(input)
        # Random numbers are slow on a CPU, so cut each 64-bit draw into four.
        draws = torch.empty(input.numel() // 4, dtype=torch.int64).random_(-(2**63), None)
        keep = draws.view(torch.int16).view(input.shape) >= round(self.p * 2**16) - 2**15
        return input * keep.to(input.dtype).div_(1 - self.p)


def attend(query_BTD: Tensor, keys_values_BSD: Tensor, mask_B1TS: Tensor | None, heads: int) -> Tensor:
    whole = query_BTD, *keys_values_BSD.chunk(2, dim=-1)
    query, key, value = (torch.unflatten(x, -1, (heads, -1)).transpose(1, 2) for x in whole)
    if query.is_cuda or mask_B1TS is None:
        mixed = functional.scaled_dot_product_attention(query, key, value, mask_B1TS)
    else:  # the same, written out: on a CPU the fused kernel's backward pass is slow in bf16
        scores = query * query.size(-1) ** -0.5 @ key.mT
        mixed = (scores + torch.where(mask_B1TS, 0, -math.inf).to(scores.dtype)).softmax(dim=-1) @ value
    return mixed.transpose(1, 2).flatten(2)


def inner_norm(recipe: Recipe) -> nn.Module:
    """With no gain or bias: the matrix that follows can learn a gain, and their gradients are costly."""
    return nn.LayerNorm(recipe.width, elementwise_affine=False)


class SelfAttention(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.heads = recipe.heads
        self.norm = inner_norm(recipe)
        self.query_key_value = nn.Linear(recipe.width, 3 * recipe.width, bias=False)
        self.out = nn.Linear(recipe.width, recipe.width, bias=False)

    def forward(self, x_BTD: Tensor, mask: Tensor | None, cache: Cache | None = None) -> Tensor:
        width = x_BTD.size(-1)
        query, keys_values = self.query_key_value(self.norm(x_BTD)).split([width, 2 * width], dim=-1)
        if cache is not None:
            if cache.target is not None:
                keys_values = torch.cat([cache.target, keys_values], dim=1)
            cache.target = keys_values
        result: Tensor = self.out(attend(query, keys_values, mask, self.heads))
        return result


class CrossAttention(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.heads = recipe.heads
        self.norm = inner_norm(recipe)
        self.query = nn.Linear(recipe.width, recipe.width, bias=False)
        self.key_value = nn.Linear(recipe.width, 2 * recipe.width, bias=False)
        self.out = nn.Linear(recipe.width, recipe.width, bias=False)

    def forward(self, x_BTD: Tensor, memory_BSD: Tensor, mask: Tensor, cache: Cache | None = None) -> Tensor:
        keys_values = self.key_value(memory_BSD) if cache is None or cache.source is None else cache.source
        if cache is not None:
            cache.source = keys_values
        result: Tensor = self.out(attend(self.query(self.norm(x_BTD)), keys_values, mask, self.heads))
        return result


def feed_forward(recipe: Recipe) -> nn.Module:
    return nn.Sequential(
        inner_norm(recipe),
        nn.Linear(recipe.width, recipe.hidden, bias=False),
        nn.ReLU(),
        nn.Linear(recipe.hidden, recipe.width, bias=False),
    )


class EncoderLayer(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.attention = SelfAttention(recipe)
        self.feed_forward = feed_forward(recipe)
        self.dropout = Dropout(recipe.dropout)

    def forward(self, x_BSD: Tensor, mask: Tensor) -> Tensor:
        x_BSD = x_BSD + self.dropout(self.attention(x_BSD, mask))
        return torch.add(x_BSD, self.dropout(self.feed_forward(x_BSD)))


class DecoderLayer(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.attention = SelfAttention(recipe)
        self.cross_attention = CrossAttention(recipe)
        self.feed_forward = feed_forward(recipe)
        self.dropout = Dropout(recipe.dropout)

    def forward(
        self,
        x_BTD: Tensor,
        mask: Tensor | None,
        memory_BSD: Tensor,
        memory_mask: Tensor,
        cache: Cache | None = None,
    ) -> Tensor:
        x_BTD = x_BTD + self.dropout(self.attention(x_BTD, mask, cache))
        x_BTD = x_BTD + self.dropout(self.cross_attention(x_BTD, memory_BSD, memory_mask, cache))
        return torch.add(x_BTD, self.dropout(self.feed_forward(x_BTD)))


class ChunkedLogSumExp(torch.autograd.Function):
    """The sum over real tokens of logsumexp(logits), with its gradient, a few tokens at a time.

    A chunk of logits fits a CPU's cache, where a whole batch of them would not.
    """

    @staticmethod
    def forward(ctx: Any, x_ND: Tensor, embedding_VD: Tensor, real_N: Tensor) -> Tensor:
        total, x_grads, embedding_grad = x_ND.new_zeros(()), [], x_ND.new_zeros(embedding_VD.shape)
        size = LOSS_CHUNK[x_ND.device.type]
        for x, real in zip(torch.split(x_ND, size), torch.split(real_N[:, None], size), strict=True):
            logits = x @ embedding_VD.T
            probabilities = logits.softmax(dim=-1)
            total += ((logits.amax(-1, True) - probabilities.amax(-1, True).log()) * real).sum()
            x_grads.append(probabilities @ embedding_VD * real)
            embedding_grad += probabilities.T @ (x * real)
        ctx.save_for_backward(torch.cat(x_grads).to(x_ND.dtype), embedding_grad)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x_grad, embedding_grad = ctx.saved_tensors
        return upstream[0] * x_grad, upstream[0] * embedding_grad, None


class Loss(nn.Module):
    """Label-smoothed cross-entropy, summed over the tokens that are not padding.

    With R-Drop (Liang et al., 2021) the rows' second half repeats the first under other dropout, and the
    symmetric Kullback-Leibler divergence between the two predictions is added.
    """

    def forward(self, x_BTD: Tensor, embedding_VD: Tensor, labels_BT: Tensor, rdrop: float = 0) -> Tensor:
        # A token's loss is logsumexp(logits) less a blend of the label's logit and the mean logit. That
        # blend is linear in the embedding, so only logsumexp needs the logits, by far the largest tensor.
        x_ND, labels_N = x_BTD.flatten(0, 1).float(), labels_BT.flatten()
        real_N = labels_N != PAD
        wanted_ND = (
            functional.embedding(labels_N, embedding_VD).float().lerp(embedding_VD.float().mean(0), LABEL_SMOOTHING)
        )
        total: Tensor
        if rdrop or torch.compiler.is_compiling():
            logits_NV = (x_ND @ embedding_VD.T).float()
            normaliser_N = logits_NV.logsumexp(dim=-1)
            total = (normaliser_N * real_N).sum()
            if rdrop:
                one, other = (logits_NV - normaliser_N[:, None]).chunk(2)
                divergence = ((one.exp() - other.exp()) * (one - other)).sum(dim=-1) / 2
                total = total + rdrop * (divergence * real_N[: len(one)]).sum()
        else:
            total = ChunkedLogSumExp.apply(x_ND, embedding_VD, real_N)  # type: ignore[no-untyped-call]
        return total - ((x_ND * wanted_ND).sum(dim=-1) * real_N).sum()


class Transformer(Model):
    bf16_on_cpu = True

    def __init__(self, recipe: Recipe, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, recipe.width)
        self.encoder = nn.ModuleList(EncoderLayer(recipe) for _ in range(recipe.layers))
        self.encoder_norm = nn.LayerNorm(recipe.width)
        self.decoder = nn.ModuleList(DecoderLayer(recipe) for _ in range(recipe.layers))
        self.decoder_norm = nn.LayerNorm(recipe.width)
        self.dropout = Dropout(recipe.dropout)
        self.loss, self.rdrop = Loss(), recipe.rdrop
        nn.init.normal_(self.embedding.weight, std=recipe.width**-0.5)

    def compile_parts(self) -> None:
        self.embed = torch.compile(self.embed, dynamic=False)  # type: ignore[method-assign]
        for part in (*self.encoder, *self.decoder, self.loss):
            part.compile(dynamic=False)

    def embed(self, pieces_BT: Tensor, positions_BT: Tensor) -> Tensor:
        width = self.embedding.embedding_dim
        x_BTD: Tensor = self.embedding(pieces_BT).float() * width**0.5 + sinusoids(positions_BT, width)
        if x_BTD.is_cuda and torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.bfloat16:
            x_BTD = x_BTD.bfloat16()  # every layer then moves half the bytes; fp16 could overflow here
        embedded_BTD: Tensor = self.dropout(x_BTD)
        return embedded_BTD

    def encode(self, source_BS: Tensor, positions_BS: Tensor, mask: Tensor) -> Tensor:
        x_BSD = self.embed(source_BS, positions_BS)
        for layer in self.encoder:
            x_BSD = layer(x_BSD, mask)
        memory_BSD: Tensor = self.encoder_norm(x_BSD.float())
        return memory_BSD

    def decode(self, batch: Batch) -> Tensor:
        source_mask = same_sentence(batch.source_sentence, batch.source_sentence)
        target_mask = same_sentence(batch.target_sentence, batch.target_sentence).tril()
        memory_mask = same_sentence(batch.target_sentence, batch.source_sentence)
        memory_BSD = self.encode(batch.source, batch.source_position, source_mask)
        x_BTD = self.embed(batch.target, batch.target_position)
        for layer in self.decoder:
            x_BTD = layer(x_BTD, target_mask, memory_BSD, memory_mask)
        output_BTD: Tensor = self.decoder_norm(x_BTD.float())
        return output_BTD

    def forward(self, batch: Batch, rdrop: float = 0) -> Tensor:
        loss: Tensor = self.loss(self.decode(batch), self.embedding.weight, batch.labels, rdrop)
        return loss

    def batch_loss(self, *batch: Tensor) -> Tensor:
        """The mean over all positions, padding too, which gives every token one weight whichever rank has it."""
        (packed,) = batch
        fields = Batch(*(packed.repeat(2, 1, 1) if self.rdrop else packed).unbind(1))
        return self.forward(fields, self.rdrop) / fields.labels.numel()

    def predict(
        self, last_B: Tensor, position: int, memory_BSD: Tensor, memory_mask: Tensor, caches: list[Cache]
    ) -> Tensor:
        """Log-probabilities [B, V] of the piece after `last_B`. The caches hold the pieces before it."""
        x_B1D = self.embed(last_B[:, None], torch.full_like(last_B[:, None], position))
        for layer, cache in zip(self.decoder, caches, strict=True):
            x_B1D = layer(x_B1D, None, memory_BSD, memory_mask, cache)
        return functional.linear(self.decoder_norm(x_B1D[:, 0].float()), self.embedding.weight).float().log_softmax(-1)


def sinusoids(positions_BT: Tensor, width: int) -> Tensor:
    angles = positions_BT[..., None] * torch.logspace(0, -4, width // 2, device=positions_BT.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def same_sentence(queries_BT: Tensor, keys_BS: Tensor) -> Tensor:
    """Keeps a row's sentences apart. Padding may look anywhere, as a softmax over nothing is undefined."""
    queries_B1T1 = queries_BT[:, None, :, None]
    return (queries_B1T1 == keys_BS[:, None, None, :]) | (queries_B1T1 == 0)
