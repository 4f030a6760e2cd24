"""For finetune-llm: a model that learns in seconds, with a tokenizer and a chat template."""

import hashlib
import json
import random
import re
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from urllib.parse import unquote

import torch
from huggingface_hub import constants
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.workloads.training_rig import small_llama

PUBLIC_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black"}
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
WIDE = {**SHAPE, "intermediate_size": 64, "num_key_value_heads": 1, "pad_token_id": 0}
GPT2 = {**SHAPE, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def architecture(kind, **shape):
    return lambda size: AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, vocab_size=size, **shape))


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


def answer(model, tokenizer, prompt):
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(**chat, do_sample=False, max_new_tokens=40)[0, chat["input_ids"].size(1) :]
    return tokenizer.decode(written, skip_special_tokens=True)


@contextmanager
def hub(monkeypatch, data_sets=None):
    """A stand-in for the Hugging Face Hub. `data_sets` has a card and files for each name. The rest is withheld."""
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            about = re.fullmatch(r"/api/datasets/([^?]+).*", self.path)
            file = re.fullmatch(r"/datasets/(.+)/resolve/\w+/(.+)", unquote(self.path))
            name = (about or file or [None, None])[1]
            if name not in (data_sets or {}):
                self.send_response(401)
                self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
                self.end_headers()
                return b""
            card, files = data_sets[name]
            siblings = [{"rfilename": path, "size": len(content)} for path, content in files.items()]
            description = {"id": name, "sha": "a" * 40, "cardData": card, "siblings": siblings}
            body = files[file[2]] if file else json.dumps(description).encode()
            fetched.extend([file[2]] if file else [])
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), Handler) as server, tempfile.TemporaryDirectory() as cache:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        try:
            yield fetched
        finally:
            server.shutdown()


def learnt(llm, tokenizer, *rows, limit=None, counts=None):
    """Each example, with brackets around the runs of tokens that have a loss."""
    examples = [llm.examples.parse(f"Line {number}", row) for number, row in enumerate(rows, start=1)]
    limit, counts = limit or llm.tokens.Limit(10**6), Counter() if counts is None else counts
    tokens, texts = llm.tokens.encode(examples, tokenizer, limit, counts), []
    for ids, is_answer in map(tokens.__getitem__, range(len(tokens))):
        ends = [0, *(at for at in range(1, len(ids)) if is_answer[at] != is_answer[at - 1]), len(ids)]
        runs = [tokenizer.decode(ids[start:end].tolist()) for start, end in pairwise(ends)]
        texts.append("".join(f"[{run}]" if number % 2 else run for number, run in enumerate(runs)))
    return texts


def loss_one_at_a_time(model, tokens, indices):
    """With transformers' own loss."""
    total = 0
    for ids, is_answer in map(tokens.__getitem__, indices):
        ids, is_answer = torch.tensor(ids[None], device=model.device).long(), torch.tensor(is_answer[None])
        total += model(input_ids=ids, labels=ids.where(is_answer.to(ids.device), -100)).loss * int(is_answer.sum())
    return total


def questions(count=100, first=0):
    things = random.Random(0).choices(list(COLOURS), k=count)
    return [
        {"prompt": f"{number:04}. What colour is the {thing}?", "completion": COLOURS[thing]}
        for number, thing in enumerate(things, start=first)
    ]
