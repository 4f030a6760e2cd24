"""Models of Llama 3's shapes with random weights, and made-up examples, for finetune-llm and its peers alike."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

WORKLOAD = Path(__file__).resolve().parents[1] / "workloads" / "finetune-llm"
EXAMPLES, MEDIAN, SPREAD, LONGEST = 4000, 148, 0.8, 1024
FIELDS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {"1b": (128_256, 2048, 8192, 16, 32), "8b": (128_256, 4096, 14_336, 32, 32), "debug": (512, 128, 256, 2, 8)}
KEY_HEADS = 8
MARKS = ["<end>", "<user>", "<assistant>", "<unknown>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# A T4 does not run the fused pass.
WITHOUT_TRITON = "from harness import hardware; hardware.runs_triton = lambda _: False; import train; train.main()"
FOLDER = Path(tempfile.gettempdir()) / f"gpuherd-llm-benchmark-{os.getuid()}"  # kept, since 8B takes 16 GB


def examples(size: str) -> list[np.ndarray]:
    """Token ids, of log-normal lengths. The second half of each is its answer."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(MEDIAN), SPREAD, EXAMPLES).round().clip(12, LONGEST).astype(int)
    return [random.integers(len(MARKS), SHAPES[size][0], length, dtype=np.int32) for length in lengths]


def data_file(size: str) -> Path:
    """Prompts and completions that the template brings to those lengths."""
    path = FOLDER / f"{size}.jsonl"
    with path.open("w") as file:
        for ids in examples(size):
            halves = ids[3 : len(ids) // 2], ids[len(ids) // 2 : -1]
            prompt, completion = (" ".join(f"w{each}" for each in half) for half in halves)
            print(json.dumps({"prompt": prompt, "completion": completion}), file=file)
    return path


def model_folder(size: str) -> Path:
    folder = FOLDER / size
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_tokenizer(folder, SHAPES[size][0])
        write_weights(folder, size)
        config = dict(zip(FIELDS, SHAPES[size], strict=True), num_key_value_heads=KEY_HEADS, dtype="bfloat16")
        config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 8192}
        config |= {"tie_word_embeddings": size == "1b", "eos_token_id": 0, "bos_token_id": 0}
        config |= {"transformers_version": "5.0.0"}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder: Path, words: int) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = [*MARKS, *(f"w{number}" for number in range(len(MARKS), words))]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(vocabulary)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "pad_token": "<unknown>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))


def write_weights(folder: Path, size: str) -> None:
    """A file for each layer. The matrices are cut from one stock of random numbers, which is quick."""
    import torch
    from safetensors.torch import save_file

    words, hidden, inner, layers, heads = SHAPES[size]
    keys = hidden // heads * KEY_HEADS
    stock = torch.randn(2**24 + 43, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()

    def tensor(shape: tuple[int, ...], number: int) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        count = shape[0] * shape[1]
        return stock.roll(7919 * number).repeat(-(-count // len(stock)))[:count].view(shape)

    layer = {f"self_attn.{name}_proj": (keys if name in "kv" else hidden, hidden) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shards = [{"model.embed_tokens": (words, hidden), "model.norm": (hidden,)}]
    shards += [] if size == "1b" else [{"lm_head": (words, hidden)}]
    shards += [{f"model.layers.{number}.{name}": shape for name, shape in layer.items()} for number in range(layers)]

    def write(number: int) -> dict[str, str]:
        shapes, file = shards[number].items(), f"model-{number:05}.safetensors"
        tensors = {f"{name}.weight": tensor(shape, 10 * number + at) for at, (name, shape) in enumerate(shapes)}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(4) as pool:
        files = {name: file for shard in pool.map(write, range(len(shards))) for name, file in shard.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def run_cold(size: str, fused: bool = True, **settings: object) -> dict:
    """Run the workload with no tokens or kernels cached. Its metrics, with the seconds from start to end."""
    with tempfile.TemporaryDirectory() as scratch:
        caches = dict.fromkeys(("CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), scratch)
        values = {"MODEL": model_folder(size), "DATA": data_file(size), "OUTPUT_DIR": scratch, **caches, **settings}
        began = time.perf_counter()
        environment = os.environ | {name: str(value) for name, value in values.items()}
        command = [sys.executable, *(["train.py"] if fused else ["-c", WITHOUT_TRITON])]
        done = subprocess.run(command, cwd=WORKLOAD, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        samples = json.loads(Path(scratch, "samples.json").read_text())["samples"]
        return json.loads(Path(scratch, "metrics.json").read_text()) | {"seconds": seconds, "samples": len(samples)}
