"""train-nmt's tuned paths against plain ones: packing, the loss, the search, compiling and precision."""

import copy
import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.workloads.nmt_rig import Nodes, modules, write_numbers
from tests.workloads.training_rig import distance, gradients, new_trainer, step

VOCABULARY = 48
GIB = 2**30
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def nmt():
    with modules() as loaded:
        yield loaded


@pytest.fixture
def recipe(nmt):
    return replace(nmt.settings.RECIPES["debug"], layers=2, dropout=0.0, batch_tokens=320)


@pytest.fixture
def pairs(nmt):
    chance = np.random.default_rng(0)
    lengths = chance.integers(1, 20, (200, 2))
    return [[[*chance.integers(4, VOCABULARY, n).tolist(), nmt.tokens.END] for n in both] for both in lengths]


@pytest.fixture
def tokens(nmt, pairs, tmp_path):
    sides = [side for pair in pairs for side in pair]
    np.concatenate(sides).astype(np.uint16).tofile(tmp_path / "pieces")
    np.array([len(side) for side in sides], np.uint16).tofile(tmp_path / "lengths")
    return nmt.tokens.Tokens(tmp_path)


def new_model(nmt, recipe, vocabulary=VOCABULARY):
    torch.manual_seed(0)
    return nmt.model.Transformer(recipe, vocabulary)


def plain_loss(nmt, model, pairs):
    """One sentence at a time, with PyTorch's own cross-entropy."""
    total = 0
    for source, target in pairs:
        batch = nmt.batches.unpacked([source], [target])
        logits = model.decode(batch)[0] @ model.embedding.weight.T
        total += functional.cross_entropy(logits, batch.labels[0], label_smoothing=0.1, reduction="sum")
    return total


def gradient(model):
    return [parameter.grad for parameter in model.parameters()]


def sentences(nmt, stacked):
    batch = nmt.batches.Batch(*stacked.unbind(1))
    for number in range(1, int(batch.source_sentence.max()) + 1):
        source, target = (
            batch.source[batch.source_sentence == number],
            batch.labels[batch.target_sentence == number],
        )
        yield tuple(source.tolist()), tuple(target.tolist())


@given(st.lists(st.tuples(st.integers(1, 16), st.integers(1, 16)), min_size=1, max_size=30), st.integers(1, 5))
def test_packed_sentences_never_overlap_or_overflow(nmt, lengths, rows):
    row_of, columns = nmt.batches.pack(np.array(lengths), rows, 16)
    used = np.zeros((2, rows, 32), int)
    for row, starts, both in zip(row_of, columns, lengths, strict=True):
        for side in (0, 1) if row >= 0 else ():
            used[side, row, starts[side] : starts[side] + both[side]] += 1
    assert used.max() == 1
    assert not used[..., 16:].any()


def test_ranks_share_each_epoch_and_lose_no_pair(nmt, tokens, pairs):
    seen = Counter()
    for rank in range(2):
        for batch, place in nmt.batches.training_batches(tokens, 4, 64, 1, rank, 2, nmt.batches.Place()):
            seen.update(sentences(nmt, batch))
            if place.cursor >= 3 * len(pairs):
                break
        seen.update(tuple(map(tuple, pairs[index])) for index in place.waiting)
    assert set(seen) == {tuple(map(tuple, pair)) for pair in pairs}
    assert set(seen.values()) <= {3, 4}


@pytest.mark.parametrize(
    ("precision", "passes", "compiled", "tolerance"),
    [
        ("fp32", 1, False, 1e-4),
        ("fp32", 5, False, 1e-4),
        ("fp16", 1, False, 3e-2),
        ("bf16", 1, False, 1e-1),
        pytest.param("fp16", 5, True, 3e-2, marks=needs_gpu),
        pytest.param("bf16", 1, True, 1e-1, marks=needs_gpu),
    ],
)
def test_a_tuned_step_has_the_plain_loss_and_gradient(
    nmt, recipe, tokens, pairs, precision, passes, compiled, tolerance
):
    values = {"PRECISION": precision, "COMPILE": int(compiled)}
    trainer = new_trainer(nmt, new_model(nmt, recipe), nmt.model.OPTIMIZER, values, fewest_passes=passes)
    for chosen in range(15), range(15, 30):  # a replayed graph must not keep the first batch's gradient
        batch, left_over = nmt.batches.assemble(tokens, chosen, recipe.rows, recipe.max_length)
        outcome = step(trainer, [batch], lr=0)
    plain = new_model(nmt, recipe)
    loss = plain_loss(nmt, plain, pairs[15:30]) / recipe.batch_tokens
    loss.backward()
    assert not left_over
    assert (trainer.passes, trainer.backward.graph is not None) == (passes, compiled)
    assert outcome.loss == pytest.approx(loss.item(), rel=tolerance / 10)
    assert distance(gradients(trainer), gradient(plain)) < tolerance
    assert (outcome.loss_scale > 1) == (precision == "fp16")


def test_the_flat_adamw_follows_pytorchs(nmt, recipe):
    model = new_model(nmt, recipe)
    plain, flat = copy.deepcopy(model), nmt.model.OPTIMIZER(model, torch.float32)
    start = copy.deepcopy(list(plain.parameters()))
    groups = [{"params": [p], "weight_decay": 0.05 * (p.dim() > 1)} for p in plain.parameters()]
    reference = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.98))
    for _ in range(5):
        for parameter, place in zip(plain.parameters(), flat.views(flat.gradient), strict=True):
            parameter.grad = torch.randn_like(parameter)
            place.copy_(4 * parameter.grad)
        reference.step()
        flat(torch.tensor(1 / 4), torch.tensor(0.01))
    assert distance(*(map(torch.sub, each.parameters(), start) for each in (model, plain))) < 1e-4


