"""Event files as TensorBoard's own writer makes them, and telemetry files in any state."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from gpuherd.agent.telemetry import metric_logs, sampler, tensorboard
from gpuherd.agent.telemetry.run_reader import Reader
from gpuherd.provision.report import curves
from gpuherd.provision.report.run import read_table
from tests.made_up_runs import scalar_record


def write(path, events):
    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=1, file_version="brain.Event:2").SerializeToString())
        for time, step, values in events:
            writer.write(Event(wall_time=time, step=step, summary=Summary(value=values)).SerializeToString())
    return path


def points(*files):
    """As read at home, which must be as on a node."""
    found = []
    for decode in (curves.decode_events, tensorboard.points):
        reader = Reader({}, decode=decode)
        reader.update({f"outputs/{file.name}": str(file) for file in files}, "", [], True)
        read = curves.of_run(reader.runs()[-1])
        found.append({curve.tag: list(zip(curve.time, curve.step, curve.value, strict=True)) for curve in read})
    assert found[0] == found[1]
    return found[0]


KINDS = {
    "plain": lambda tag, value: [Summary.Value(tag=tag, simple_value=value)],
    "tensor": lambda tag, value: [Summary.Value(tag=tag, tensor=make_tensor_proto(np.float32(value)))],
    "double": lambda tag, value: [Summary.Value(tag=tag, tensor=make_tensor_proto(np.float64(value)))],
    "beside others": lambda tag, value: [
        Summary.Value(tag="picture", image=Summary.Image(encoded_image_string=scalar_record("inside", 1, 1, 1) * 9)),
        Summary.Value(tag="vector", tensor=make_tensor_proto(np.ones(1, np.float32))),
        Summary.Value(tag=tag, simple_value=value),
    ],
}
TAGS = st.sampled_from(["a", "loss/träin", "x" * 150])
STRIDES = st.sampled_from([1, 127, 20_000, 2**33])


@settings(max_examples=40)
@given(st.lists(st.tuples(TAGS, st.sampled_from(list(KINDS)), STRIDES, st.floats(width=32, allow_nan=False))))
def test_every_scalar_is_read_as_it_was_written(tmp_path_factory, written):
    events, expected, step = [], {}, 0
    for time, (tag, kind, stride, value) in enumerate(written, start=1):
        step += stride
        events.append((time, step, KINDS[kind](tag, value)))
        expected.setdefault(tag, []).append((time, step, value))
    assert points(write(tmp_path_factory.mktemp("events") / "tfevents", events)) == expected


def test_damage_costs_only_the_records_that_it_touches(tmp_path):
    records = [scalar_record("loss", step, step, step) for step in range(1, 8)]
    (path := tmp_path / "tfevents").write_bytes(
        b"".join([*records[:2], bytes(99), records[2], b"\xff" * 5 + records[3][5:], *records[4:6], records[6][:-9]])
    )
    assert [step for _, step, _ in points(path)["loss"]] == [1, 2, 3, 5, 6]


def test_records_that_straddle_blocks_are_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(metric_logs, "_EVENT_BLOCK", 100)
    path = write(tmp_path / "tfevents", [(n + 1, n, KINDS["beside others"]("loss", n)) for n in range(50)])
    assert points(path)["loss"] == [(n + 1, n, n) for n in range(50)]


def test_a_resumed_run_replaces_the_steps_that_it_does_again(tmp_path):
    first = write(tmp_path / "b.tfevents", [(n, n, KINDS["plain"]("loss", 1)) for n in (1, 2, 3, 4)])
    second = write(tmp_path / "a.tfevents", [(10 + n, n, KINDS["plain"]("loss", 2)) for n in (3, 4, 5)])
    assert [point[1:] for point in points(second, first)["loss"]] == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]


def test_points_logged_with_no_step_are_counted(tmp_path):
    path = write(tmp_path / "tfevents", [(n, 0, KINDS["plain"]("loss", n)) for n in (1, 2, 3)])
    assert points(path)["loss"] == [(1, 1, 1), (2, 2, 2), (3, 3, 3)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("newline", "end"), [("\n", "\n"), ("\r\n", "\r\n"), ("\n", "")])
def test_telemetry_reads_the_same_after_a_spreadsheet_has_saved_it(tmp_path, encoding, newline, end):
    (path := tmp_path / "host.csv").write_bytes(
        (newline.join(["time,a,b,c", "1,,,", "2,3,4,5"]) + end).encode(encoding)
    )
    table = read_table(path)
    np.testing.assert_equal([table[name] for name in "abc"], [[np.nan, 3], [np.nan, 4], [np.nan, 5]])


@pytest.mark.parametrize("torn", [b"2", b"2,7", b"2,\0\0\0", b"\xff"])
def test_a_row_torn_by_a_power_cut_is_dropped(tmp_path, torn):
    sampler.append(path := tmp_path / "host.csv", [{"time": 1, "cpu": 50}])
    path.write_bytes(path.read_bytes() + torn)
    sampler.append(path, [{"time": 3, "cpu": 75}])
    assert read_table(path)["cpu"].tolist() == [50, 75]
