"""Whatever our own parsers are fed, they give a value or a clear error: no traceback, and no hang."""

import contextlib
import io
import json
import struct
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpuherd.agent.files.blobs import Blobs
from gpuherd.agent.guard.ledger_copies import LedgerCopies
from gpuherd.agent.guard.ledgers import read_ledgers, read_limits
from gpuherd.agent.jobs import job_folder, results
from gpuherd.agent.protocol import budget, frames, manifest, store_keys
from gpuherd.agent.protocol.budget import Ledger, Limits
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import file_set, objects
from gpuherd.agent.system import gpus
from gpuherd.agent.telemetry import readings, snapshot, tensorboard
from gpuherd.provision.progress import Meter
from gpuherd.provision.results import download, receiver, stored
from tests.rig import REPO

pytestmark = pytest.mark.heavy
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 10**30) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
ABOUT = {"id": "j", "workload": "w", "nodes": ["node0"], "submitted": 1.0, "cluster": "c"}
REQUEST = {"about": ABOUT, "rank": 0, "checkout": "w", "code": "0", "inputs": {}}
ATTEMPT = {"began": 1.0, "started": 1.0, "ended": 2.0, "exit_code": 0, "hourly_usd": 1.0}
STATE = {"state": "succeeded", "phase": "ended", "reason": "", "ended": 2.0, "attempts": [ATTEMPT]}
ENTRY = {"stamp": [2, 10**9], "mode": 0o100644, "inode": 1, "whole": True, "parts": [[manifest.digest(b"ab"), 2]]}
EVENTS = next((REPO / "tests/provision/report/recorded/two-loaders").rglob("events.*")).read_bytes()[:600]


def spliced(whole):
    """Cut short, or with a stretch replaced."""
    cuts = st.integers(0, len(whole))
    return st.builds(lambda at, junk, on: whole[:at] + junk + whole[on:], cuts, st.binary(max_size=12), cuts)


def altered(value):
    """With one part, at any depth, left out or replaced by any JSON."""
    if not (value and isinstance(value, dict | list)):
        return JSON
    if isinstance(value, list):
        return JSON | st.one_of(
            altered(item).map(lambda new, at=at: [*value[:at], new, *value[at + 1 :]]) for at, item in enumerate(value)
        )
    without = st.sampled_from([{key: each for key, each in value.items() if key != gone} for gone in value])
    return st.one_of(
        JSON, without, *(altered(value[key]).map(lambda new, key=key: {**value, key: new}) for key in value)
    )


def damaged(record):
    return altered(record).map(lambda value: json.dumps(value).encode()) | spliced(json.dumps(record).encode())


@contextlib.contextmanager
def folder_with(files):
    with tempfile.TemporaryDirectory() as name, mock.patch("os.fsync"):
        for path, content in files.items():
            Path(name, path).parent.mkdir(parents=True, exist_ok=True)
            Path(name, path).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        yield Path(name)


def framed(text, payload=b""):
    return struct.pack("!II", len(text), len(payload)) + text + payload


@given(st.binary() | spliced(framed(b'{"do":"put"}', b"data")) | JSON.map(lambda any: framed(json.dumps(any).encode())))
@example(framed(b"[" * 100_000))
@example(b"\xff" * 8)
def test_frames(data):
    with contextlib.suppress(EOFError, frames.Garbled):
        assert isinstance(frames.receive(io.BytesIO(data))[0], dict)


@given(spliced(PACKED := manifest.pack([["a", "0", 1, 0o100644, 0]])))
def test_a_list_of_uploaded_files(data):
    with folder_with({f"blobs/{manifest.digest(PACKED)}": data}) as root, contextlib.suppress(HerdError):
        assert [entry.path for entry in Blobs(root).entries(manifest.digest(PACKED))] == ["a"]


@given(st.binary() | spliced(EVENTS))
def test_event_files(data):
    found = [each for start, end in tensorboard.records(data) for each in tensorboard.scalars(data[start:end])]
    assert all(isinstance(each.value, float) for each in [*found, *tensorboard.scalars(data)])


CELLS = st.sampled_from(["0", "1", " 7", "[N/A]", "nan", "inf", "²", "٣", "0x4", "", "-1", "9" * 400]) | st.text(
    max_size=3
)


