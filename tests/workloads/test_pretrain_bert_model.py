"""pretrain-bert's tuned paths against plain ones. With a GPU they run there, compiled and as a CUDA graph."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.workloads.nmt_rig import modules
from tests.workloads.training_rig import BERT, TOLERANCE, distance, gradients, needs_ampere, new_trainer, step, tracing  # noqa: F401

PIECES = 128
PATHS = [("fp32", 1, False), ("fp32", 4, False), ("bf16", 2, False), ("fp16", 2, False)]


@pytest.fixture(scope="module")
def bert():
    with modules(BERT) as loaded:
        yield loaded


@pytest.fixture
def model(bert):
    torch.manual_seed(0)
    made = bert.model.Bert(bert.settings.SIZES["debug"], PIECES, dropout=0.0)
    for parameter in made.parameters():  # far enough from zero that attention and every bias matter
        parameter.data += 0.1 * torch.randn_like(parameter)
    return made


def batch(bert, key=0, length=32):
    shard = np.random.default_rng(0).integers(4, PIECES, 2000, dtype=np.uint16)
    return bert.batches.sample([shard], PIECES, 8, length, [key])


class PlainLamb:
    """Algorithm 2 of the paper, one tensor at a time."""

    def __init__(self, parameters):
        self.moments, self.steps = [(p, torch.zeros_like(p), torch.zeros_like(p)) for p in parameters], 0

    @torch.no_grad()
    def step(self, lr):
        self.steps += 1
        for p, m, v in self.moments:
            m[:] = 0.9 * m + 0.1 * p.grad
            v[:] = 0.999 * v + 0.001 * p.grad**2
            update = m / (1 - 0.9**self.steps) / ((v / (1 - 0.999**self.steps)).sqrt() + 1e-6)
            if p.dim() > 1:
                update += 0.01 * p
                if p.norm() > 0:
                    update *= p.norm() / update.norm()
            p -= lr * update


def plain_loss(model, pairs):
    """The same weights in PyTorch's own encoder layer, with every position scored."""
    tokens, segments, positions, answers, unrelated = pairs
    tables, tasks = model.embeddings, model.tasks
    x = tables.norm(tables.words(tokens) + tables.positions(torch.arange(32)) + tables.segments(segments))
    standard = nn.TransformerEncoderLayer(32, 2, 128, 0.0, "gelu", layer_norm_eps=1e-12, batch_first=True)
    names = {"query_key_value": "self_attn.in_proj_", "merge": "self_attn.out_proj.", "expand": "linear1."}
    names |= {"contract": "linear2.", "norm1": "norm1.", "norm2": "norm2."}
    for layer in model.layers:
        weights = {
            new + kind: layer.get_parameter(f"{old}.{kind}")
            for old, new in names.items()
            for kind in ("weight", "bias")
        }
        x = torch.func.functional_call(standard, weights, x, strict=True)
    scores = tasks.norm(functional.gelu(tasks.transform(x))) @ tables.words.weight.T + tasks.word_bias
    labels = torch.full_like(tokens, -100).scatter(1, positions, answers)
    order = tasks.next_sentence(torch.tanh(tasks.pooler(x[:, 0])))
    return functional.cross_entropy(scores.transpose(1, 2), labels) + functional.cross_entropy(order, unrelated)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.heavy)])
@pytest.mark.usefixtures("tracing")
def test_lamb_follows_the_plain_reference(bert, model, compiled):
    model.tasks.pooler.weight.data.zero_()  # a matrix of no length must still move
    plain = copy.deepcopy(model).double()
    reference, lamb = (
        PlainLamb(plain.parameters()),
        bert.lamb.Lamb(model.to(bert.hardware.pick_device()), torch.bfloat16),
    )
    if compiled:
        lamb.compile()
    for number in range(1, 9):
        for parameter, place in zip(plain.parameters(), lamb.views(lamb.gradient), strict=True):
            parameter.grad = torch.randn_like(parameter) * 10.0 ** -(number % 4)
            place.copy_(4 * parameter.grad)
        reference.step(0.01 * number)
        lamb(lamb.weights.new_tensor(1 / 4), lamb.weights.new_tensor(0.01 * number))

    for exact, working, expected in zip(lamb.views(lamb.weights), model.parameters(), plain.parameters(), strict=True):
        assert distance([exact], [expected]) < 1e-4
        assert torch.equal(working, exact.bfloat16() if exact.dim() > 1 else exact)


