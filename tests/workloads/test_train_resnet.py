"""train-resnet as users run it, and its tuned path against a plain one (on a GPU, where there is one)."""

import copy
from functools import partial

import pytest
import torch
import yaml
from torch.nn import functional

from tests.workloads.nmt_rig import modules, served
from tests.workloads.training_rig import (
    COLOURS,
    RESNET,
    TOLERANCE,
    Nodes,
    curves,
    distance,
    gradients,
    idx_files,
    iterations,
    needs_ampere,
    new_trainer,
    settings,
    step,
    tracing,  # noqa: F401
    train,
    train_with_a_break,
    write_photos,
)


@pytest.fixture(scope="module")
def resnet():
    with modules(RESNET) as loaded:
        yield loaded


@pytest.mark.heavy
def test_two_nodes_train_one_model_and_save_on_sigterm_though_it_reaches_the_loaders(tmp_path):
    with Nodes(RESNET, tmp_path, DATA=write_photos(tmp_path / "my photos"), WORKERS=1) as nodes:
        saved = nodes.interrupt()
        metrics = nodes.finish(STEPS=saved + 40)

    assert f"Resuming from step {saved}" in nodes.log(1)
    assert (metrics["processes"], metrics["train_images"], metrics["val_examples"]) == (2, 30, 6)
    assert metrics["val_accuracy"] == 1
    assert metrics["weights_norm"] == nodes.metrics(1)["weights_norm"]
    assert {"accuracy/eval", "rate/images_per_s", "time/data_wait"} < curves(nodes.output(0))
    assert [(row["step"], row["images"]) for row in iterations(nodes.output(1))] == [
        (step + 1, 32) for step in range(saved + 40)
    ]


def test_a_resumed_run_repeats_an_unbroken_one_and_its_model_classifies(resnet, tmp_path):
    values = {"DATA": write_photos(tmp_path / "photos"), "STEPS": 30}
    train(resnet, tmp_path / "whole", **values)
    train_with_a_break(resnet, tmp_path / "broken", after=7, **values)

    whole, broken = (torch.load(tmp_path / name / "model.pt") for name in ("whole", "broken"))
    assert distance(broken["weights"].values(), whole["weights"].values()) <= 1e-2 * torch.cuda.is_available()
    model = resnet.model.ResNet(resnet.settings.SIZES[whole["size"]], len(whole["classes"]), whole["image_size"])
    model.load_state_dict(whole["weights"])
    pixels = torch.tensor(list(COLOURS.values()), dtype=torch.uint8)[:, None, None].expand(-1, 32, 32, -1)
    assert [whole["classes"][best] for best in model.eval().scores(pixels).argmax(1)] == list(COLOURS)


def test_by_default_it_downloads_fashion_mnist_and_picks_a_size_for_the_hardware(resnet, tmp_path):
    with served(idx_files()) as url:
        metrics = train(resnet, tmp_path / "out", DATA_MIRROR=url, SIZE="", STEPS=2, BATCH=8)
    assert metrics["size"] == ("resnet18" if torch.cuda.is_available() else "tiny")
    assert (metrics["image_size"], metrics["val_examples"]) == (28, 60)


