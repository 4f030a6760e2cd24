"""The pretrained model: find it, see that it fits before its weights are fetched, and load it."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from harness.errors import UserError
from harness.hardware import free_gpu_memory
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

GIB = 2**30
TOKEN = (
    "Then export HF_TOKEN and, for fab deploy, send it: copy this workload's folder (fab workloads says where "
    "it is) and uncomment `secrets: [HF_TOKEN]` in its workload.yaml."
)


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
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

    def __init__(self, name: str, max_length: int) -> None:
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.name = name
        if name.startswith(("/", ".")) and not Path(name).is_dir():
            raise UserError(f"MODEL is {name!r}, which is no folder on this node. To upload one: --input MODEL=FOLDER")
        with explained(name):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if any(kind.endswith("ForMaskedLM") for kind in config.architectures or ()) or config.is_encoder_decoder:
                raise ValueError(f"it is a {config.model_type} model, which does not write from left to right alone.")
            if getattr(config, "quantization_config", None):
                raise ValueError("its weights are quantised, and the original ones are needed.")
            with torch.device("meta"):
                outline = AutoModelForCausalLM.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if not self.tokenizer.is_fast or not self.tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("it has no tokenizer.json.")
        self.config, self.parameters = config.get_text_config(), outline.num_parameters()
        self.max_length = min(max_length, getattr(self.config, "max_position_embeddings", None) or max_length)

    @property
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

    def must_recompute(self, width: int, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether one row fits only if each layer is run again in the backward pass. Refuses what cannot fit."""
        config, on_gpu = self.config, device.type == "cuda"
        memory = free_gpu_memory() if on_gpu else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        weights = self.parameters * dtype.itemsize
        layer = width * 32 * config.hidden_size * dtype.itemsize
        least = weights + width * 12 * config.vocab_size + 3 * layer + GIB // 2  # the logits are large
        if least > memory:
            remedy = "a smaller MODEL" if weights > memory - GIB else "a smaller MODEL, a lower MAX_LENGTH"
            raise UserError(
                f"{self.name} needs about {least / GIB:.1f} GiB ({weights / GIB:.1f} for its {self.parameters:,} "
                f"parameters), and {'the GPU' if on_gpu else 'this node'} has {memory / GIB:.1f}. Every process "
                f"holds the whole model, so use {remedy} or a machine with more memory."
            )
        return bool(least + config.num_hidden_layers * layer > 0.9 * memory)

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        with explained(self.name):
            return AutoModelForCausalLM.from_pretrained(
                self.name, dtype=dtype, device_map=device, trust_remote_code=False
            )
