"""A file counts as home only when it is there, and `fab down` destroys no only copy unless it is forced."""

import os
import shutil
import subprocess
import tempfile
import threading

import pytest

from gpuherd.agent.jobs import links, result_frames, results
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.store import file_set, objects
from gpuherd.agent.system import disk, processes
from gpuherd.provision.operations import down
from gpuherd.provision.progress import Meter
from gpuherd.provision.results import receiver, stored
from tests.faults.lab import failing_write, spoil, work_dir
from tests.rig import until

ODD = """
for place in "$OUTPUT_DIR" "$PWD"; do (
  cd "$place"; echo plain > plain; echo locked > locked; mkdir shut; echo inside > shut/inside; chmod 000 locked shut
  echo near > "$(printf 'n%.0s' {1..200})"
  for _ in {1..22}; do mkdir "$(printf 'd%.0s' {1..200})"; cd d*; done; echo far > far
) done
"""


def test_what_cannot_be_brought_is_named_and_holds_up_only_the_destroy(lab):
    job = lab.ok("deploy", ODD)
    done = lab.do("fetch", job)
    assert done.code == "incomplete"
    for area in ("outputs", "files"):
        assert f"{area}/locked: Permission denied" in done.error and f"{area}/shut: Permission denied" in done.error
        assert f"{area}/ddd" in done.error
        assert (lab.runs / job / "node0" / area / "plain").read_text() == "plain\n"
    later = lab.ok("deploy", "test ! -e shut; echo next > next")
    lab.ok("clean")
    refusal = lab.do("down")
    assert "still up" in refusal.error and "outputs/shut" in refusal.error and "fab down --force" in refusal.error

    def say_no(question):
        raise down.CalledOff(question)

    asked = lab.do(lambda stack: down.take_down(stack, print, True, say_no))
    assert "The nodes of the stack test may hold the only copy" in asked.error and lab.exists()
    assert [(each["state"], each["fetched"]) for each in lab.ok("jobs").values()] == [
        ("succeeded", False),
        ("succeeded", True),
    ]
    assert (lab.runs / later / "node0/files/next").exists()
    lab.ok("stop")
    assert "outputs/shut" in lab.do("down").error, "the store does not pass its copy off as whole"

    lab.ok("start")
    mend = "chmod -R u+rwX . && rm -r outputs/ddd* unmoved/*/ddd*"
    subprocess.run(["bash", "-c", mend], cwd=lab.job_folder(job), check=True)
    lab.ok("down")
    assert not lab.exists()
    for area in ("outputs", "files"):
        assert (lab.runs / job / "node0" / area / "shut/inside").read_text() == "inside\n"


LINKS = """
mkdir -p "$CACHE_DIR"/{run,hub/blobs,hub/snapshot}; echo old > "$CACHE_DIR/hub/blobs/1"
ln -s ../blobs/1 "$CACHE_DIR/hub/snapshot/weights"; ln -s "$CACHE_DIR/hub/snapshot" "$OUTPUT_DIR/model"
ln -s "$CACHE_DIR/run" checkpoints; echo new > checkpoints/last; ln -s . checkpoints/loop
echo relative > "$CACHE_DIR/one"; ln -sr "$CACHE_DIR/one" one; ln -s "$CACHE_DIR/data" data
echo away > ~/scratch; ln -s ~/scratch "$OUTPUT_DIR/scratch"; ln -s /etc/passwd "$OUTPUT_DIR/old"; ln -s / everything
cd "$OUTPUT_DIR"; printf odd > "$(printf '\\xff\\n')"; echo a > a; echo A > A; ln a hard; mkfifo pipe
truncate -s 40M sparse; echo end >> sparse
"""


@pytest.mark.parametrize("source", ["node", "store"])
def test_what_lies_behind_links_and_odd_files_of_every_kind_come_home(lab, source):
    (data := work_dir(lab.nodes[0]) / "cache/data").mkdir(parents=True)
    (data / "set").write_text("a data set that was there before")
    job = lab.ok("deploy", LINKS)
    lab.ok("clean")
    if source == "store":
        lab.ok("destroy")
    lab.ok("fetch", job)
    home = lab.runs / job / "node0"
    expected = {"outputs/model/weights": "old\n", "files/checkpoints/last": "new\n", "files/one": "relative\n"}
    expected |= {"outputs/scratch": "away\n", "outputs/\udcff": "odd", "outputs/a": "a\n", "outputs/A": "A\n"}
    expected |= {"outputs/hard": "a\n", "outputs/sparse": "\0" * (40 << 20) + "end\n"}
    found = {path: (home / path).read_text() for path in results.files_in(home, "") if path.startswith(("ou", "fi"))}
    assert found.keys() == expected.keys() and found == expected
    assert (home / "outputs/sparse").stat().st_blocks * 512 < 20 << 20
    assert lab.ok("jobs")[job]["fetched"]
    for how in ("removed", "emptied"):
        spoil(home / "outputs/a", how)
        assert not lab.ok("jobs")[job]["fetched"]
        lab.ok("down") if source == "store" else lab.ok("fetch", job)
        assert (home / "outputs/a").read_text() == "a\n"


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no /dev/shm")
def test_shared_memory_is_a_place_for_files_and_not_a_device(tmp_path):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        (tmp_path / "link").symlink_to(file.name)
        links.follow(found := results.files_in(tmp_path, "outputs/"), {}, tmp_path, began=0)
        assert found["outputs/link"][0] == file.name


