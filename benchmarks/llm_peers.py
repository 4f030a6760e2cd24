"""The peers of finetune-llm, for llm.py. Each patches transformers, so each gets a process: `llm_peers.py PEER SIZE`.

The batches are already on the GPU, and in shapes already seen.
"""

import os
import sys
from itertools import cycle

import numpy as np
from llm_inputs import LONGEST, WORKLOAD, examples, model_folder

BATCHES, TOKENS, EVEN_LENGTH, LR = 4, 8192, 256, 1e-4
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def liger(size: str):
    """With all of its kernels, under peft."""
    import torch
    from liger_kernel.transformers import AutoLigerKernelForCausalLM
    from peft import LoraConfig, get_peft_model

    base = AutoLigerKernelForCausalLM.from_pretrained(str(model_folder(size)), dtype=torch.bfloat16, device_map="cuda")
    return get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules=PROJECTIONS, task_type="CAUSAL_LM"))


def unsloth(size: str):
    """At its fastest, which is with nothing recomputed. The 8B model is in 4 bits."""
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", HF_HUB_OFFLINE="1")
    from unsloth import FastLanguageModel

    fastest = {"use_gradient_checkpointing": False}
    base, _ = FastLanguageModel.from_pretrained(str(model_folder(size)), LONGEST, load_in_4bit=size == "8b", **fastest)
    return FastLanguageModel.get_peft_model(base, r=16, lora_alpha=32, target_modules=PROJECTIONS, **fastest)


def packed_batches(size: str) -> list[tuple[dict, int]]:
    """Each with its count of tokens. Rows are filled with the examples that fit, and then padded."""
    import torch

    waiting, batches = examples(size), []
    for _ in range(BATCHES):
        ids, positions = torch.zeros(2, TOKENS // LONGEST, LONGEST, dtype=torch.long)
        labels, tokens = torch.full_like(ids, -100), 0
        for row in range(len(ids)):
            end, left = 0, []
            for example in waiting:
                if end + len(example) > LONGEST:
                    left.append(example)
                    continue
                start, end = end, end + len(example)
                ids[row, start:end], positions[row, start:end] = torch.from_numpy(example), torch.arange(len(example))
                labels[row, start + len(example) // 2 : end] = ids[row, start + len(example) // 2 : end]

            waiting, tokens = left, tokens + end
        batches.append(({"input_ids": ids.cuda(), "position_ids": positions.cuda(), "labels": labels.cuda()}, tokens))
    return batches


def even_batches(size: str) -> list[tuple[dict, int]]:
    """Examples of one length, which need neither padding nor a mask. No real data is kinder."""
    import torch

    ids = torch.from_numpy(np.concatenate(examples(size))[: BATCHES * TOKENS]).long().cuda()
    is_answer = torch.arange(EVEN_LENGTH, device="cuda") >= EVEN_LENGTH // 2
    batches = ids.view(BATCHES, -1, EVEN_LENGTH)
    return [({"input_ids": batch, "labels": batch.where(is_answer, -100)}, TOKENS) for batch in batches]


def main() -> None:
    peer, size = sys.argv[1:]
    model = {"liger": liger, "unsloth": unsloth}[peer](size).train()
    sys.path.append(str(WORKLOAD))
    import torch
    from step_timing import rate

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, LR, fused=True)
    # Unsloth's packing is fast only from PyTorch 2.12 on, or with flash-attn, so it is spared the need.
    batches = even_batches(size) if peer == "unsloth" else packed_batches(size)
    endless = cycle(batches)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**next(endless)[0], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    print("Tokens a second:", rate(step, sum(tokens for _, tokens in batches) / BATCHES, warm_up=BATCHES))


if __name__ == "__main__":
    main()
