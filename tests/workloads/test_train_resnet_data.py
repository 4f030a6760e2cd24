"""From a download or a folder of images to augmented batches."""

import io
import multiprocessing
import os
import shutil
import signal
import tarfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.workloads.nmt_rig import modules, served
from tests.workloads.training_rig import COLOURS, RESNET, idx_files, settings, write_photos


@pytest.fixture(scope="module")
def resnet():
    with modules(RESNET) as loaded:
        yield loaded


@pytest.fixture
def open_dataset(resnet, tmp_path):
    return lambda data, **more: resnet.dataset.open_dataset(
        settings(resnet, DATA=data, CACHE_DIR=tmp_path / "cache", **more)
    )


def test_labels_follow_class_names_though_validation_lacks_a_class(open_dataset, tmp_path):
    for split in ("Train", "val"):
        write_photos(tmp_path / "photos" / split, each=2)
    shutil.rmtree(tmp_path / "photos" / "val" / "green")
    shutil.copytree(tmp_path / "photos" / "val" / "red", tmp_path / "photos" / "Train" / ".ipynb_checkpoints")
    (tmp_path / "photos" / "Train" / "red" / "._00.jpg").write_bytes(b"resource fork")
    data = open_dataset(tmp_path / "photos")
    assert (data.classes, data.train.labels, data.val.labels) == (
        list(COLOURS),
        [0, 0, 1, 1, 2, 2],
        [0, 0, 2, 2],
    )


def test_with_no_validation_folder_a_tenth_of_each_class_is_held_out(open_dataset, tmp_path):
    data = open_dataset(write_photos(tmp_path / "photos", each=20))
    assert data.val.labels == [0, 0, 1, 1, 2, 2]
    assert len({*data.train.names, *data.val.names}) == len(data.train.names) + 6 == 60


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        ("a.jpg b.jpg", "no folders with images.*CLASS/IMAGE"),
        ("cats/a.jpg cats/b.jpg", "only one class, cats"),
        ("cats/a.jpg dogs/a.jpg", "too few images"),
        ("train/cats/a.jpg train/dogs/a.jpg val/a.jpg", "val has no folders"),
        ("train/cats/a.jpg train/dogs/a.jpg val/cat/a.jpg", "val/cat is a class that"),
        ("cats/a.jpg dogs/a.jpg dogs/b.HEIC", "1 of 3 images, such as .*b.HEIC"),
        ("cats/a.jpg dogs/a.jpg b.jpg", "1 of 3 images, such as .*b.jpg"),
        ("train-images-idx3-ubyte.gz", "Could not read"),
        ("", "Use fashion-mnist, imagenette or a folder"),
    ],
)
def test_an_unusable_folder_is_refused_with_the_reason(open_dataset, tmp_path, names, complaint):
    for name in names.split():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).touch()
    with pytest.raises(SystemExit, match=complaint):
        open_dataset(tmp_path / "photos")


def test_images_as_people_save_them_load_alike_and_only_a_trace_may_be_broken(
    resnet, open_dataset, tmp_path, monkeypatch
):
    folder = write_photos(tmp_path / "photos" / "train", each=0)
    write_photos(tmp_path / "photos" / "val", each=1)
    grey = np.repeat(np.linspace(0, 255, 300).astype(np.uint8)[:, None], 400, axis=1)
    image, sideways = Image.fromarray(grey), Image.Exif()
    sideways[0x0112] = 6
    for mode, name in ("L", "grey.JPEG"), ("CMYK", "print.jpg"), ("RGBA", "alpha.png"), ("P", "naïve 1.gif"):
        image.convert(mode).save(folder / "blue" / name)
    image.save(folder / "green" / "really a png.jpg", "PNG")
    (folder / "green" / "broken.jpg").write_bytes((folder / "blue" / "grey.JPEG").read_bytes()[:900])
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "red" / "16 bits.png")
    image.transpose(Image.Transpose.ROTATE_90).save(folder / "red" / "phone.jpg", exif=sideways)

    with pytest.raises(SystemExit, match=r"1 of 8 images .* cannot be read, such as green/broken\.jpg"):
        resnet.pack.pack(open_dataset(folder.parent).train, 32, tmp_path / "cache")
    monkeypatch.setattr(resnet.errors, "TRACE", 0.2)
    photos = resnet.pack.pack(open_dataset(folder.parent).train, 32, tmp_path / "cache")
    pixels, labels = photos.load(range(len(photos.labels)), None)
    assert labels.tolist() == [0, 0, 0, 0, 1, 2, 2]
    assert abs(pixels - np.linspace(19, 236, 32)[:, None, None]).max() < 6