def plain_scores(model, pixels):
    """Channels first, normalised as torchvision's transforms do."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x = (pixels.permute(0, 3, 1, 2).contiguous() / 255 - mean) / deviation
    x = functional.max_pool2d(model.bn1(model.conv1(x)).relu(), 3, 2, 1)
    for block in (*model.layer1, *model.layer2):
        change = block.bn2(block.conv2(block.bn1(block.conv1(x)).relu())).relu()
        x = (block.bn3(block.conv3(change)) + block.downsample(x)).relu()
    return model.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


@pytest.mark.parametrize(
    ("precision", "passes", "compiled"),
    [
        ("fp32", 2, False),
        ("bf16", 1, False),
        ("fp16", 1, False),
        pytest.param("fp32", 1, True, marks=pytest.mark.heavy),
    ],
)
@pytest.mark.usefixtures("tracing")
def test_tuned_steps_agree_with_a_plain_loop(resnet, precision, passes, compiled, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    model = resnet.model.ResNet(resnet.settings.Size((1, 1), 4, True, 66, 4, 1), classes=5, side=66)
    for block in model.blocks:
        block.bn3.weight.data += 0.3
    plain = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    groups = [
        {"params": [p for p in plain.parameters() if (p.dim() > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    reference = torch.optim.SGD(groups, lr=0.02, momentum=0.9, nesterov=True)
    sgd = partial(resnet.sgd.Sgd, weight_decay=0.1)
    trainer = new_trainer(resnet, model, sgd, {"PRECISION": precision}, fewest_passes=passes)
    if compiled:
        model.compile_parts()
        trainer.optimizer.compile()
    start = copy.deepcopy(plain.state_dict())

    for _ in range(3):
        pixels, labels = torch.randint(256, (4, 66, 66, 3), dtype=torch.uint8), torch.randint(5, (4,))
        step(trainer, (pixels, labels), 0.02)
        reference.zero_grad()
        for part, answers in zip(pixels.chunk(passes), labels.chunk(passes), strict=True):
            (functional.cross_entropy(plain_scores(plain, part), answers, label_smoothing=0.1) / passes).backward()
        reference.step()

    ours, theirs = trainer.exact_weights(), plain.state_dict()
    for names in (dict(plain.named_parameters()), [name for name in start if "running" in name]):
        changes = ([state[name] - start[name] for name in names] for state in (ours, theirs))
        assert distance(*changes) < TOLERANCE[precision]


@pytest.mark.parametrize(("size", "parameters"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
def test_sizes_have_torchvisions_number_of_parameters(resnet, size, parameters):
    with torch.device("meta"):
        model = resnet.model.ResNet(resnet.settings.SIZES[size], 1000, 224)
    assert sum(p.numel() for p in model.parameters()) == parameters


def test_by_hand_it_has_the_defaults_of_workload_yaml(resnet):
    listed = yaml.safe_load((RESNET / "workload.yaml").read_text())["vars"]
    assert vars(settings(resnet, **listed)) == vars(settings(resnet))


@needs_ampere
@pytest.mark.parametrize(("bottleneck", "width", "precision"), [(True, 32, "fp16"), (False, 8, "bf16")])
def test_the_fused_kernels_give_the_plain_gradient_and_statistics(resnet, bottleneck, width, precision):
    torch.manual_seed(0)
    model = resnet.model.ResNet(resnet.settings.Size((2, 1), width, bottleneck, 67, 16, 1), classes=5, side=67)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.dim() == 1)
    plain, batch = (
        copy.deepcopy(model),
        (torch.randint(256, (16, 67, 67, 3), dtype=torch.uint8), torch.randint(5, [16])),
    )
    plain(*batch)[0].backward()
    trainer = new_trainer(resnet, model, partial(resnet.sgd.Sgd, weight_decay=0), {"PRECISION": precision})
    step(trainer, batch, 0)
    assert model.fused_blocks and trainer.backward.graph
    assert distance(gradients(trainer), [parameter.grad for parameter in plain.parameters()]) < TOLERANCE[precision]
    for ours, (name, buffer) in zip(model.buffers(), plain.named_buffers(), strict=True):
        assert distance([ours], [buffer]) < TOLERANCE[precision] / 5, name


@pytest.mark.parametrize("side", [66, 67])
def test_the_folded_first_convolution_is_the_plain_one(resnet, side):
    model = resnet.model.ResNet(resnet.settings.SIZES["debug"], 5, side)
    pixels = torch.randint(256, (2, side, side, 3), dtype=torch.uint8)
    x = model.conv1(((pixels - model.mean) / model.deviation).permute(0, 3, 1, 2))
    assert distance([model.stem(pixels)], [functional.max_pool2d(model.bn1(x).relu(), 3, 2, 1)]) < 1e-5
