"""What training needs of memory, worked out from the model's shape, and how a pass is made to fit."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from harness.hardware import free_gpu_memory

MIB, GIB = 2**20, 2**30
SLACK = 200 * MIB  # for the libraries' workspaces, and kernels that are loaded later
FEWEST_LOGIT_BYTES, MOST_LOGIT_TOKENS = 128 * MIB, 2048


def free_memory(device: torch.device) -> int:
    """On a CPU, all that the machine has."""
    if device.type == "cuda":
        return free_gpu_memory()
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class Footprint:
    """The memory of a pass, in bytes. `width` is the length of a row, whose square the plain attention holds."""

    layers: int
    layer_input: int  # for each token, and all that a recomputed layer keeps
    layer: int  # for each token: what a layer keeps for the backward pass
    attention: int  # for each token and cell of its row, in each layer
    logits: int  # for each token
    cache: int  # for each token: the keys and values that generating keeps
    fixed: int

    @classmethod
    def of(cls, config: Any, itemsize: int, fused: bool) -> "Footprint":
        hidden = config.hidden_size
        inner = getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * hidden
        inner = (getattr(config, "moe_intermediate_size", None) or inner) * (
            getattr(config, "num_experts_per_tok", None) or 1
        )
        heads = getattr(config, "num_attention_heads", 1)
        queries = heads * (getattr(config, "head_dim", None) or hidden // heads)
        keys = queries * (getattr(config, "num_key_value_heads", None) or heads) // heads
        if fused:
            layer, attention, logit = 4 * hidden + 4 * queries + 3 * inner, 0, itemsize
        else:
            holds_scores = config._attn_implementation == "eager"
            layer, attention, logit = 10 * hidden + 5 * queries + 4 * inner, 12 * heads if holds_scores else 4, 16
        return cls(
            layers=config.num_hidden_layers,
            layer_input=hidden * itemsize,
            layer=layer * itemsize,
            attention=attention,
            logits=logit * config.vocab_size,
            cache=2 * keys * itemsize * config.num_hidden_layers,
            fixed=SLACK + hidden * inner * itemsize,  # a matrix that is unpacked from 4 bits
        )

    def of_pass(self, tokens: int, width: int, recomputed: int) -> float:
        layer = self.layer + self.attention * width
        kept = (self.layers - recomputed) * layer + recomputed * self.layer_input
        at_work = 1.6 * layer  # one layer is run again, and has gradients
        return self.fixed + tokens * (kept + at_work)

    def least(self, longest: int) -> float:
        """For one example, with every layer recomputed."""
        return self.of_pass(longest, longest, self.layers) + FEWEST_LOGIT_BYTES


@dataclass(frozen=True)
class Budget:
    footprint: Footprint
    room: float  # bytes that are free once the weights and the optimiser are in place

    @property
    def logit_tokens(self) -> int:
        """How many tokens' logits are held at a time."""
        share = max(FEWEST_LOGIT_BYTES, self.room / 16)
        return max(1, int(min(MOST_LOGIT_TOKENS, share / self.footprint.logits)))

    def fits(self, tokens: int, width: int, recomputed: int) -> bool:
        logits = self.logit_tokens * self.footprint.logits
        return self.footprint.of_pass(tokens, width, recomputed) + logits <= 0.95 * self.room

    def recomputed(self, tokens: int, width: int) -> int:
        """The fewest layers that must run again in the backward pass."""
        layers = self.footprint.layers
        return next((count for count in range(layers) if self.fits(tokens, width, count)), layers)

    def prompts_at_once(self, longest: int, new_tokens: int) -> int:
        footprint = self.footprint
        reading = longest * (footprint.layer + max(4, footprint.attention) * longest)
        each = reading + 1.5 * (longest + new_tokens) * footprint.cache + 8 * footprint.logits
        return max(1, int(min(2**20, 0.9 * (self.room - footprint.fixed) / each)))

    def rows_per_pass(self, rows: int, widths: Sequence[int]) -> int:
        """The largest equal share of a step that fits: usual rows as they are, and the widest rows recomputed."""
        usual, widest = sorted(widths)[len(widths) // 2], max(widths)
        for count in range(rows, 1, -1):
            worst = self.fits(count * widest, widest, self.footprint.layers)
            if rows % count == 0 and worst and self.fits(count * usual, usual, 0):
                return count
        return 1
