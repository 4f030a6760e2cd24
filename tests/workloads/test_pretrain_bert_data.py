"""From a download or a folder of text to masked sentence pairs."""

import io
import zipfile

import numpy as np
import pytest
import sentencepiece
import torch

from tests.workloads.nmt_rig import modules, served
from tests.workloads.training_rig import BERT, prose, settings, write_text


@pytest.fixture(scope="module")
def bert():
    with modules(BERT) as loaded:
        yield loaded


@pytest.fixture
def open_corpus(bert, tmp_path):
    return lambda data, **more: bert.corpus.open_corpus(settings(bert, DATA=data, CACHE_DIR=tmp_path / "cache", **more))


def decoded(corpus, shards):
    return sentencepiece.SentencePieceProcessor(model_proto=corpus.vocabulary).decode(np.concatenate(shards).tolist())


def test_text_is_encoded_once_and_again_when_it_changes(open_corpus, tmp_path, capsys):
    folder = write_text(tmp_path / "text")
    first = open_corpus(folder)
    assert decoded(first, first.train).split() == prose().split()
    assert decoded(first, first.val).split() == prose(seed=1).split()
    assert "encoding" in capsys.readouterr().out

    assert open_corpus(folder).fingerprint == first.fingerprint
    assert not capsys.readouterr().out
    (folder / "more.md").write_text("our ship sees bread .")
    assert open_corpus(folder).fingerprint != first.fingerprint


def test_a_long_corpus_fills_several_shards_and_its_held_out_part_is_not_trained_on(
    bert, open_corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(bert.corpus, "SHARD_TOKENS", 10_000)
    (tmp_path / "book.txt").write_text(prose(5000), encoding="utf-8")
    corpus = open_corpus(tmp_path / "book.txt")
    assert len(corpus.train) == 3
    assert decoded(corpus, [corpus.train[0], *corpus.val, *corpus.train[1:]]).split() == prose(5000).split()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \n\n").strip().encode(),
    ],
    ids=["bom", "crlf", "cr", "blank lines and no final newline"],
)
def test_text_as_people_save_it_reads_like_clean_text(open_corpus, tmp_path, save):
    folder = write_text(tmp_path / "text")
    clean = open_corpus(folder).fingerprint
    (folder / "train.txt").write_bytes(save(prose()))
    (folder / "._train.txt").write_bytes(b"\0\5\x16\7\xff")
    assert open_corpus(folder).fingerprint == clean


@pytest.mark.parametrize(
    ("names", "train", "val"),
    [
        ("wiki.test.raw wiki.train.raw wiki.valid.raw", "wiki.train.raw", "wiki.valid.raw"),
        ("test.txt valid.txt", "test.txt", "valid.txt"),
        ("train/a.TXT val/a.txt notes.pdf", "train/a.TXT", "val/a.txt"),
        ("interval.txt latest.txt values.txt", "interval.txt latest.txt values.txt", ""),
    ],
)
def test_names_decide_what_is_held_out(bert, tmp_path, names, train, val):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert bert.corpus.find_files(tmp_path) == tuple(
        [tmp_path / name for name in each.split()] for each in (train, val)
    )


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "holds no text"),
        (b"\n\n", "no text in"),
        (b"too short", "Add more text"),
        (prose().encode("cp1252"), r"a\.txt is not UTF-8"),
        (prose().encode("utf-16"), r"a\.txt is not UTF-8"),
        (b"a\0b\0", r"a\.txt is not UTF-8"),
    ],
    ids=["no file", "blank", "short", "cp1252", "utf-16", "utf-16 with no mark"],
)
def test_unusable_text_is_refused_with_the_reason(open_corpus, tmp_path, content, complaint):
    (tmp_path / "text").mkdir()
    if content:
        (tmp_path / "text" / "a.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=complaint):
        open_corpus(tmp_path / "text")


def test_no_part_of_a_folder_is_passed_over_in_silence(bert, tmp_path):
    folder = write_text(tmp_path / "text")
    (folder / "linked").symlink_to(write_text(tmp_path / "more"))
    assert bert.corpus.find_files(folder)[0] == [folder / "linked" / "train.txt", folder / "train.txt"]
    (folder / "half.jsonl").write_text(prose())
    with pytest.raises(SystemExit, match=r"such as half\.jsonl.*Convert"):
        bert.corpus.find_files(folder)


def test_wikitext_is_downloaded_and_formatted_once_and_a_broken_download_is_not_kept(open_corpus):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        for split in ("train", "valid", "test"):
            packed.writestr(
                f"wikitext-2-raw/wiki.{split}.raw", " = Heading = \n 1 @,@ 000 sea @-@ ships\n" * 20 + prose()
            )
    files = {"wikitext-2-raw-v1.zip": archive.getvalue().replace(b"lobster", b"mobster", 1)}
    with served(files) as url:
        with pytest.raises(SystemExit, match=r"Could not download.*CRC.*DATA_MIRROR"):
            open_corpus("wikitext-2", DATA_MIRROR=url)
        files["wikitext-2-raw-v1.zip"] = archive.getvalue()
        open_corpus("wikitext-2", DATA_MIRROR=url)
        files.clear()
        corpus = open_corpus("wikitext-2", DATA_MIRROR=url)
    assert decoded(corpus, corpus.train).split() == ["1,000", "sea-ships"] * 20 + prose().split()


@pytest.mark.parametrize(("length", "predictions"), [(128, 19), (512, 77)])
def test_pairs_are_masked_and_labelled_as_in_the_paper(bert, length, predictions):
    shards = [np.arange(4, 30_000, dtype=np.uint16), np.arange(4, 50, dtype=np.uint16)]  # too short to use
    tokens, segments, positions, answers, unrelated = bert.batches.sample(shards, 30_000, 400, length, [0])
    shown, original = tokens.gather(1, positions), tokens.scatter(1, positions, answers)
    assert {len(row.unique()) for row in positions} == {predictions}
    assert answers.min() >= bert.corpus.FIRST_PIECE
    assert (shown == bert.corpus.MASK).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (shown == answers).float().mean() == pytest.approx(0.1, abs=0.02)
    assert unrelated.float().mean() == pytest.approx(0.5, abs=0.1)
    for row, segment, jumps in zip(original, segments, unrelated, strict=True):
        first, second = row[segment == 0], row[segment == 1]
        assert (first[0], first[-1], second[-1]) == (bert.corpus.CLS, bert.corpus.SEP, bert.corpus.SEP)
        assert (torch.cat([first[1:-1], second[:-1]]).diff() != 1).sum() == jumps