@given(st.lists(st.lists(CELLS, max_size=11).map(",".join), max_size=3).map("\n".join))
@example("², GPU-1, 1, 1, 1, name")
def test_what_nvidia_smi_prints(text):
    with mock.patch.object(readings.CardReader, "_ask", return_value=text):
        json.dumps(readings.CardReader(0).read(), allow_nan=False)
    with mock.patch.object(gpus, "smi", return_value=text), mock.patch("shutil.which"), contextlib.suppress(HerdError):
        assert all(isinstance(card.number, int) for card in gpus.installed())
        gpus.occupants(gpus.installed())


@given(spliced(b"time,gpu,name\n1,0,H100\n2,0,H100\n"), spliced(b"step 1,200/3000\nstep 5 40%\n"))
@example(b"\n\n1\n", b"step " + b"9" * 5000 + b" 4%")
@example(b"a\n\0\rb\n", b"")
def test_telemetry_and_logs(table, log):
    tables = {f"jobs/j/telemetry/{name}.v1.csv": table for name in ("gpus", "host", "names")}
    with folder_with(
        {"jobs/j/request.json": REQUEST, "jobs/j/state.json": STATE, "jobs/j/log.txt": log, **tables}
    ) as root:
        assert "now" in snapshot.take(job_folder.JobFolder(root, "j"))


@given(st.tuples(st.just("request.json"), damaged(REQUEST)) | st.tuples(st.just("state.json"), damaged(STATE)))
def test_a_jobs_records(damage):
    name, data = damage
    with folder_with({"jobs/j/request.json": REQUEST, "jobs/j/state.json": STATE, f"jobs/j/{name}": data}) as root:
        (job,) = job_folder.every(root)
        assert download.summary(job.record())["seconds"] is not None
        results.listing(job)


@given(damaged({"request": REQUEST, "state": STATE, "complete": True, "bytes": 2, "files": 1, "left": {}}))
def test_a_record_in_the_store(data):
    with folder_with({store_keys.record("j", "n"): data}) as root:
        copy = stored.StoredCopy(mock.Mock(nodes=[]), objects.Folder(root), "j", "n", 3)
        copy.is_complete(download.summary(copy.observation().record))
        with contextlib.suppress(HerdError):
            receiver.receive(root / "runs/j/n", copy.send, Meter(""))


@given(damaged({"files": {"outputs/a": ENTRY}}), spliced(b'["outputs/a", [2, 1], true]\n["log.txt", [2, 1], false]\n'))
def test_an_index_and_the_notes_of_a_fetch(index, notes):
    prefix = store_keys.file_set("j", "n")
    files = {file_set.index_key(prefix): index, file_set.part_key(prefix, manifest.digest(b"ab")): b"ab"}
    with folder_with({**files, "runs/j/.fetched/n/ledger": notes}) as root, contextlib.suppress(HerdError):
        copy = stored.StoredCopy(None, objects.Folder(root), "j", "n", 3)
        left = receiver.receive(root / "runs/j/n", copy.send, Meter(""))
        assert left or receiver.all_there(root / "runs/j/n")


LEDGER = Ledger("node0", 1.0, "boot", 5.0, 5.0, 2.0, 1.0)._asdict()
LIMITS = Limits("local", 1, 1.0, 20.0, 60.0)._asdict()
COPIES = {"limits": LIMITS, "ledgers": {"k": {"ledger": LEDGER, "written": 1.0}}}


@given(
    st.tuples(st.just(store_keys.ledger("m")), damaged(LEDGER))
    | st.tuples(st.just(store_keys.LIMITS), damaged(LIMITS))
    | st.tuples(st.just("copies"), damaged(COPIES))
)
def test_ledgers_and_limits(damage):
    files = {store_keys.ledger("m"): LEDGER, store_keys.LIMITS: LIMITS, damage[0]: damage[1]}
    with folder_with(files) as root, contextlib.suppress(HerdError):
        store, copies = objects.Folder(root), LedgerCopies(root / "copies")
        limits, entries = read_limits(store, copies), list(read_ledgers(store, copies=copies).values())
        assert budget.spent(limits, entries) >= 0 and limits.reserve > 0
        budget.seconds_left(limits, entries)
        assert budget.idle_for(0, True, entries) <= 0