def test_a_stopped_node_is_not_destroyed_on_the_word_of_a_damaged_store(labs, tmp_path):
    lab = labs(hourly_usd=1, budget=1)
    job = lab.ok("deploy", 'echo one > "$OUTPUT_DIR/one"; echo two > "$OUTPUT_DIR/two"')
    lab.ok("stop")
    shutil.copytree(lab.store, tmp_path / "whole")
    prefix = store_keys.file_set(job, "node0")
    (part,) = file_set.contents(objects.Folder(lab.store), prefix)["outputs/one"]["parts"]
    for key in (file_set.index_key(prefix), store_keys.record(job, "node0"), file_set.part_key(prefix, part[0])):
        for how in ("torn", "emptied", "removed"):
            spoil(lab.store / key, how)
            assert "fab start" in lab.do("down").error and lab.exists(), (key, how)
            assert not any(each["fetched"] for each in lab.ok("jobs").values()), (key, how)
            assert (lab.runs / job / "node0/outputs/two").exists() or "parts" not in key
            shutil.copy(tmp_path / "whole" / key, lab.store / key)
            shutil.rmtree(lab.runs, ignore_errors=True)
    shutil.rmtree(lab.store)
    assert "fab start" in lab.do("down").error and lab.exists()
    lab.ok("start")
    lab.ok("down")
    assert (lab.runs / job / "node0/outputs/one").read_text() == "one\n"


def test_a_node_that_died_before_its_first_mirror_is_not_taken_for_empty(lab):
    (node,) = lab.nodes
    until(lambda: any(lab.store.glob("nodes/ledgers/*.json")))
    processes.send([node.guard()], 19)
    lab.ok("deploy", 'echo one > "$OUTPUT_DIR/one"')
    processes.kill_all(node.processes)
    assert "never mirrored" in lab.do("down").error and lab.exists()


@pytest.mark.heavy
def test_whichever_write_fails_at_home_nothing_is_destroyed_that_has_not_arrived(lab):
    job = lab.ok("deploy", 'cd "$OUTPUT_DIR"; echo one > one; head -c 2000000 /dev/urandom > two')
    codes = []
    # A fetch does without a few of its writes, such as those for runs/latest.
    while codes[-5:] != [""] * 5:
        shutil.rmtree(lab.runs, ignore_errors=True)
        done = lab.do("fetch", job, fault=failing_write(len(codes)))
        codes.append(done.code)
        assert not done.code or ("space" in done.error and not lab.ok("jobs")[job]["fetched"]), done
    assert sum(map(bool, codes)) > 6 and (lab.runs / job / "node0/outputs/two").stat().st_size == 2_000_000


def send_from(folder, meddle=lambda message: None):
    def source(put, have, begun):
        left = {}
        listing = results.files_in(folder, "", left=left)
        result_frames.send(lambda message, data: (put(message, data), meddle(message)), listing, have, begun, left)

    return source


@pytest.fixture
def ends(tmp_path):
    (tmp_path / "node").mkdir()
    return tmp_path / "node", tmp_path / "runs/job/node0"


def test_a_file_that_grows_or_vanishes_while_it_is_sent_is_not_home(ends):
    node, home = ends
    (node / "grows").write_bytes(b"x" * (3 << 20))
    (node / "vanishes").touch()

    def meddle(message):
        (node / "vanishes").unlink(missing_ok=True)
        if "path" in message:
            with (node / "grows").open("ab") as file:
                file.write(b"more")

    left = receiver.receive(home, send_from(node, meddle), Meter(""))
    assert left == {"grows": receiver.CHANGING, "vanishes": receiver.MISSING} and not receiver.all_there(home)
    assert receiver.receive(home, send_from(node), Meter("")) == {} and receiver.all_there(home)
    assert (home / "grows").read_bytes().endswith(b"xmore")


def test_on_a_disk_that_folds_case_one_file_is_not_written_over_another(ends):
    node, home = ends
    (node / "model").write_text("small")
    receiver.receive(home, send_from(node), Meter(""))
    os.link(home / "model", home / "Model")  # Such a disk answers to both names.
    (node / "Model").write_text("capital")
    assert list(receiver.receive(home, send_from(node), Meter(""))) == ["Model"]
    assert (home / "Model").read_text() == "small"


def test_past_the_limits_of_depth_and_count_the_rest_is_named(ends, monkeypatch):
    node, home = ends
    (node / "/".join("d" * (disk.DEEPEST + 1))).mkdir(parents=True)
    (node / "/".join("d" * disk.DEEPEST) / "deepest").touch()
    assert list(receiver.receive(home, send_from(node), Meter("")).values()) == ["it is more than 200 folders deep"]
    assert len(receiver.received(home)) == 1
    monkeypatch.setattr(results, "MOST_FILES", 2)
    for name in "abc":
        (node / name).touch()
    assert "more than 2 files" in receiver.receive(home, send_from(node), Meter(""))[""]


def test_a_fetch_from_the_store_takes_a_few_threads_and_reads_little_ahead(ends, tmp_path):
    node, home = ends
    for number in range(600):
        (node / str(number)).write_text(str(number))

    class Watched:
        threads = reads = 0

        def get(self, key):
            self.threads, self.reads = max(self.threads, threading.active_count()), self.reads + 1
            return folder.get(key)

    store, folder, ahead = Watched(), objects.Folder(tmp_path / "store"), []
    file_set.FileSet(folder, store_keys.file_set("j", "n")).update(results.files_in(node, ""), ended=True, final=True)
    before = threading.active_count()

    def source(put, have, begun):
        def counted(message, data):
            ahead.append(store.reads - len(ahead))
            put(message, data)

        stored.StoredCopy(None, store, "j", "n", 0).send(counted, have, begun)

    assert receiver.receive(home, source, Meter("")) == {} and (home / "599").read_text() == "599"
    assert store.threads <= before + 8 and max(ahead) < 100
