"""Which files go to a node, and that the node's folder ends up equal to them."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuherd.agent.files.blobs import Blobs
from gpuherd.agent.files.checkout import Checkout
from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.system import disk
from gpuherd.core.home import home_folder
from gpuherd.provision.workload.definition import load
from gpuherd.provision.workload.package import pack
from gpuherd.provision.workload.scan import scan_code, scan_input


def write(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def sent(folder):
    return [entry.path for entry in scan_code(folder).entries if entry.content]


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def test_ignore_files_count_outside_a_repository_however_they_were_saved(tmp_path):
    files = {".gitignore": b"\xef\xbb\xbf*.log\r\ndata/\r\n", "a.log": "", "data/x": "", "sub/.gitignore": "!keep.log"}
    assert sent(write(tmp_path / "w", {**files, "sub/keep.log": ""})) == [
        ".gitignore",
        "sub/.gitignore",
        "sub/keep.log",
    ]


def test_the_rules_of_the_repository_around_count_and_tracked_files_stay(tmp_path):
    write(tmp_path / "repo", {".gitignore": "*.pt\nbuild/\n", "w/big.pt": "", "w/small.pt": "", "w/run.py": ""})
    write(
        tmp_path / "repo", {"build/w/run.py": "", "w/vendor/.gitignore": "*.o", "w/vendor/a.o": "", "w/vendor/a.c": ""}
    )
    git(tmp_path / "repo", "init")
    git(tmp_path / "repo/w/vendor", "init")
    git(tmp_path / "repo", "add", "--force", "w/small.pt")
    assert sent(tmp_path / "repo/w") == ["run.py", "small.pt", "vendor/.gitignore", "vendor/a.c"]
    assert sent(tmp_path / "repo/build/w") == ["run.py"]


def test_results_and_virtual_environments_stay_home_and_a_runs_folder_of_ones_own_does_not(tmp_path):
    files = {"runs/20261225-120000-ab12/job.json": "", "runs/sweep.sh": "", "env/pyvenv.cfg": "", "__pycache__/a": ""}
    assert sent(write(tmp_path / "w", files)) == ["runs/sweep.sh"]


def test_a_link_to_a_folder_above_is_left_with_a_warning(tmp_path, caplog):
    folder = write(tmp_path / "w", {"real": ""})
    (folder / "near").symlink_to(folder / "real")
    (folder / "far").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    assert {entry.path: entry.content for entry in scan_code(folder).entries if not entry.is_file} == {"near": "real"}
    assert "far is a link" in caplog.text


def test_a_link_out_of_the_folder_sends_what_it_points_to(tmp_path):
    folder, common = write(tmp_path / "w", {"run.py": ""}), write(tmp_path / "common", {"a.py": "1"})
    (folder / "common").symlink_to("../common")
    (folder / "b.py").symlink_to(common / "a.py")
    (folder / "gone").symlink_to("../gone")
    (common / "circle").symlink_to(common)
    assert sent(folder) == ["b.py", "common/a.py", "run.py"]


def test_an_input_that_the_folder_links_to_travels_once_and_takes_the_links_place(tmp_path):
    (write(tmp_path / "w", {"workload.yaml": "run: x\ninputs: {DATA: data}"}) / "data").symlink_to(tmp_path / "large")
    write(tmp_path / "large", {"shard": "1"})
    packed = pack(load(str(tmp_path / "w")))
    assert ([each.path for each in packed.code.entries], packed.inputs["DATA"].source["inside"]) == (
        ["workload.yaml"],
        "data",
    )


def test_an_input_follows_links_but_not_in_circles(tmp_path):
    folder = write(tmp_path / "data", {".gitignore": "*"})
    (folder / "linked").symlink_to(write(tmp_path / "blobs", {"x": "1"}))
    (folder / "circle").symlink_to(folder)
    assert [entry.path for entry in scan_input(folder).entries] == [".gitignore", "linked", "linked/x"]


def test_an_accidental_50_gb_names_the_largest_paths(tmp_path):
    folder = write(tmp_path / "w", {"checkpoints/a.pt": "", "run.py": ""})
    os.truncate(folder / "checkpoints/a.pt", 50 * 10**9)
    with pytest.raises(HerdError, match=r"largest: checkpoints \(50.0 GB\)"):
        scan_code(folder)


def test_an_edit_that_keeps_size_and_time_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 2**62)  # So that the first digest is kept.
    folder = write(tmp_path / "w", {"a": "1"})
    before, status = scan_code(folder), (folder / "a").stat()
    while (folder / "a").stat().st_ctime_ns == status.st_ctime_ns:
        (folder / "a").write_text("2")
        os.utime(folder / "a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert scan_code(folder).entries.digest != before.entries.digest


def test_only_touched_files_are_read_again_and_a_torn_record_costs_only_time(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 2**62)
    # These names sort differently as whole paths and folder by folder. The rest fill several batches.
    names = ["a/b", "a/c/d", "a-b", "a.b/c", "b", *(f"many/{number}" for number in range(1300))]
    folder = write(tmp_path / "w", {name: name for name in names})
    read, hash_file = [], manifest.hash_file
    monkeypatch.setattr(manifest, "hash_file", lambda path, **options: read.append(path) or hash_file(path, **options))

    def scanned():
        read.clear()
        digests = {entry.path: entry.content for entry in scan_input(folder).entries if entry.is_file}
        assert digests == {path: manifest.digest(data) for path, data in contents(folder).items()}
        return {os.path.relpath(path, folder) for path in read}

    assert scanned() == set(names)
    disk.remove(folder / "a/c")
    (folder / "many/7").unlink()
    write(folder, {"a/a": "new", "many/700": "longer than it was"})
    assert scanned() == {"a/a", "many/700"}
    assert scanned() == set()
    (record,) = home_folder("cache", "digests").iterdir()
    os.truncate(record, record.stat().st_size // 2)
    assert "many/999" in scanned()
    assert scanned() == set()


def contents(folder):
    return {path: (folder / path).read_bytes() for path, _ in disk.walk(folder) if (folder / path).is_file()}


PATHS = st.lists(st.sampled_from(["a", "b", "c d", "\udcff\n"]), min_size=1, max_size=3).map("/".join)
TREES = st.dictionaries(PATHS, st.binary(max_size=2), max_size=5)


def overlay(folder, files):
    """Write the files, removing whatever is in their way."""
    for path, content in files.items():
        for each in (folder / path, *(folder / path).parents):
            if each.is_file() or (each == folder / path and each.is_dir()):
                disk.remove(each)
        write(folder, {path: content})


@settings(max_examples=60)
@given(st.lists(st.tuples(TREES, TREES), min_size=1, max_size=3))
def test_after_any_history_a_job_sees_its_own_code_and_keeps_what_it_wrote(history):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        checkout, blobs = Checkout(root, "w"), Blobs(root)
        for number, (code, written) in enumerate(history):
            source, job = root / f"source{number}", root / "jobs" / str(number)
            source.mkdir()
            job.mkdir(parents=True)
            overlay(source, code)
            for path in contents(source):
                os.utime(source / path, (1000, 1000))
            entries = list(scan_code(source).entries)
            wanted = blobs.missing(entries)
            assert {blobs.add(data) for data in contents(source).values()} >= wanted.keys()
            assert blobs.missing(entries) == {}

            checkout.update(entries)
            checkout.hand_to(job)
            assert contents(checkout.folder) == contents(source)
            overlay(checkout.folder, written)
            expected = {path: data for path, data in contents(checkout.folder).items() if path in written}
            checkout.harvest()
            assert contents(job / "files") == expected
