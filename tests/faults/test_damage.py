"""A record that cannot be read spoils only its own job, and what is acknowledged is on the disk."""

import io
import os

import pytest

from gpuherd.agent import serve
from gpuherd.agent.files import blobs
from gpuherd.agent.files.checkout import Checkout
from gpuherd.agent.protocol import frames, manifest, store_keys
from gpuherd.agent.store import objects
from gpuherd.agent.system import disk
from tests.faults.lab import spoil
from tests.rig import until

SAVES = 'echo "$JOB_ID" | tee kept > "$OUTPUT_DIR/saved"'


def test_a_damaged_record_is_named_kept_and_no_hindrance_to_other_jobs(lab):
    first, second = lab.ok("deploy", SAVES), lab.ok("deploy", SAVES)
    until(lambda: lab.is_mirrored(first))
    for name, how in [("state.json", "torn"), ("state.json", "removed"), ("request.json", "emptied")]:
        path = lab.job_folder(first) / name
        whole = path.read_bytes()
        spoil(path, how)
        done = lab.do("jobs")
        assert str(path) in done.said and done.value[first]["cause"] == "damaged"
        assert done.value[first]["state"] == ("unknown" if name == "state.json" else "succeeded")
        assert done.value[second]["state"] == "succeeded"
        assert lab.do("job", "resume", first).code in ("damaged", "job")
        assert (path.read_bytes() if path.exists() else None) == {"torn": whole[: len(whole) // 2], "emptied": b""}.get(
            how
        )
        path.write_bytes(whole)
    spoil(path, "removed")
    third = lab.ok("deploy", SAVES)
    lab.ok("clean")
    lab.ok("down")
    for job in (first, second, third):
        assert (lab.runs / job / "node0/files/kept").read_text() == f"{job}\n"

    spoil(lab.store / store_keys.record(second, "node0"), "torn")
    assert lab.ok("jobs")[second]["state"] == "succeeded", "the queue's journal knows it too"
    for path in (lab.store / store_keys.BATCHES).glob(f"{second}*"):
        path.unlink()
    done = lab.do("jobs")
    assert [each["state"] for each in done.value.values()].count("succeeded") == 2
    assert done.value[second]["state"] == "unknown" and store_keys.record(second, "node0") in done.said


def test_a_running_job_whose_state_is_torn_ends_with_a_true_one_beside_the_torn(lab):
    job = lab.ok("deploy", f'{SAVES}; until [ -e "$OUTPUT_DIR/go" ]; do sleep 0.05; done', False)
    until((lab.job_folder(job) / "outputs/saved").exists)
    spoil(lab.job_folder(job) / "state.json", "torn")
    assert lab.ok("jobs")[job]["state"] == "running"
    (lab.job_folder(job) / "outputs/go").touch()
    assert lab.ok("job", "wait") == 0 and len(lab.ok("jobs")[job]["attempts"]) == 1
    assert len(list(lab.job_folder(job).glob("state.json.damaged*"))) == 1


@pytest.mark.parametrize("how", ["torn", "removed"])
def test_files_left_in_a_checkout_reach_their_job_even_if_the_note_of_their_owner_is_lost(tmp_path, how):
    checkout, job = Checkout(tmp_path, "w.1"), tmp_path / "jobs/j"
    job.mkdir(parents=True)
    checkout.update([])
    checkout.hand_to(job)
    (checkout.folder / "model").write_text("weights")
    spoil(tmp_path / "work/w.1.owner", how)
    checkout.update([])
    assert (job / "files/model").read_text() == "weights"


@pytest.fixture
def synced(monkeypatch):
    """The inodes that have been synced, in order."""
    inodes, real = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (inodes.append(os.fstat(file).st_ino), real(file)))
    return inodes


def test_records_and_the_parts_that_they_name_are_synced_before_they_count(tmp_path, synced):
    disk.write_json(tmp_path / "state.json", {})
    store = objects.Folder(tmp_path)
    store.put("set/parts/a", b"weights")
    objects.write(store, "set/index.json", {})
    names = ["state.json", "set/index.json", "set/parts/a", "set/parts", "set"]
    assert synced == [(tmp_path / name).stat().st_ino for name in names]


def test_an_upload_is_synced_before_the_next_request_is_answered(tmp_path, synced):
    (tmp_path / "file").write_bytes(b"code")
    digest, incoming = manifest.digest(b"code"), io.BytesIO()
    entry = manifest.Entry("file", digest, 4, 0o100644, 0)
    blobs.send(lambda message, data: frames.send(incoming, message, data), str(tmp_path / "file"), entry, 0)
    frames.send(incoming, {"do": "has_workspace"})
    incoming.seek(0)
    with pytest.raises(EOFError):
        serve.Server(tmp_path, incoming, io.BytesIO()).run()
    assert (tmp_path / "blobs" / digest).stat().st_ino in synced
