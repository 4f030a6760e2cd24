import os
import subprocess
import sys
import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuherd.agent.system import processes
from gpuherd.agent.system.process_runner import Mask
from gpuherd.provision.tasks.views.logs import LogPrinter
from tests.rig import until


def chopped(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(edges)]


@given(st.lists(st.text("ab", min_size=2, max_size=4), min_size=1, max_size=2), st.text("ab "), st.lists(st.integers()))
def test_masking_does_not_depend_on_where_the_stream_is_split(secrets, text, cuts):
    whole, piecewise = Mask(secrets), Mask(secrets)
    expected = whole.feed(text.encode()) + whole.feed(b"")
    assert b"".join(map(piecewise.feed, [*chopped(text.encode(), cuts), b""])) == expected
    assert not any(secret.encode() in expected for secret in secrets)


def test_one_long_line_of_a_key_is_masked_and_a_brace_is_not():
    assert Mask(['{\n"key": "0123456789abcdef"\n}']).feed(b'{ "key": "0123456789abcdef" x\n') == b"{ *** x\n"


def test_a_labelled_log_is_the_same_wherever_it_is_split(capsysbinary):
    data = b"one\r\n10%\r20%\rdone\n\n\xff end"
    for cut in range(len(data)):
        printer = LogPrinter("n")
        for piece in chopped(data, [cut]):
            printer.feed("log.txt", piece)
        printer.close()
        assert capsysbinary.readouterr().out == b"n | one\r\nn | 10%\rn | 20%\rn | done\nn | \nn | \xff end\n"


@pytest.mark.parametrize(("data", "added"), [(b"a\nlast", b"\n"), (b"99%\r", b"\n"), (b"a\n", b""), (b"", b"")])
def test_a_terminal_leaves_the_last_line_of_a_log_before_the_next_message(capsysbinary, monkeypatch, data, added):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    printer = LogPrinter("")
    printer.feed("log.txt", data)
    printer.feed("log.txt", b"")
    printer.close()
    assert capsysbinary.readouterr() == (data, added)


def test_a_new_family_is_found_without_a_look_at_older_processes(monkeypatch):
    family, looked_at, inspect = processes.NewFamily("OWN_MARKER=yes"), [], processes.inspect
    monkeypatch.setattr(processes, "inspect", lambda pid: looked_at.append(pid) or inspect(pid))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={**os.environ, "OWN_MARKER": "yes"}) as child:
        assert [each.pid for each in until(family.members)] == [child.pid]
    assert os.getpid() not in looked_at


def test_a_process_that_starts_later_is_among_those_since_then_and_one_seen_long_ago_is_not():
    began = time.time()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in processes.ids_since(began)
        assert child.pid not in processes.ids_since(time.time() + 60)
