"""For finetune-llm: a model that learns in seconds, with a tokenizer and a chat template."""

import json
import random

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from tests.workloads.training_rig import small_llama

PUBLIC_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black"}


def new_tokenizer():
    learnt = ByteLevelBPETokenizer()
    text = [f"{answer} What colour is the {thing}?" for thing, answer in COLOURS.items()] * 2
    learnt.train_from_iterator(text, 320, show_progress=False, special_tokens=["<end>", "<user>", "<assistant>"])
    return PreTrainedTokenizerFast(tokenizer_object=learnt._tokenizer, eos_token="<end>", chat_template=TEMPLATE)


def write_model(folder, make=small_llama):
    torch.manual_seed(0)
    tokenizer = new_tokenizer()
    model = make(len(tokenizer))
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def questions(count=100):
    things = random.Random(0).choices(list(COLOURS), k=count)
    return [{"prompt": f"What colour is the {thing}?", "completion": COLOURS[thing]} for thing in things]
