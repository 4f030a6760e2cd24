"""What the store holds after each kind of write that a job makes."""

import os
import time

import pytest

from gpuherd.agent.jobs import results
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.store import file_set, objects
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

    def mirror(self, ended=False, final=False, torn=()):
        return self.shelf.update(results.files_in(self.out, ""), ended=ended, final=final, torn=torn)

    @property
    def stored(self):
        return self._read(file_set.contents(self, "s/"))

    @property
    def previous(self):
        return self._read(file_set.read_index(self, "s/").previous)

    def _read(self, files):
        return {
            path: entry.get("target") or b"".join(self.get(file_set.part_key("s/", part)) for part, _ in entry["parts"])
            for path, entry in files.items()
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


@pytest.mark.parametrize("length", [0, 90_000, 199_000, 300_000])
def test_a_file_of_any_size_replaces_the_last_which_is_kept_until_the_job_succeeds(rig, length):
    rig.write("model", WHOLE)
    rig.mirror()
    rig.write("model", b"n" * length)
    assert rig.mirror(ended=True)
    assert (rig.stored, rig.previous) == ({"model": b"n" * length}, {"model": WHOLE})
    rig.mirror(ended=True, final=True)
    assert (rig.stored, rig.previous) == ({"model": b"n" * length}, {})
    assert not any(b"w" in rig.get(key) for key in rig.listing("s/parts/"))


@pytest.mark.parametrize("taken_for_whole_first", [False, True])
def test_a_file_that_is_known_to_be_torn_is_stored_beside_the_whole_one(rig, taken_for_whole_first):
    rig.write("model", WHOLE)
    rig.mirror()
    for name in ("model", "new"):
        rig.write(name, b"torn")
    if taken_for_whole_first:
        rig.mirror()
    for _ in range(2):
        assert rig.mirror(ended=True, torn=["model", "new"])
        assert rig.stored == {"model": WHOLE, "model.partial": b"torn", "new": b"torn"}


def test_what_a_release_set_aside_as_partial_still_opens(rig):
    rig.write("model", WHOLE)
    rig.write("other", b"torn")
    rig.mirror()
    files = file_set.contents(rig, "s/")
    objects.write(rig, file_set.index_key("s/"), {"files": {"model": {**files["model"], "partial": files["other"]}}})
    assert rig.stored == {"model": WHOLE, "model.partial": b"torn"}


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
    assert rig.previous == {"step1": WHOLE}


def test_each_checkpoint_that_a_job_deletes_as_it_goes_is_kept_until_it_succeeds(rig):
    for step in range(5):
        (rig.out / f"step{step - 1}").unlink(missing_ok=True)
        rig.write(f"step{step}", bytes([step]) * 1000)
        rig.mirror()
    assert rig.previous == {f"step{step}": bytes([step]) * 1000 for step in range(4)}
    rig.mirror(ended=True, final=True)
    assert (rig.previous, len(rig.listing("s/parts/"))) == ({}, 1)


def test_a_job_that_goes_on_after_it_was_fetched_has_its_parts_written_again_so_that_they_do_not_expire(rig):
    rig.write("model", b"weights")
    rig.mirror(ended=True)
    rig.put(store_keys.fetched_mark("s/"), b"")
    for _ in range(2):
        rig.shelf = FileSet(rig, "s/")
        assert rig.mirror() and rig.sent == 14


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
