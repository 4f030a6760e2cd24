"""What the store holds after each kind of write that a job makes."""

import os
import shutil
import time

import pytest

from gpuherd.agent.jobs import results
from gpuherd.agent.store import file_set
from gpuherd.agent.store.file_set import FileSet
from gpuherd.agent.store.objects import Folder

WHOLE = b"w" * 200_000


class Rig(Folder):
    def __init__(self, root):
        super().__init__(root / "store")
        self.out, self.sent, self.puts_left = root / "outputs", 0, float("inf")
        self.out.mkdir()
        self.shelf = FileSet(self, "s/")

    def put(self, key, content):
        if self.puts_left <= 0:
            raise OSError("the network is down")
        self.puts_left -= 1
        self.sent += len(content) * ("parts/" in key)
        super().put(key, content)

    def write(self, name, content):
        time.sleep(0.005)  # The kernel's file times are that coarse.
        (self.out / name).write_bytes(content)

    def mirror(self, ended=False, trusted=False):
        return self.shelf.update(results.files_in(self.out, ""), ended=ended, trusted=trusted)

    @property
    def stored(self):
        return {
            path: entry.get("target") or b"".join(self.get(file_set.part_key("s/", part)) for part, _ in entry["parts"])
            for path, entry in file_set.contents(self, "s/").items()
        }


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(file_set, "PART", 30_000)
    return Rig(tmp_path)


def test_odd_names_links_and_empty_files_arrive(rig):
    files = {"a b\n&.pt": os.urandom(100_000), os.fsdecode(b"\xff"): b"x", "empty": b""}
    for name, content in files.items():
        rig.write(name, content)
    (rig.out / "latest").symlink_to("empty")
    assert rig.mirror()
    assert rig.stored == {**files, "latest": "empty"}


def test_a_file_that_is_being_rewritten_waits_until_it_is_closed(rig):
    rig.write("model", WHOLE)
    rig.mirror()
    with open(rig.out / "model", "wb", buffering=0) as file:
        file.write(b"n" * 250_000)
        assert not rig.mirror()
        assert rig.stored == {"model": WHOLE}
        file.write(b"n" * 50_000)
    assert rig.mirror()
    assert rig.stored == {"model": b"n" * 300_000}


@pytest.mark.parametrize(("length", "caught_open"), [(0, False), (90_000, False), (199_000, True)])
def test_what_a_killed_writer_left_is_kept_beside_the_whole_file(rig, length, caught_open):
    rig.write("model", WHOLE)
    rig.mirror()
    with open(rig.out / "model", "wb", buffering=0) as file:
        file.write(b"n" * length)
        if caught_open:
            rig.mirror()
    assert rig.mirror(ended=True)
    assert rig.stored == {"model": WHOLE, "model.partial": b"n" * length}
    rig.mirror(ended=True, trusted=True)
    assert rig.stored == {"model": b"n" * length}


def test_a_small_file_may_shrink_and_so_may_one_that_is_renamed_into_place(rig):
    rig.write("status", b"running epoch 10")
    rig.write("model", WHOLE)
    rig.mirror()
    rig.write("status", b"done")
    rig.write("draft", b"pruned")
    os.replace(rig.out / "draft", rig.out / "model")
    rig.mirror()
    assert rig.stored == {"status": b"done", "model": b"pruned"}


def test_a_file_held_open_for_appending_is_followed_and_only_its_new_end_is_sent(rig):
    rig.write("events", first := os.urandom(100_000))
    rig.mirror()
    with open(rig.out / "events", "ab", buffering=0) as file:
        for count in range(1, 4):
            file.write(bytes([count]) * 10)
            rig.mirror()
            assert rig.stored["events"].startswith(first) and len(rig.stored["events"]) == 100_000 + 10 * count
    assert rig.mirror() and rig.sent == 100_030


def test_a_long_log_does_not_become_thousands_of_objects(rig):
    for count in range(150):
        with open(rig.out / "log.txt", "a") as log:
            print(count, file=log)
        rig.mirror()
    assert rig.stored["log.txt"].split() == [b"%d" % count for count in range(150)]
    assert len(rig.listing("s/parts/")) <= 65


def test_the_last_checkpoint_stays_until_the_next_is_whole(rig):
    rig.write("step1", WHOLE)
    rig.mirror()
    (rig.out / "step1").unlink()
    with open(rig.out / "step2", "wb", buffering=0) as file:
        for half in (halves := [os.urandom(100_000), os.urandom(100_000)]):
            file.write(half)
            rig.mirror()
            assert rig.stored["step1"] == WHOLE
    rig.mirror()
    assert rig.stored == {"step2": b"".join(halves)}
    assert sum(item.size for item in rig.listing("s/parts/").values()) == 200_000


@pytest.mark.parametrize(("length", "kept"), [(1000, True), (195_000, False)])
def test_the_last_checkpoint_outlives_a_job_that_is_killed_while_writing_the_next(rig, length, kept):
    for name in ("step-9.pt", "cifar-10.tar"):
        rig.write(name, WHOLE)
    rig.mirror()
    for name in ("step-9.pt", "cifar-10.tar"):
        (rig.out / name).unlink()
    rig.write("step-10.pt", b"n" * length)
    assert rig.mirror(ended=True)
    assert rig.stored == {"step-10.pt": b"n" * length, **({"step-9.pt": WHOLE} if kept else {})}
    rig.mirror(ended=True, trusted=True)
    assert list(rig.stored) == ["step-10.pt"]


def test_a_tear_is_seen_in_a_file_that_was_restored(rig):
    rig.write("model", WHOLE)
    rig.mirror()
    os.replace(shutil.copy2(rig.out / "model", rig.out / "restoring"), rig.out / "model")
    rig.mirror()
    rig.write("model", b"torn")
    rig.mirror(ended=True)
    assert rig.stored == {"model": WHOLE, "model.partial": b"torn"}


def test_a_broken_upload_changes_nothing_and_the_next_goes_on_from_there(rig):
    rig.write("model", WHOLE)
    rig.mirror()
    rig.write("model", new := os.urandom(300_000))
    rig.puts_left, rig.sent = 4, 0
    with pytest.raises(OSError, match="network"):
        rig.mirror()
    assert rig.stored == {"model": WHOLE}
    rig.puts_left, rig.shelf = float("inf"), FileSet(rig, "s/")
    assert rig.mirror()
    assert (rig.stored, rig.sent) == ({"model": new}, 300_000)


def test_files_still_in_use_are_sent_again_before_they_expire(rig):
    rig.write("model", b"weights")
    rig.mirror()
    for later, sent in ((40, 7), (60, 14)):
        rig.now = lambda later=later: time.time() + later
        rig.shelf.renew(100)
        rig.mirror()
        assert rig.sent == sent
