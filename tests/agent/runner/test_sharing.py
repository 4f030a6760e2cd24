"""Jobs that write into an input beside each other, on a node that is only a folder."""

import functools
import http.server
import os
import shutil
import threading
from pathlib import Path

import pytest

from gpuherd.agent.files import sharing
from gpuherd.agent.files.blobs import Blobs, seal_of
from gpuherd.agent.files.checkout import Checkout
from gpuherd.agent.files.choices import Choices
from gpuherd.agent.jobs import failure_causes
from gpuherd.agent.protocol import manifest, store_keys
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.runner import exchange, inputs, same_inputs
from gpuherd.agent.store import file_set, objects
from gpuherd.agent.store.mirror import Mirror
from gpuherd.provision.workload.inputs import resolve
from tests.provision.workload.test_scan import write

DATA = {"a": "first", "b": "other"}


class Node:
    def __init__(self, folder):
        self.root, self.store = folder / "node", objects.Folder(folder / "store")
        self.blobs = Blobs(self.root)
        found = resolve("DATA", str(write(folder / "data", DATA)), folder / "w")
        self.source = found.source
        for content in (found.tree.entries.packed, *map(str.encode, DATA.values())):
            self.blobs.add(content)

    def start(self, job):
        checkout = Checkout(self.root, job)
        checkout.harvest()
        path = inputs.obtain(self.root, "DATA", self.source, {}, job).path
        checkout.update(inputs.links("DATA", self.source, path))
        (self.root / "jobs" / job).mkdir(parents=True, exist_ok=True)
        checkout.hand_to(self.root / "jobs" / job)
        return Path(path)

    def end(self, job):
        """Why the job may not succeed, and what it saved."""
        why = inputs.spoiled(self.root, "DATA", job)
        Checkout(self.root, job).harvest()
        saved = {path.name: path.read_text() for path in self.root.glob(f"jobs/{job}/files/.inputs/DATA/*")}
        shutil.rmtree(self.root / "jobs" / job)
        return why, saved

    def keep(self):
        objects.note_for_node(self.root, {"folder": str(self.store.path)})
        kept = file_set.FileSet(self.store, store_keys.INPUTS)
        return kept.add_blobs(self.blobs, self.blobs.of_tree(self.source["key"]))


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "clone", lambda *_: False)
    return Node(tmp_path)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(sharing, "COPIED_BYTES", 0)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def overwrite(folder):
    (folder / "a").chmod(0o644)  # Which root need not do.
    (folder / "a").write_text("wrong")


def copy_with_times(folder):
    (folder / "a").chmod(0o644)
    shutil.copy2(folder / "b", folder / "a")


def write_and_put_back(folder):
    overwrite(folder)
    (folder / "a").write_text("first")


def write_and_delete(folder):
    overwrite(folder)
    (folder / "a").unlink()


def swap(folder):
    for old, new in ("ac", "ba", "cb"):
        (folder / old).rename(folder / new)


WRITES = [overwrite, copy_with_times, write_and_put_back, write_and_delete]


@pytest.mark.parametrize("change", [*WRITES, swap])
def test_a_small_input_is_each_jobs_own(node, change):
    writer, reader = node.start("writer"), node.start("reader")
    change(writer)
    assert (contents(reader), node.end("reader")) == (DATA, (None, {}))
    assert node.end("writer")[0] is None
    assert contents(node.start("writer")) == DATA


@pytest.mark.parametrize("change", WRITES)
def test_a_write_to_a_large_input_fails_all_who_shared_it_and_the_store_mends_it(node, large, change):
    assert node.keep()
    writer, reader = node.start("writer"), node.start("reader")
    assert (reader / "a").stat().st_mode & 0o222 == 0 and (reader / "a").samefile(writer / "a")
    change(writer)
    assert (contents(node.start("later")), node.end("later")) == (DATA, (None, {}))
    for job in ("writer", "reader"):
        why, saved = node.end(job)
        assert (why.code, saved) == ("spoiled", {})
        assert (contents(node.start(job)), node.end(job)) == (DATA, (None, {}))


def test_a_large_inputs_file_can_be_replaced_and_the_new_one_comes_home(node, large):
    writer, reader = node.start("writer"), node.start("reader")
    (writer / "a").unlink()
    (writer / "a").write_text("mine")
    os.link(writer / "a", writer / "best")
    assert (contents(reader), node.end("reader")) == (DATA, (None, {}))
    assert node.end("writer") == (None, {"a": "mine", "best": "mine"})


