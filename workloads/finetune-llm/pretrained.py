"""The pretrained model: find it and learn its shape before its weights are fetched, then load it."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from harness.errors import UserError
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors import SafetensorError
from sources import TOKEN
from tokens import Limit
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D
from weights import BYTES_IN_4_BITS, compute_in, four_bits

NO_LIMIT = 2**31


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        if isinstance(error.__cause__, GatedRepoError):
            lack = "your token has no access to it" if os.environ.get("HF_TOKEN") else "HF_TOKEN is not set"
            problem = f"{name} is gated, and {lack}. Ask for access on the model's page. {TOKEN}"
        elif isinstance(error.__cause__, RepositoryNotFoundError):
            problem = f"The Hub has no public model {name}. Mend MODEL, or if it is private make a token. {TOKEN}"
        else:
            problem = (
                f"Could not load {name}: {str(error).strip().splitlines()[0]} Set MODEL to the name of a causal "
                "language model on the Hugging Face Hub, or upload a folder with: --input MODEL=FOLDER"
            )
        raise UserError(problem) from error


class Pretrained:
    """Making one reads the configuration and the tokenizer, but no weights. No code from the Hub is run."""

    def __init__(self, name: str, tokenizer_folder: Path | None = None) -> None:
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.name = name
        if name.startswith(("/", ".")) and not Path(name).is_dir():
            raise UserError(f"MODEL is {name!r}, which is no folder on this node. To upload one: --input MODEL=FOLDER")
        with explained(name):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if any(kind.endswith("ForMaskedLM") for kind in config.architectures or ()) or config.is_encoder_decoder:
                raise ValueError(f"it is a {config.model_type} model, which does not write from left to right alone.")
            self.stored_bits = stored_bits(getattr(config, "quantization_config", None))
            # Only the plain attention applies a soft cap to its scores, as Gemma 2 needs.
            capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
            self.options: dict[str, Any] = {
                "trust_remote_code": False,
                "attn_implementation": "eager" if capped else None,
            }
            with torch.device("meta"):
                outline = AutoModelForCausalLM.from_config(config, **self.options)  # type: ignore[no-untyped-call]
            self.tokenizer: Any = AutoTokenizer.from_pretrained(tokenizer_folder or name, trust_remote_code=False)
            if not self.tokenizer.is_fast or not self.tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("it has no tokenizer.json.")
        self.config, self.parameters = outline.config.get_text_config(), outline.num_parameters()
        self.positions: int = getattr(self.config, "max_position_embeddings", None) or NO_LIMIT
        head = outline.get_output_embeddings()
        layers = [layer for layer in outline.modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head]
        self.matrices = [tuple(layer.weight.shape) for layer in layers]  # which are adapted, and may be quantised
        self.transposed = {name for name, layer in outline.named_modules() if isinstance(layer, Conv1D)}

    def limit(self, max_length: int) -> Limit:
        return Limit(min(max_length or NO_LIMIT, self.positions), asked=0 < max_length <= self.positions)

    def weight_bytes(self, dtype: torch.dtype, quantized: bool) -> float:
        packed = sum(rows * columns for rows, columns in self.matrices) if quantized else 0
        each = 1 if self.stored_bits == 8 else BYTES_IN_4_BITS
        return float(packed * each + (self.parameters - packed) * dtype.itemsize)

    def adapter_parameters(self, rank: int) -> int:
        return rank * sum(map(sum, self.matrices))

    @cached_property
    def fingerprint(self) -> str:
        """The name, or for a folder, which may move, a digest of the end of each file of weights."""
        if not Path(self.name).is_dir():
            return self.name
        digest = hashlib.sha256()
        for path in sorted(Path(self.name).iterdir()):
            if path.suffix in (".safetensors", ".bin"):
                with path.open("rb") as file:
                    file.seek(max(0, path.stat().st_size - 2**22))
                    digest.update(file.read())
        return digest.hexdigest()[:16]

    def load(self, dtype: torch.dtype | None, device: torch.device, quantized: bool = False) -> Any:
        """With no `dtype`, in the precision in which it is stored."""
        options = self.options | {"dtype": dtype or "auto", "device_map": device}
        if quantized and not self.stored_bits:
            options["quantization_config"] = four_bits(dtype)
        with explained(self.name):
            model = AutoModelForCausalLM.from_pretrained(self.name, **options)
        compute_in(model, model.dtype)
        return model


def stored_bits(quantization: dict[str, Any] | None) -> int | None:
    """Of a model that is published quantised."""
    if not quantization:
        return None
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        return 4 if quantization.get("load_in_4bit") else 8
    raise ValueError(
        f"it is quantised with {quantization.get('quant_method')}, and only bitsandbytes' kinds can be trained here. "
        "Its original is put in 4 bits if need be."
    )
