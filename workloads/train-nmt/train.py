"""Train a translator: `python train.py`, or `torchrun train.py` on every node.

Start reading here: data, model, loop, results. workload.yaml lists the settings.
"""

import hashlib
import json
import math
import resource
import signal
import threading
import time
from dataclasses import asdict

import checkpoint
import numpy as np
import torch
from batches import Batch, Place, training_batches
from corpus import open_corpus
from evaluate import Score, evaluate
from files import whole_file
from journal import Iteration, Journal, KernelProfile
from learner import Learner
from model import Transformer
from settings import FORMAT, Settings, UserError, read_settings, run
from team import Team, pick_precision
from tokens import PAD, Vocabulary, encode_corpus, learn_vocabulary

EXAMPLES = 3


class Training:
    def __init__(self, settings: Settings, team: Team) -> None:
        self.settings, self.team = settings, team
        self.stop = threading.Event()

        # Data. Every node has the text; the checkpoint and the vocabulary come from rank 0.
        self.corpus = corpus = open_corpus(settings)
        if len(set(team.gather(corpus.fingerprint))) > 1:
            raise UserError("The nodes hold different training text. Upload it with: --input DATA=FOLDER")
        self.recipe = recipe = settings.recipe(team.on_gpus, corpus.train_pairs)
        path = settings.output / checkpoint.NAME
        raw = team.from_leader(lambda: checkpoint.read(path))
        saved = None if raw is None else checkpoint.resumable(raw, path, corpus, recipe)
        self.vocabulary = Vocabulary(
            saved["vocabulary"]
            if saved
            else team.from_leader(lambda: learn_vocabulary(corpus, recipe.vocab_size, settings.cache))
        )
        self.data = encode_corpus(corpus, self.vocabulary, recipe.max_length, settings.cache)
        team.say(
            f"Training on {len(self.data):,} {'-'.join(settings.languages)} pairs "
            f"({corpus.train_pairs - len(self.data):,} left out for having over {recipe.max_length} pieces)"
        )

        # Model.
        torch.manual_seed(settings.seed)
        self.model = Transformer(recipe, len(self.vocabulary)).to(team.device)
        self.step, self.seconds, self.tokens, self.place, state = 0, 0.0, 0, Place(), None
        if saved:
            self.model.load_state_dict(saved["weights"])
            progress = saved["progress"]
            self.step, self.seconds, self.tokens = progress["step"], progress["seconds"], progress["tokens"]
            places, state = progress["places"], progress["learner"]
            self.place = Place(*places[team.rank]) if len(places) == team.world else Place(places[0][0])
            team.say(f"Resuming from step {self.step:,}")
        precision = pick_precision(settings.precision, team.hardware)
        team.sum(0)  # a slow encoder is waited for here, not under the shorter time-out for gradients
        self.learner = Learner(self.model, recipe, team, precision, settings.compile, state)
        team.say(
            f"Model {recipe.size}: {sum(p.numel() for p in self.model.parameters()):,} parameters, "
            f"{precision}, {team.world} x {team.hardware[0].name}" + f" over {team.backend}" * (team.world > 1)
        )
        self.journal = Journal(settings.output, team, self.step)

    @property
    def done(self) -> float:
        """From 0 to 1, by the limit that will be reached first."""
        return max(self.step / self.recipe.steps, self.seconds / (60 * self.settings.minutes))

    def train(self) -> None:
        """Until a limit is reached or any process is asked to stop."""
        settings, team, recipe = self.settings, self.team, self.recipe
        batches = training_batches(
            self.data, recipe.rows, recipe.max_length, settings.seed, team.rank, team.world, self.place
        )
        batch, next_place = next(batches)
        kernels = settings.output / f"kernels-rank{team.rank}.csv"
        profile = KernelProfile(kernels, team.device.type == "cuda") if settings.profile else None
        origin, saved_at, last = time.perf_counter() - self.seconds, self.seconds, self.done >= 1

        while not last:
            began = time.perf_counter()
            lr = recipe.learning_rate(self.step, self.done)
            seed_dropout(team.device, settings.seed, team.rank, self.step)
            self.learner.start_step(batch, lr)
            my_tokens, self.place = np.count_nonzero(Batch(*batch).labels.numpy() != PAD), next_place
            batch, next_place = next(batches)
            outcome = self.learner.finish_step()

            # One small message settles the loss, the clock and whether to stop, so that all decide alike.
            stepped = time.perf_counter()
            loss, tokens, self.seconds, stopping = team.sum(
                outcome.loss, int(my_tokens), stepped - origin if team.leads else 0, self.stop.is_set()
            )
            ended = time.perf_counter()
            self.step, self.tokens = self.step + 1, self.tokens + int(tokens)
            if not math.isfinite(loss):
                raise UserError(f"The loss is {loss} at step {self.step:,}. Lower LR (now {recipe.lr}).")

            iteration = Iteration(
                step=self.step,
                seconds=ended - began,
                data_wait=outcome.data_wait,
                comm_wait=outcome.comm_wait + ended - stepped,
                tokens=int(tokens),
                loss=loss / tokens,
                lr=lr,
                grad_norm=outcome.grad_norm,
                loss_scale=outcome.loss_scale,
            )
            self.journal.iteration(iteration, self.done)
            last = self.done >= 1 or bool(stopping)
            if profile:
                profile.after_step(last)
            if last or self.seconds - saved_at >= 60 * settings.save_minutes:
                self.save_checkpoint()
                saved_at = self.seconds
            if self.step % recipe.eval_steps == 0 and not last:
                self.validate()

    def score(self, split: str, beam: int) -> Score | None:
        pairs, language = list(self.corpus.pairs(split)), self.settings.languages[1]
        return evaluate(self.learner, self.vocabulary, pairs, language, beam, self.stop.is_set)

    def validate(self) -> Score | None:
        if score := self.score("val", beam=1):
            self.journal.validation(self.step, score.loss, score.bleu)
        return score

    def snapshot(self) -> checkpoint.Saved:
        return checkpoint.Saved(
            version=FORMAT,
            recipe=asdict(self.recipe),
            vocabulary=self.vocabulary.model,
            weights=self.model.state_dict(),
        )

    def save_checkpoint(self) -> None:
        saved = self.snapshot()
        saved["progress"] = checkpoint.Progress(
            corpus=self.corpus.fingerprint,
            learner=self.learner.state(),
            places=self.team.gather((self.place.cursor, self.place.waiting)),
            step=self.step,
            seconds=self.seconds,
            tokens=self.tokens,
        )
        if self.team.leads:
            checkpoint.save(saved, self.settings.output / checkpoint.NAME)

    def write_results(self, validation: Score, test: Score) -> None:
        team, output = self.team, self.settings.output
        weights = torch.nn.utils.parameters_to_vector(self.model.parameters()).numpy(force=True)
        metrics = {
            "version": FORMAT,
            "test_bleu": round(test.bleu, 2),
            "test_loss": round(test.loss, 4),
            "val_bleu": round(validation.bleu, 2),
            "val_loss": round(validation.loss, 4),
            "bleu_signature": test.signature,
            "beam": self.settings.beam,
            "languages": "-".join(self.settings.languages),
            "train_pairs": len(self.data),
            "steps": self.step,
            "train_seconds": round(self.seconds, 1),
            "tokens_per_s": round(self.tokens / self.seconds),
            "parameters": len(weights),
            "device": team.hardware[0].name,
            "processes": team.world,
            "precision": self.learner.precision,
            "compiled": self.learner.compiled,
            "passes": self.learner.passes,
            "peak_host_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
            "peak_gpu_mib": torch.cuda.max_memory_reserved() // 2**20 if team.on_gpus else None,
            "recipe": asdict(self.recipe),
            # One for each rank. They are equal when all trained one model.
            "weights_sha256": team.gather(hashlib.sha256(weights.data).hexdigest()),
        }
        if team.leads:
            checkpoint.save(self.snapshot(), output / "model.pt")
            with whole_file(output / "hypotheses.txt") as file:
                file.writelines(f"{line}\n".encode() for line in test.hypotheses)
            examples = zip(self.corpus.pairs("test"), test.hypotheses[:EXAMPLES], strict=False)
            for (source, reference), hypothesis in examples:
                team.say(f"\n  source:    {source}\n  model:     {hypothesis}\n  reference: {reference}")
        if team.leads_node:
            with whole_file(output / "metrics.json") as file:
                file.write(json.dumps(metrics, indent=2).encode() + b"\n")
        team.say(f"\nTest sacreBLEU {test.bleu:.1f} after {self.step:,} steps, {self.seconds / 60:.1f} minutes")


def seed_dropout(device: torch.device, *key: int) -> None:
    """Dropout depends on the seed, the rank and the step alone, so a resumed run repeats an unbroken one."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def main() -> None:
    settings, team = read_settings(), Team()
    torch.set_flush_denormal(True)  # they slow a CPU down many times over
    training = Training(settings, team)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: training.stop.set())

    training.train()
    validation = training.validate() if training.done >= 1 else None
    test = training.score("test", settings.beam) if validation else None
    training.journal.close()
    if validation and test:
        training.write_results(validation, test)
    else:
        team.say(f"Stopped and saved at step {training.step:,}. To go on: fab resume, or by hand the same command.")
    team.leave(0 if test else 128 + signal.SIGTERM)


if __name__ == "__main__":
    run(main)
