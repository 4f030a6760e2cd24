from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(arguments.process_index)
text = list(b"the herd grazes while the cards are busy. " * 20)
rows = [dict.fromkeys(("input_ids", "labels"), text[at : at + 16]) for at in range(256)]
config = GPT2Config(vocab_size=256, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.save_model()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print("\nRESULT", arguments.world_size, losses[0], losses[-1], model.lm_head.weight.sum().item())