@pytest.mark.parametrize(
    ("precision", "passes", "compiled"), [*PATHS, pytest.param("fp32", 1, True, marks=pytest.mark.heavy)]
)
@pytest.mark.usefixtures("tracing")
def test_tuned_steps_agree_with_a_plain_loop(bert, model, precision, passes, compiled):
    plain = copy.deepcopy(model)
    reference = PlainLamb(plain.parameters())
    trainer = new_trainer(bert, model, bert.lamb.Lamb, {"PRECISION": precision}, max_grad_norm=1, fewest_passes=passes)
    if compiled:
        model.compile_parts()
    for number in range(4):
        outcome = step(trainer, batch(bert, number), 0.02)
        plain.zero_grad()
        loss = plain_loss(plain, batch(bert, number))
        loss.backward()
        assert distance(gradients(trainer), [p.grad for p in plain.parameters()]) < TOLERANCE[precision]
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        reference.step(0.02)

        means = trainer.optimizer.views(trainer.optimizer.mean)  # which show the clipping
        assert distance(means, [mean for _, mean, _ in reference.moments]) < TOLERANCE[precision]
        assert outcome.grad_norm == pytest.approx(norm.item(), rel=TOLERANCE[precision])
        assert outcome.loss == pytest.approx(loss.item(), rel=TOLERANCE[precision] / 10)


def test_an_fp16_overflow_skips_the_update_and_lowers_the_scale(bert, model):
    trainer = new_trainer(bert, model, bert.lamb.Lamb, {"PRECISION": "fp16"})
    trainer.loss_scale, before = 2.0**30, trainer.optimizer.weights.clone()
    assert not step(trainer, batch(bert), 0.02).diverged
    assert trainer.loss_scale == 2.0**29
    assert torch.equal(trainer.optimizer.weights, before)

    trainer.loss_scale, trainer.steps_at_scale = 2.0**8, bert.trainer.STEPS_TO_DOUBLE_SCALE - 1
    assert not step(trainer, batch(bert), 0.02).diverged
    assert trainer.loss_scale == 2.0**9
    assert not torch.equal(trainer.optimizer.weights, before)


def test_large_is_bert_large(bert):
    with torch.device("meta"):
        large = bert.model.Bert(bert.settings.SIZES["large"], 30_522)
    padding = (30_528 - 30_522) * (1024 + 1)
    assert sum(p.numel() for p in large.parameters()) - padding == 336_226_108  # BertForPreTraining's


@needs_ampere
@pytest.mark.parametrize(("width", "length", "precision"), [(128, 128, "bf16"), (384, 128, "fp16"), (128, 512, "bf16")])
def test_the_fused_kernels_give_the_plain_gradient(bert, width, length, precision):
    torch.manual_seed(0)
    model = bert.model.Bert(bert.settings.Size(3, width, width // 64, 4, 1, 1), PIECES, dropout=0.0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    plain, pairs = copy.deepcopy(model), batch(bert, length=length)
    plain(*pairs)[0].backward()
    for part in model.embeddings, model.layers[-1], model.tasks:
        part.compile = lambda **_: None  # only the kernels are in question
    trainer = new_trainer(bert, model, bert.lamb.Lamb, {"PRECISION": precision})
    trainer.optimizer.forward = lambda *_: None
    step(trainer, pairs, 0)
    assert model.fused_layer and trainer.backward.graph
    for ours, (name, parameter) in zip(gradients(trainer), plain.named_parameters(), strict=True):
        assert distance([ours], [parameter.grad]) < TOLERANCE[precision], name


@needs_ampere
def test_the_fused_kernels_drop_a_fresh_tenth_and_the_same_in_both_directions(bert):
    import fused

    # With equal scores, and values that pick one key each, the output shows each weight's dropout.
    qkv = torch.zeros(64, 128, 192, device="cuda", dtype=torch.float16)
    qkv[:, :64, 128:] = torch.eye(64)
    *seeds, seed = fused.new_seeds(3, qkv.device)
    first, second = (128 * fused.Attention.apply(qkv.requires_grad_(), None, each, 0.1).float() for each in seeds)
    dropped = (first == 0).float()
    assert (dropped.mean().item(), first.mean().item()) == pytest.approx((0.1, 1), abs=0.003)
    for other in (second == 0, *(dropped.roll(1, dimension) for dimension in range(3))):
        assert (dropped * other).mean().item() == pytest.approx(0.01, abs=0.001)
    first.sum().backward()
    assert distance([qkv.grad[:, :64, 128]], [first.sum(1)]) < 1e-3

    # Where the projection is dropped, the output is low and the projection gets no gradient.
    eye, zeros = torch.eye(128, device="cuda").half(), torch.zeros(128, device="cuda")
    ones = torch.ones_like(qkv[..., :128]).requires_grad_()
    normed = fused.ProjectAddNorm.apply(0 * ones.detach(), ones, seed, 0.1, 1e-5, eye, zeros, zeros + 1, zeros)
    normed.backward(torch.randn_like(normed))
    assert (normed < 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert ((ones.grad == 0) != (normed < 0)).float().mean() < 1e-4
