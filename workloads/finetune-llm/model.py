"""A causal language model with LoRA (Hu et al., 2021) on all of its linear layers but the last."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import llama
import torch
from batches import NO_LABEL, WIDEST_SHARED_ROW, Batch
from harness.optimizers import AdamW
from harness.trainer import Model
from loss import ChunkedLoss, Scorer, fused_score, logits_of, plain_score, summed_loss
from memory import Budget, Footprint
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

OPTIMIZER = partial(AdamW, betas=(0.9, 0.999), weight_decay=0.0)


def new_adapter(base: Any, rank: int, alpha: int) -> Any:
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that GPT-2's matrices are transposed, which peft handles
        return get_peft_model(base, config)


class Lora(Model):
    """Set `budget` and `row_width` before training."""

    capturable = False  # unless `most_answers` is set, since the number of labels differs from pass to pass
    compile_seconds, compile_saving = 40.0, 0.25
    most_answers: int | None = None  # labels in a row. It gives the fused pass the fixed shapes that a graph needs.

    def __init__(self, peft: Any, fused: bool = False, int8: bool = False) -> None:
        """`fused` asks for llama.py's pass. An adapter that it cannot compute gets the model's own.

        With `int8`, that pass multiplies by 4-bit weights in int8 while it trains, but not when it validates.
        """
        super().__init__()
        self.peft = peft
        base = self.base
        self.layers = [module for module in base.modules() if isinstance(module, GradientCheckpointingLayer)]
        self.head_learns = any(parameter.requires_grad for parameter in base.get_output_embeddings().parameters())
        self.kernels: ModuleType | None = None
        if fused and not self.head_learns and llama.has_plain_lora(base.model):
            self.kernels = import_module("fused")  # which needs Triton
        elif base.supports_gradient_checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": False})
            base.disable_input_require_grads()
        self.int8 = llama.int8_products(base.model) if int8 and self.kernels else None
        footprint = Footprint.of(base.config.get_text_config(), base.dtype.itemsize, self.kernels is not None)
        self.budget, self.row_width, self.answers_per_row = Budget(footprint, torch.inf), WIDEST_SHARED_ROW, 1.0
        self.packs, self.own_logits = (True, False) if self.kernels else self.examine()
        self.train()

    @property
    def base(self) -> Any:
        return self.peft.get_base_model()

    @torch.no_grad()
    def examine(self) -> tuple[bool, bool]:
        """Whether packed examples stay apart, and whether only the model itself can make its logits.

        Recurrent and some older models let an example see the one before it.
        """
        ids = torch.tensor([[5, 6, 7, 8, 9, 10, 11, 12], [13, 14, 15, 16, 9, 10, 11, 12]], device=self.base.device)
        inputs = {"input_ids": ids, "position_ids": torch.arange(8, device=ids.device).expand(2, 8) % 4}
        self.eval()
        logits = self.base(**inputs, use_cache=False).logits.float()
        change = logits[0] - logits[1]
        apart = bool(change[4:].norm() <= 1e-3 * change[:4].norm())
        states = self.base.base_model(**inputs, use_cache=False)[0]
        if self.head_learns or states.size(-1) != self.base.get_output_embeddings().weight.size(1):
            return apart, True
        ours = logits_of(self.base, states.to(self.base.dtype)).float()
        return apart, bool((ours - logits).norm() > 0.01 * logits.norm())

    def compile_parts(self) -> None:
        for layer in self.layers:
            layer.compile(dynamic=False)

    def forward(self, *tensors: Tensor) -> Tensor:
        """The loss, summed over the answers' tokens."""
        batch = Batch(*tensors)
        return self.fused_loss(self.kernels, batch) if self.kernels else self.plain_loss(batch)

    def batch_loss(self, *batch: Tensor) -> Tensor:
        """Over a constant, which gives every token one weight whichever pass or rank has it."""
        return self.forward(*batch) / (len(batch[0]) * self.answers_per_row)

    def recomputed(self, tokens: int, width: int) -> int:
        return self.budget.recomputed(tokens, width) if torch.is_grad_enabled() else 0

    def chunked_loss(self, states: Tensor, labels: Tensor, score: Scorer) -> Tensor:
        loss: Tensor = ChunkedLoss.apply(states, labels, score, self.budget.logit_tokens)  # type: ignore[no-untyped-call]
        return loss

    def fused_loss(self, kernels: ModuleType, batch: Batch) -> Tensor:
        sequence = llama.Sequence.of(batch, self.most_answers if self.training else None)
        recomputed = self.recomputed(len(sequence.ids), self.row_width)
        states = llama.answer_states(
            kernels, self.int8 if self.training else None, self.base.model, sequence, recomputed
        )
        return self.chunked_loss(states, sequence.labels, partial(fused_score, kernels, self.base.lm_head.weight))

    def plain_loss(self, batch: Batch) -> Tensor:
        """Through the model's own layers. A pass that holds a long example goes row by row, each at its own width."""
        widths = [max(self.row_width, length + 1) for length in batch.lengths.tolist()]
        recomputed = self.recomputed(sum(widths), max(widths))
        for number, layer in enumerate(self.layers):
            layer.gradient_checkpointing = number < recomputed * len(self.layers) / self.budget.footprint.layers
        parts = [(slice(None), self.row_width)]
        if max(widths) > self.row_width:
            parts = [(slice(row, row + 1), width) for row, width in enumerate(widths)]
        losses = [self.rows_loss(*(cells[rows, :width] for cells in batch[:3])) for rows, width in parts]
        return torch.stack(losses).sum()

    def rows_loss(self, ids: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
        answers = (labels != NO_LABEL).nonzero(as_tuple=True)
        inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
        if self.own_logits:
            return summed_loss(self.base(**inputs).logits[answers], labels[answers])
        states = self.base.base_model(**inputs)[0]
        return self.chunked_loss(states[answers], labels[answers], partial(plain_score, self.base))

    def save_adapter(self, folder: Path, weights: dict[str, Tensor]) -> None:
        """In peft's own format, from the fp32 `weights`."""
        named = {name.removeprefix("peft."): tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        self.peft.save_pretrained(str(folder), state_dict=named, save_embedding_layers=False)

    def adapter_weights(self) -> dict[str, Tensor]:
        """A copy, on the host."""
        named = self.named_parameters()
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in named if tensor.requires_grad}

    @contextmanager
    def using(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Other adapter weights for a while."""
        present = self.adapter_weights()
        self.put(weights)
        yield
        self.put(present)

    def put(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in weights.items():
            self.get_parameter(name).data.copy_(tensor)
