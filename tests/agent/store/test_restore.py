"""Files go from one node into the pretend S3, and from there to a node that has no rights to them."""

import os

import pytest

from gpuherd.agent.jobs import results
from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import aws_client, file_set, objects, restore
from gpuherd.agent.system import disk, processes
from gpuherd.core.backends.aws.s3_store import Objects
from tests.faults.test_parsers import REQUEST
from tests.rehearsal.cloud import ACCOUNT_ID

STORE, STATE = "s3://gpuherd-test/old-1", {"state": "interrupted"}


@pytest.fixture
def stored(cloud, account, tmp_path, monkeypatch):
    """The old node's folder, the entries of its files, and the addresses of their parts."""
    monkeypatch.setattr(file_set, "PART", 1000)
    cloud.client("s3").create_bucket(Bucket="gpuherd-test")
    (old := tmp_path / "old").mkdir()
    (old / "model ü.pt").write_bytes(os.urandom(7500))
    (old / "run.sh").touch(0o755)
    (old / "latest").symlink_to("model ü.pt")
    writer = file_set.FileSet(aws_client.S3Store(aws_client.Client("us-east-1"), STORE), "results/s/")
    assert writer.update(results.files_in(old, "jobs/j/outputs/"), ended=True, final=True)
    store = Objects(account, STORE, ACCOUNT_ID)
    addresses = {key.rpartition("/")[2]: store.address(key) for key in store.listing("results/s/parts/")}
    return old, file_set.contents(store, "results/s/"), addresses


def described(folder):
    return {path.name: (path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns) for path in folder.iterdir()}


def test_contents_links_modes_and_times_come_back(stored, tmp_path):
    old, files, addresses = stored
    assert all("X-Amz-Signature" in address for address in addresses.values())
    restore.restore(job := JobFolder(tmp_path, "j"), {"rank": 0}, STATE, files, addresses)
    assert job.has_its_files() and described(job.folder / "outputs") == described(old)


@pytest.mark.parametrize("damaged", [False, True])
def test_with_a_part_expired_or_damaged_the_node_does_not_hold_the_job(stored, cloud, tmp_path, damaged):
    _, files, addresses = stored
    part = {"Bucket": "gpuherd-test", "Key": f"old-1/results/s/parts/{min(addresses)}"}
    cloud.client("s3").put_object(**part, Body=b"other") if damaged else cloud.client("s3").delete_object(**part)
    with pytest.raises(HerdError, match="damaged" if damaged else "404"):
        restore.restore(job := JobFolder(tmp_path, "j"), {"rank": 0}, STATE, files, addresses)
    assert not job.has_its_files() and not (job.folder / "outputs/model ü.pt").exists()


@pytest.fixture
def torn(cloud, account, tmp_path):
    """A job whose checkpoint was mirrored to S3 and then cut short."""
    cloud.client("s3").create_bucket(Bucket="gpuherd-test")
    job = JobFolder(tmp_path, "j")
    (job.folder / "outputs").mkdir(parents=True)
    disk.write_json(job.folder / "request.json", REQUEST)
    objects.note_for_node(tmp_path, {"region": "us-east-1", "address": STORE})
    for name in ("model", "pruned", "events.jsonl"):
        (job.folder / "outputs" / name).write_bytes(b"w" * 100_000)
    writer = file_set.FileSet(objects.of_node(tmp_path), store_keys.file_set("j", "node0"))
    writer.update(results.listing(job), ended=False, final=False)
    (job.folder / "outputs/pruned").write_bytes(b"small")
    with (job.folder / "outputs/model").open("wb", 0) as model, (job.folder / "outputs/events.jsonl").open("wb"):
        model.write(b"torn")
        job.note_torn([processes.inspect(os.getpid())])
    return job


def test_only_a_file_that_was_open_at_the_kill_is_put_back_and_once_so_that_the_user_can_undo_it(torn):
    model, partial = torn.folder / "outputs/model", torn.folder / "outputs/model.partial"
    (warning,) = restore.mend(torn)
    assert "outputs/model was open for writing" in warning
    assert (model.read_bytes(), partial.read_bytes()) == (b"w" * 100_000, b"torn")
    os.replace(partial, model)
    assert restore.mend(torn) == [] and model.read_bytes() == b"torn"


def test_a_store_out_of_reach_costs_a_warning_and_is_asked_again_later(torn, monkeypatch):
    with monkeypatch.context() as outage:
        outage.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
        assert "was not replaced from the store" in restore.mend(torn)[0]
    assert "is back in its place" in restore.mend(torn)[0]
