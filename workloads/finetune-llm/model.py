"""A causal language model with LoRA (Hu et al., 2021) on all of its linear layers but the last."""

import shutil
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from batches import NO_LABEL
from harness.files import writing
from harness.optimizers import AdamW
from harness.trainer import Model
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

OPTIMIZER = partial(AdamW, betas=(0.9, 0.999), weight_decay=0.0)


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, written so that compiled code never holds the logits in fp32."""
    wanted = torch.arange(logits.size(-1), device=logits.device) == labels[..., None]
    losses = logits.float().logsumexp(dim=-1) - torch.where(wanted, logits, 0).sum(dim=-1).float()
    return torch.where(labels != NO_LABEL, losses, 0).sum()


def plain_summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")


class Lora(Model):
    def __init__(self, base: Any, rank: int, alpha: int, recompute: bool = False) -> None:
        super().__init__()
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
        if recompute:
            # Saving the random state cannot be captured in a CUDA graph, and only dropout needs it.
            dropout = any(isinstance(module, nn.Dropout) and module.p for module in base.modules())
            dropout = dropout or bool(getattr(base.config, "attention_dropout", 0))
            base.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": dropout})
        with warnings.catch_warnings(action="ignore"):  # that GPT-2's matrices are transposed, which peft handles
            self.peft: Any = get_peft_model(base, config)
        self.answers_per_row = 1.0
        self.train()

    def compile_parts(self) -> None:
        count = self.peft.config.get_text_config().num_hidden_layers
        for layers in self.modules():
            for layer in layers if isinstance(layers, nn.ModuleList) and len(layers) == count else ():
                layer.compile(dynamic=False)
        self.loss = torch.compile(self.loss, dynamic=False)  # type: ignore[method-assign]

    def logits(self, ids: Tensor, positions: Tensor) -> Tensor:
        logits: Tensor = self.peft(input_ids=ids, position_ids=positions, use_cache=False).logits
        return logits

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (summed_loss if torch.compiler.is_compiling() else plain_summed_loss)(logits, labels)

    def forward(self, ids: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
        """The loss, summed over the answers' tokens."""
        return self.loss(self.logits(ids, positions), labels)

    def batch_loss(self, *batch: Tensor) -> Tensor:
        """Over a constant, which gives every token one weight whichever pass or rank has it."""
        return self.forward(*batch) / (len(batch[0]) * self.answers_per_row)

    @torch.no_grad()
    def keeps_examples_apart(self) -> bool:
        """Whether an example's logits ignore the one packed before it. Recurrent and some older models' do not."""
        ids = torch.tensor([[5, 6, 7, 8, 9, 10, 11, 12], [13, 14, 15, 16, 9, 10, 11, 12]], device=self.peft.device)
        self.eval()
        one, other = self.logits(ids, torch.arange(8, device=ids.device).expand(2, 8) % 4).float()
        self.train()
        return bool((one - other)[4:].norm() <= 1e-3 * (one - other)[:4].norm())

    def save_adapter(self, folder: Path, weights: dict[str, Tensor], tokenizer: Any) -> None:
        """In peft's own format, from the fp32 `weights`."""
        named = {name.removeprefix("peft."): tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        with writing(folder) as partial:
            self.peft.save_pretrained(str(partial), state_dict=named, save_embedding_layers=False)
            tokenizer.save_pretrained(partial)
            shutil.rmtree(folder, ignore_errors=True)  # of an earlier attempt; the checkpoint holds all of this one