@pytest.mark.parametrize("mended", [False, True])
def test_a_write_while_an_input_is_laid_out_for_another_job_costs_that_job_nothing(node, large, monkeypatch, mended):
    assert node.keep()
    writer, link, writes = node.start("writer"), sharing.link, iter([True])

    def link_after_a_write(source, target):
        if not (target.endswith("/a") and next(writes, False)):
            return link(source, target)
        linked = mended and link(source, target)
        overwrite(writer)
        assert node.end("writer")[0]
        if mended:
            exchange.take_back(node.blobs, {os.path.basename(source)})
        return linked or link(source, target)

    monkeypatch.setattr(sharing, "link", link_after_a_write)
    assert (contents(node.start("later")), node.end("later")) == (DATA, (None, {}))


def test_with_no_store_a_spoiled_input_is_refused_and_not_used(node, large):
    overwrite(node.start("writer"))
    with pytest.raises(HerdError, match="an earlier job changed a"):
        node.start("later")


def test_nothing_is_stored_under_a_digest_that_it_does_not_have(node):
    path = node.blobs.path(digest := manifest.digest(b"first"))
    Path(path).write_text("wrong")
    os.utime(path, (seal_of(digest),) * 2)
    assert not node.keep()
    assert digest not in file_set.contents(node.store, store_keys.INPUTS)


@pytest.mark.parametrize("late", ["manifest", "file"])
def test_code_that_reaches_a_node_after_its_jobs_first_mirror_is_stored_by_the_next(node, late):
    key, mirror = node.source["key"], Mirror(node.store, node.root, "node1", "machine", {})
    blob = Path(node.blobs.path(key if late == "manifest" else manifest.digest(b"first")))
    aside = blob.rename(node.root / "aside")
    mirror._copy_code("job", key)
    aside.rename(blob)
    assert file_set.contents(node.store, mirror._copy_code("job", key)).keys() == node.blobs.of_tree(key).keys()


@pytest.mark.parametrize(
    "said", ["PermissionError: [Errno 13] Permission denied: '{}'", "run.sh: line 1: {}: Permission denied"]
)
def test_a_refused_write_gets_a_hint(node, large, said):
    why = failure_causes.diagnose(1, said.format(node.start("writer") / "a").encode(), False, [])
    assert why.code == "read-only" and "$OUTPUT_DIR" in why.remedy


def test_a_web_input_is_the_present_one_but_stays_the_same_for_one_deploy(tmp_path, capsys):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        found = resolve("DATA", f"http://127.0.0.1:{server.server_port}/rows", tmp_path)

        def read(deploy):
            root, private = tmp_path / "node", {"addresses": {"DATA": found.addresses}}
            got = inputs.obtain(root, "DATA", found.source, private, "w", Choices(root, deploy))
            return Path(got.path).read_text(), got.version

        (tmp_path / "rows").write_text("monday")
        monday = read("1")
        (tmp_path / "rows").write_text("friday")
        friday = read("2")
        assert (monday[0], friday[0], read("1")) == ("monday", "friday", monday) and monday[1] != friday[1]
        server.shutdown()
    assert read("3") == friday
    assert (
        f"cannot be reached ([Errno 111] Connection refused), so the job gets version {friday[1]}"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("name", "written", "differs"),
    [("a", 150, False), ("new", 150, False), ("a", 250, True), ("new", 250, True), ("a", 50, True)],
)
def test_a_node_input_may_be_changed_by_the_job_but_not_between_its_attempts(tmp_path, name, written, differs):
    os.utime(write(tmp_path, {"a": "first"}) / "a", (10, 10))
    noted = same_inputs._stamps(str(tmp_path), 10)
    os.utime(write(tmp_path, {name: "other"}) / name, (written, written))
    assert same_inputs._first_difference(str(tmp_path), noted, [(100, 200)]) == (
        f"{tmp_path}/{name}" if differs else None
    )


def test_a_resume_takes_a_mended_file_over_the_jobs_own_and_refuses_a_changed_input(cluster, tmp_path):
    script = "echo filled >>config; echo step >>progress; cat config progress; false"
    folder = cluster.workload("mended", f"nodes: 1\nrun: {script}", {"config": "typo\n", "progress": ""})
    cluster.fab("deploy", folder, "--input", f"DATA=node:{write(tmp_path / 'data', DATA)}", status=1)
    (folder / "config").write_text("right\n")
    assert cluster.fab("resume", "--code", folder, status=1).stdout.split()[-4:] == ["right", "filled", "step", "step"]
    (tmp_path / "data/b").unlink()
    assert "Input DATA has changed since the job began" in cluster.refused("fab", "resume")
