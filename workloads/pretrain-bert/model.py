"""BERT (Devlin et al., 2019), with its two pre-training tasks: masked words and next sentence."""

from collections.abc import Callable

import torch
from harness.hardware import runs_triton
from harness.trainer import Model
from settings import Size
from torch import Tensor, nn
from torch.nn import functional as F

MAX_LENGTH = 512
NORM_EPSILON = 1e-12


class Embeddings(nn.Module):
    def __init__(self, pieces: int, width: int, dropout: float) -> None:
        super().__init__()
        self.words = nn.Embedding(pieces, width)
        self.positions = nn.Embedding(MAX_LENGTH, width)
        self.segments = nn.Embedding(2, width)
        self.norm, self.dropout = nn.LayerNorm(width, NORM_EPSILON), nn.Dropout(dropout)

    def forward(self, tokens: Tensor, segments: Tensor) -> Tensor:
        # A choice, not a look-up, whose gradient would add thousands of rows into the same two.
        segment = torch.where(segments[..., None] == 0, self.segments.weight[0], self.segments.weight[1])
        x = self.words(tokens) + self.positions.weight[: tokens.shape[1]] + segment
        normed: Tensor = self.dropout(self.norm(x.float()))
        return normed.to(x.dtype)


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.query_key_value, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width, NORM_EPSILON), nn.LayerNorm(width, NORM_EPSILON)

    def attend(self, qkv: Tensor) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in torch.unflatten(qkv, 2, (3, self.heads, -1)).unbind(2))
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout.p * self.training)
        return attended.transpose(1, 2).flatten(2)

    def forward(self, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        """[rows, length, width] in and out, or out only at the `wanted` positions of each row.

        Norms work in fp32, but what passes between layers does not.
        """
        attended = self.attend(self.query_key_value(x))
        if wanted is not None:
            x, attended = (each.gather(1, wanted[..., None].expand(-1, -1, x.shape[2])) for each in (x, attended))
        change = self.merge(attended)
        x = self.norm1((x + self.dropout(change)).float()).to(x.dtype)
        change = self.contract(F.gelu(self.expand(x)))
        normed: Tensor = self.norm2((x + self.dropout(change)).float())
        return normed.to(x.dtype)


class Tasks(nn.Module):
    def __init__(self, pieces: int, width: int) -> None:
        super().__init__()
        self.transform, self.norm = nn.Linear(width, width), nn.LayerNorm(width, NORM_EPSILON)
        self.word_bias = nn.Parameter(torch.zeros(pieces))
        self.pooler, self.next_sentence = nn.Linear(width, width), nn.Linear(width, 2)

    def forward(self, x: Tensor, words: Tensor, answers: Tensor, unrelated: Tensor) -> tuple[Tensor, Tensor]:
        """Each row of `x` holds its first position, and then its masked ones."""
        masked = x[:, 1:].flatten(0, 1)
        scores = F.linear(self.norm(F.gelu(self.transform(masked)).float()), words, self.word_bias)
        order = self.next_sentence(self.pooler(x[:, 0]).tanh())
        loss = F.cross_entropy(scores.float(), answers.flatten()) + F.cross_entropy(order.float(), unrelated)
        return loss, (scores.argmax(1) == answers.flatten()).float().mean()


class Bert(Model):
    def __init__(self, size: Size, pieces: int, dropout: float = 0.1) -> None:
        super().__init__()
        pieces += -pieces % 64  # tensor cores are slow on odd sizes
        self.embeddings = Embeddings(pieces, size.width, dropout)
        self.layers = nn.ModuleList(Layer(size.width, size.heads, dropout) for _ in range(size.layers))
        self.tasks = Tasks(pieces, size.width)
        self.fused_layer: Callable[[nn.Module, Tensor], Tensor] | None = None
        for name, parameter in self.named_parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def compile_parts(self) -> None:
        for part in (self.embeddings, *self.layers, self.tasks):
            part.compile(dynamic=False)
        table = self.embeddings.words.weight
        if runs_triton(table) and table.size(1) % 128 == 0:
            from fused import run_layer

            self.fused_layer = run_layer

    def encode(self, tokens: Tensor, segments: Tensor, wanted: Tensor | None = None) -> Tensor:
        x: Tensor = self.embeddings(tokens, segments)
        *layers, last = self.layers
        for layer in layers:
            x = self.fused_layer(layer, x) if self.fused_layer and self.training else layer(x)
        encoded: Tensor = last(x, wanted)
        return encoded

    def forward(self, tokens: Tensor, segments: Tensor, positions: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor]:
        # The tasks read only the first position and the masked 15%, so the last layer finishes only those.
        x = self.encode(tokens, segments, wanted=F.pad(positions, (1, 0)))
        loss, accuracy = self.tasks(x, self.embeddings.words.weight, *targets)
        return loss, accuracy
