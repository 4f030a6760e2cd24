"""Frozen matrices, which may be held in 4 bits (NF4; Dettmers et al., 2023)."""

from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig

BYTES_IN_4_BITS = 0.516  # for each parameter, with the scales
BLOCK = 64  # weights that share a scale


def four_bits(dtype: torch.dtype | None) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(  # type: ignore[no-untyped-call]
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def is_4bit(layer: Any) -> bool:
    return hasattr(getattr(layer, "weight", None), "quant_state")


def has_usual_4_bits(layer: Any) -> bool:
    """Whether it is stored as `four_bits` asks, with no block of weights that spans two rows."""
    if not is_4bit(layer) or layer.weight.dtype != torch.uint8:
        return False
    state = layer.weight.quant_state
    usual = state.quant_type == "nf4" and state.nested and state.blocksize == BLOCK
    return usual and all(side % BLOCK == 0 for side in state.shape)


def compute_in(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """A model that came quantised names its maker's precision, which this card may lack."""
    layer: Any
    for layer in filter(is_4bit, model.modules()):
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype
        layer.support_avx512bf16_for_cpu = False  # or validating would repack the weights in a form that cannot train


def dense_weight(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    if is_4bit(layer):
        from bitsandbytes.functional import dequantize_4bit  # it takes a second to load

        weight = dequantize_4bit(weight.data, layer.weight.quant_state)
    return weight
