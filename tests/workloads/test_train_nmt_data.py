"""What train-nmt reads: settings, corpora as people save them, downloads and checkpoints."""

import gzip
import hashlib
import io
import re
import tarfile
import unicodedata
from dataclasses import replace

import pytest
import torch
import yaml

from tests.workloads.nmt_rig import WORKLOAD, modules, served, write_numbers
from tests.workloads.training_rig import settings, train

SETTINGS = ("settings.py", "harness/options.py")
ENGLISH = ["A man is fishing.", 'She said "no", twice.', "Good night"]
GERMAN = ["Ein Mann angelt.", "Sie sagte zweimal „nö“.", "Gute Nacht, Jürgen"]
TEXT = "".join(f"{line}\n" for line in GERMAN)


@pytest.fixture(scope="module")
def nmt():
    with modules() as loaded:
        yield loaded


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text").mkdir()
    for split in "train", "val", "test":
        (tmp_path / "text" / f"{split}.en").write_text("\n".join(ENGLISH) + "\n")
        (tmp_path / "text" / f"{split}.de").write_bytes(TEXT.encode())
    return tmp_path / "text"


@pytest.fixture
def open_corpus(nmt, folder, tmp_path):
    defaults = {"DATA": str(folder), "CACHE_DIR": str(tmp_path / "cache")}
    return lambda **given: nmt.corpus.open_corpus(settings(nmt, **defaults | given))


@pytest.fixture
def refused(nmt):
    return lambda message: pytest.raises(nmt.errors.UserError, match=re.escape(message))


def test_workload_yaml_lists_every_setting_with_its_default(nmt):
    listed = yaml.safe_load((WORKLOAD / "workload.yaml").read_text())["vars"]
    assert vars(settings(nmt, **listed)) == vars(settings(nmt))
    read = set(re.findall(r'"([A-Z_]{2,})"', "".join((WORKLOAD / name).read_text() for name in SETTINGS)))
    assert set(listed) == read - {"OUTPUT_DIR", "CACHE_DIR"}


def test_settings_are_read_as_people_type_them(nmt):
    given = settings(nmt, SIZE=" Base ", STEPS="5e4", LR="3e-4", MINUTES=".5", SAVE_MINUTES="inf")
    recipe = given.recipe(on_gpu=False, pairs=10)
    assert (recipe.size, recipe.steps, recipe.lr, given.minutes) == ("base", 50_000, 3e-4, 0.5)