def test_r_drop_adds_the_divergence_between_two_passes(nmt, recipe, tokens):
    model = new_model(nmt, replace(recipe, dropout=0.3, rdrop=5))
    packed = nmt.batches.assemble(tokens, range(15), recipe.rows, recipe.max_length)[0]
    torch.manual_seed(1)
    loss = model.batch_loss(packed)
    torch.manual_seed(1)
    batch = nmt.batches.Batch(*torch.cat([packed, packed]).unbind(1))
    real = batch.labels != nmt.tokens.PAD
    logits = (model.decode(batch) @ model.embedding.weight.T)[real]
    one, other = logits.log_softmax(-1).chunk(2)
    both_ways = [functional.kl_div(*two, reduction="sum", log_target=True) for two in ((one, other), (other, one))]
    entropy = functional.cross_entropy(logits, batch.labels[real].long(), label_smoothing=0.1, reduction="sum")
    assert sum(both_ways) > entropy / 100
    assert loss.item() == pytest.approx((entropy + 5 * sum(both_ways) / 2).item() / real.numel(), rel=1e-4)


def test_the_loss_that_is_compiled_equals_the_chunked_one(nmt, recipe, tokens):
    batch = nmt.batches.Batch(*nmt.batches.assemble(tokens, range(15), recipe.rows, recipe.max_length)[0].unbind(1))
    chunked, traced = new_model(nmt, recipe), new_model(nmt, recipe)
    traced.loss.compile(backend="eager", fullgraph=True)
    losses = [model(batch) for model in (chunked, traced)]
    sum(losses).backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=1e-5)
    assert distance(gradient(traced), gradient(chunked)) < 1e-4


def test_dropout_drops_its_share_and_keeps_the_mean(nmt):
    torch.manual_seed(0)
    kept = nmt.model.Dropout(0.3)(torch.ones(400, 256))
    assert (kept == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert kept.mean() == pytest.approx(1, abs=0.01)


@torch.no_grad()
def test_a_wide_beam_finds_what_trying_everything_finds(nmt, recipe):
    model, end = new_model(nmt, recipe, vocabulary=7).eval(), nmt.tokens.END
    sources, limits = [[4, 5, 6, 4, end], [6, end], [5, 5, end]], [3, 2, 3]

    def score(source, target):
        logits = model.decode(nmt.batches.unpacked([source], [target]))[0] @ model.embedding.weight.T
        return -functional.cross_entropy(logits, torch.tensor(target))

    expected = []
    for source, limit in zip(sources, limits, strict=True):
        spelt = [list(words) for n in range(limit + 1) for words in itertools.product((4, 5, 6), repeat=n)]
        expected.append(max(spelt, key=lambda words: score(source, [*words, end][:limit])))
    found = nmt.translate.beam_search(model, nmt.batches.padded(sources), torch.tensor(limits), beam=40)
    assert found == expected


def test_the_base_recipe_warms_up_for_8000_steps_and_ends_at_zero(nmt):
    base = nmt.settings.RECIPES["base"]
    rates = [base.learning_rate(step, step / base.steps) for step in (3_999, 7_999, 30_000, 50_000)]
    assert rates == pytest.approx([base.lr / 2, base.lr, base.lr / 2, 0])


def test_a_short_time_limit_shortens_the_warm_up(nmt):
    base = nmt.settings.RECIPES["base"]
    assert base.learning_rate(step=50, done=0.2) == pytest.approx(base.lr)


@needs_gpu
@pytest.mark.parametrize(("gib", "precision"), [(14, "fp16"), (22, "bf16")])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_base_batch_fits_a_small_card(nmt, tokens, gib, precision, compiled):
    """14 and 22 GiB are what PyTorch gets of a T4 and of an A10G."""
    base = nmt.settings.RECIPES["base"]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(gib * GIB / torch.cuda.mem_get_info()[1])
    try:
        values = {"PRECISION": precision, "COMPILE": int(compiled)}
        trainer = new_trainer(nmt, new_model(nmt, base, base.vocab_size), nmt.model.OPTIMIZER, values)
        batch, _ = nmt.batches.assemble(tokens, range(len(tokens)), base.rows, base.max_length)
        losses = [step(trainer, [batch], lr=1e-4).loss for _ in range(5)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    print(f"{trainer.passes} passes, {torch.cuda.max_memory_reserved() / GIB:.1f} GiB reserved")
    assert losses[-1] < losses[0]


@needs_gpu
@pytest.mark.parametrize(("count", "precision"), [(1, "fp16"), (2, "bf16")])
def test_compiled_training_on_a_gpu_learns(tmp_path, count, precision):
    with Nodes(tmp_path, count, DATA=write_numbers(tmp_path / "text"), CUDA_VISIBLE_DEVICES=0) as nodes:
        metrics = nodes.finish(PRECISION=precision, STEPS=300, COMPILE=1)
    assert metrics["compiled"] and metrics["cuda_graph"]
    assert metrics["test_bleu"] > 80
    assert len(set(metrics["weights_sha256"])) == 1