def test_images_are_shrunk_once_and_again_when_one_changes(resnet, open_dataset, tmp_path, capsys):
    files = open_dataset(write_photos(tmp_path / "photos")).train
    first = resnet.pack.pack(files, 32, tmp_path / "cache")
    assert "Shrinking" in capsys.readouterr().out
    assert resnet.pack.pack(files, 32, tmp_path / "cache").path == first.path
    assert not capsys.readouterr().out
    Image.new("RGB", (40, 40)).save(files.root / files.names[0])
    assert resnet.pack.pack(files, 32, tmp_path / "cache").load([0], None)[0].max() == 0


def test_imagenette_is_unpacked_once_and_a_cut_download_is_not_kept(open_dataset, tmp_path):
    for split in ("train", "val"):
        write_photos(tmp_path / "photos" / split, each=2)
    (tmp_path / "photos" / "noisy_imagenette.csv").touch()
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as packed:
        packed.add(tmp_path / "photos", "imagenette2-320")
    files = {"imagenette2-320.tgz": archive.getvalue()[:-6]}
    with served(files) as url:
        with pytest.raises(SystemExit, match=r"Could not download.*DATA_MIRROR"):
            open_dataset("imagenette", DATA_MIRROR=url)
        files["imagenette2-320.tgz"] = archive.getvalue()
        open_dataset("imagenette", DATA_MIRROR=url)
        files.clear()
        data = open_dataset("imagenette", DATA_MIRROR=url)
    assert data.fingerprint == open_dataset(tmp_path / "photos").fingerprint


def test_a_folder_of_idx_files_reads_like_the_download(open_dataset, tmp_path):
    for name, content in idx_files().items():
        (tmp_path / name).write_bytes(content)
    pixels, labels = open_dataset(tmp_path).val.load([4, 2], None)
    assert pixels.shape == (2, 28, 28, 3)
    assert (labels.tolist(), pixels[:, 5, 5, 0].tolist()) == ([1, 2], [140, 220])


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(0, 100))
def test_a_random_crop_lies_inside_the_image_and_is_not_much_stretched(resnet, width, height, seed):
    left, top, right, bottom = resnet.images.choose_box(width, height, np.random.default_rng(seed))
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height
    assert 0.749 < (right - left) / (bottom - top) < 1.334


def test_the_ranks_see_each_image_once_an_epoch_and_once_a_validation(resnet):
    images = resnet.images.Arrays(np.full((50, 28, 28), 9, np.uint8), np.arange(50))
    training = [resnet.loader.Share(images, 4, rank, 3, seed=1) for rank in range(3)]
    seen = torch.cat([share[step][1] for step in range(9) for share in training]).tolist()
    assert sorted(seen[:50]) == sorted(seen[50:100]) == list(range(50))
    assert seen[:50] != seen[50:100]
    assert not torch.equal(training[0][0][0], training[0][1][0])  # equal images, augmented anew

    validation = [resnet.loader.Share(images, 4, rank, 3, seed=None) for rank in range(3)]
    scored = [
        labels for share in validation for _, labels in resnet.loader.batches(share, 0, device=torch.device("cpu"))
    ]
    assert sorted(torch.cat(scored).tolist()) == list(range(50))


@pytest.mark.heavy
def test_a_stuck_loader_is_ended_and_cannot_keep_the_job_alive(resnet):
    images = resnet.images.Arrays(np.zeros((8, 28, 28), np.uint8), np.arange(8))
    others = set(multiprocessing.active_children())
    stream = resnet.loader.batches(resnet.loader.Share(images, 4, 0, 1, seed=1), workers=1, device=torch.device("cpu"))
    next(stream)
    (worker,) = set(multiprocessing.active_children()) - others
    os.kill(worker.pid, signal.SIGSTOP)
    try:
        stream.close()
        worker.join(30)
        assert worker.exitcode == -signal.SIGKILL
    finally:
        worker.kill()


@pytest.mark.parametrize("seed", [None, 1], ids=["validation", "training"])
def test_the_crops_of_a_gpu_are_those_of_pillow(resnet, open_dataset, tmp_path, seed):
    folder = write_photos(tmp_path / "photos")
    for name, size in ("dot", (1, 1)), ("wide", (400, 9)), ("tall", (9, 400)):
        Image.effect_noise(size, 60).save(folder / "red" / f"{name}.png")
    photos = resnet.pack.pack(open_dataset(folder).train, 32, tmp_path / "cache")
    rows = len(photos.labels)
    expected, labels = resnet.loader.Share(photos, rows, 0, 1, seed)[0]
    joined, lengths, boxes, same_labels = resnet.loader.Share(resnet.jpegs.Jpegs(photos, 1), rows, 0, 1, seed)[0]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    decoded = [np.array(Image.open(io.BytesIO(file.numpy()))) for file in joined.split(lengths.tolist())]
    images = [torch.from_numpy(image).permute(2, 0, 1).to(device) for image in decoded]
    pixels = resnet.crops.crop(images, boxes, 32).cpu()
    assert torch.equal(labels, same_labels)
    assert (pixels.int() - expected.int()).abs().max() <= 1