def test_the_size_suits_the_hardware_and_the_corpus(nmt):
    cases = [(False, 4_500_000), (True, 29_000), (True, 4_500_000), (True, 29_000, "small")]
    assert [settings(nmt).recipe(*case).size for case in cases] == ["tiny", "small-rdrop", "base", "small"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("STEPS", "1.5", "STEPS is '1.5'. Set it to a whole number of 1 or more"),
        ("STEPS", "inf", "STEPS is 'inf'"),
        ("MINUTES", "5m", "MINUTES is '5m'. Set it to a number"),
        ("MINUTES", "0", "MINUTES is '0'"),
        ("LR", "nan", "LR is 'nan'"),
        ("DROPOUT", "0,1", "from 0 to 0.9"),
        ("VOCAB_SIZE", "70000", "from 300 to 65535"),
        ("PRECISION", "bfloat16", "Use one of: auto, bf16, fp16, fp32"),
        ("EXCHANGE", "power-sgd", "Did you mean powersgd?"),
        ("EXCHANGE_STEPS", "8", "needs EXCHANGE=accumulate or EXCHANGE=local"),
        ("PROFILE", "yes", "Use one of: 0, 1"),
        ("TARGET_LANG", "en", "both 'en'"),
        ("SOURCE_LANG", "../fr", "with no dot"),
        ("BATCH_TOKENS", "32", "Raise BATCH_TOKENS or lower MAX_LENGTH"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(nmt, refused, name, value, message):
    with refused(message):
        settings(nmt, **{name: value}).recipe(on_gpu=False, pairs=10)


SAVED_AS = {
    "BOM": TEXT.encode("utf-8-sig"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "no final newline": TEXT.strip().encode(),
    "empty lines at the end": f"{TEXT}\n \n".encode(),
    "Ctrl-Z": f"{TEXT}\x1a".encode(),
    "CR inside a line": TEXT.replace("Ein Mann", "Ein\rMann").encode(),
    "U+2028 and U+0085 inside a line": TEXT.replace(" Mann ", "\u2028Mann\x85").encode(),
    "tabs and spaces": TEXT.replace(" ", " \t").replace("\n", " \n").encode(),
    "decomposed accents": unicodedata.normalize("NFD", TEXT).encode(),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in GERMAN),
    "gzip under a plain name": gzip.compress(TEXT.encode("utf-8-sig")),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_reads_like_a_clean_one(open_corpus, folder, form):
    clean = open_corpus().fingerprint
    (folder / "train.de").write_bytes(SAVED_AS[form])
    corpus = open_corpus()
    assert list(corpus.pairs("train")) == list(zip(ENGLISH, GERMAN, strict=True))
    assert corpus.fingerprint == clean


def test_empty_lines_keep_the_files_aligned_and_may_cost_only_a_trace(open_corpus, folder, refused):
    def write(more):
        (folder / "train.en").write_text("a\n\n\nd\ne\n" + "f\n" * more)
        (folder / "train.de").write_text("A\nB\n\nD\n\n" + "F\n" * more)

    write(196)
    corpus = open_corpus()
    assert list(corpus.pairs("train"))[:5] == [("a", "A"), ("", "B"), ("", ""), ("d", "D"), ("e", "")]
    assert corpus.train_pairs == 198
    write(195)
    with refused("2 of 199 sentences"):
        open_corpus()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{TEXT}Noch eins\n".encode(), "test.en has 3 lines but FOLDER/test.de has 4"),
        (b"", "test.en has 3 lines but FOLDER/test.de has 0"),
        (b"\n\n\n", "hold no pair of sentences"),
        (TEXT.encode("cp1252"), "Line 2 of FOLDER/test.de is not UTF-8"),
        (TEXT.encode("utf-16"), "Line 1 of FOLDER/test.de is not UTF-8"),
        (TEXT.encode("utf-16-le"), "Line 1 of FOLDER/test.de is not UTF-8"),
        (TEXT.replace("\n", "\r").encode(), "ends its lines with CR alone"),
        (gzip.compress(TEXT.encode())[:-12], "Could not read FOLDER/test.de"),
    ],
    ids=["longer", "empty", "blank", "Windows-1252", "UTF-16", "UTF-16 with no mark", "CR", "torn gzip"],
)
def test_a_file_that_cannot_be_trusted_is_refused_before_training(open_corpus, folder, refused, content, message):
    open_corpus()
    (folder / "test.de").write_bytes(content)
    with refused(message.replace("FOLDER", str(folder))):
        open_corpus()


def test_a_missing_or_doubled_file_is_named(open_corpus, folder, refused):
    with refused("has no train.fr or train.fr.gz; it holds test.de, test.en"):
        open_corpus(TARGET_LANG="fr")
    with refused("Did you mean multi30k?"):
        open_corpus(DATA="multi30")
    with refused("has en and de only"):
        open_corpus(DATA="wmt16", TARGET_LANG="fr")
    (folder / "val.en.gz").write_bytes(gzip.compress(b"one\n"))
    with refused("has both val.en and val.en.gz"):
        open_corpus()


def test_encoding_keeps_every_character_and_long_pairs(nmt, open_corpus, folder, tmp_path, refused):
    (folder / "train.en").write_text("\n".join([*ENGLISH, "very " * 99]))
    (folder / "train.de").write_bytes(f"{TEXT}sehr".encode())
    corpus = open_corpus()
    vocabulary = nmt.tokens.Vocabulary(nmt.tokens.learn_vocabulary(corpus, 400, tmp_path))
    tokens = nmt.tokens.encode_corpus(corpus, vocabulary, tmp_path)
    debug = nmt.settings.RECIPES["debug"]
    grown = nmt.tokens.long_enough(debug, tokens, 4, settings(nmt))
    assert (grown.max_length, tokens.count_within(grown.max_length)) == (128, 4)
    assert settings(nmt).recipe(False, 4, "debug", 128) == grown, "a resume keeps the length"
    with refused("1 of 4 training pairs have over 64 pieces, and at most 1% may be left out. Raise MAX_LENGTH to 128"):
        nmt.tokens.long_enough(debug, tokens, 4, settings(nmt, MAX_LENGTH=64))
    tokens.keep_within(64)
    ends = zip(tokens.starts[:, 1], tokens.lengths[:, 1], strict=True)
    assert [vocabulary.decode(tokens.pieces[start:][:length].tolist()) for start, length in ends] == GERMAN
    unseen = "½ 你好\uff0c…"
    assert vocabulary.decode(vocabulary.encode([unseen])[0]) == unseen
    with refused("Raise VOCAB_SIZE"):
        nmt.tokens.learn_vocabulary(corpus, 270, tmp_path)
    (folder / "train.en").write_text("\n".join([*ENGLISH, "very " * 2000]))
    with refused("Put one sentence on each line"):
        nmt.tokens.encode_corpus(open_corpus(), vocabulary, tmp_path)


def test_a_download_is_checked_and_then_kept(nmt, open_corpus, folder, refused, monkeypatch):
    files = {name: gzip.compress((folder / name[:-3]).read_bytes()) for name in nmt.download.MULTI30K}
    for name, download in nmt.download.MULTI30K.items():
        monkeypatch.setitem(nmt.download.MULTI30K, name, replace(download, sha256=sha256(files[name])))
    files = {download.name: files[name] for name, download in nmt.download.MULTI30K.items()}
    offered = {}
    with served(offered) as mirror:
        with refused("404"):
            open_corpus(DATA="multi30k", DATA_MIRROR=mirror)
        offered |= files | {"val.de.gz": b"<html>Please log in</html>"}
        with refused("val.de.gz has SHA-256"):
            open_corpus(DATA="multi30k", DATA_MIRROR=mirror)
        offered |= files
        open_corpus(DATA="multi30k", DATA_MIRROR=mirror)
        offered.clear()
        corpus = open_corpus(DATA="multi30k", DATA_MIRROR=mirror, SOURCE_LANG="de", TARGET_LANG="en")
    assert next(corpus.pairs("test")) == (GERMAN[0], ENGLISH[0])


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_wmt16_is_joined_from_its_archives(nmt, open_corpus, monkeypatch):
    offered, archives = {}, {}
    for download, splits in nmt.download.WMT16.items():
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for name in (name for both in splits.values() for name in both):
                text = f'<doc>\n<seg id="1">R&amp;D {name}</seg>\n</doc>' if ".sgm" in name else f"in\r{name}"
                member = tarfile.TarInfo(name)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        offered[download.name] = packed.getvalue()
        archives[replace(download, sha256=sha256(packed.getvalue()))] = splits
    monkeypatch.setattr(nmt.download, "WMT16", archives)
    with served(offered) as mirror:
        corpus = open_corpus(DATA="wmt16", DATA_MIRROR=mirror)
    assert corpus.train_pairs == 3
    assert list(corpus.pairs("train"))[1] == ("in commoncrawl.de-en.en", "in commoncrawl.de-en.de")
    assert list(corpus.pairs("test")) == [
        ("R&D dev/newstest2016-ende-src.en.sgm", "R&D dev/newstest2016-ende-ref.de.sgm")
    ]


def test_a_writer_that_dies_leaves_the_last_whole_file(nmt, tmp_path):
    path = tmp_path / "checkpoint.pt"
    path.write_bytes(b"first")
    with pytest.raises(KeyboardInterrupt), nmt.files.whole_file(path) as file:
        file.write(b"sec")
        file.flush()
        assert path.read_bytes() == b"first"
        raise KeyboardInterrupt
    assert [(found.name, found.read_bytes()) for found in tmp_path.iterdir()] == [(path.name, b"first")]


def test_a_checkpoint_that_does_not_belong_is_refused(nmt, open_corpus, folder, tmp_path, refused):
    corpus, recipe, output = open_corpus(), nmt.settings.RECIPES["debug"], tmp_path / "out"
    train(nmt, output, DATA=folder, STEPS=1, BEAM=1)
    find, path = nmt.resume.find_checkpoint, output / "checkpoint.pt"
    saved = find(output, corpus, replace(recipe, steps=9, lr=1))
    assert saved["progress"]["step"] == 1
    assert all(map(torch.equal, saved["weights"].values(), torch.load(output / "model.pt")["weights"].values()))
    with refused("trained with SIZE debug, not tiny"):
        find(output, corpus, nmt.settings.RECIPES["tiny"])
    with refused("trained with training text"):
        find(output, open_corpus(DATA=str(write_numbers(tmp_path / "other"))), recipe)
    raw = path.read_bytes()
    for content in raw[: len(raw) // 2], b"", b"not a checkpoint":
        path.write_bytes(content)
        with refused("is damaged or is not from this workload. To start afresh"):
            find(output, corpus, recipe)
    path.write_bytes((output / "model.pt").read_bytes())
    with refused("holds no training state"):
        find(output, corpus, recipe)
    torch.save({"version": 3}, path)
    with refused("has format 3"):
        find(output, corpus, recipe)
