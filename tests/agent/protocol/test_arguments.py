"""Arguments reach a real bash script as they were typed."""

import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuherd.agent.protocol import arguments
from gpuherd.agent.protocol.errors import WorkloadError


def received(script, args, **variables):
    """The arguments of `show`, each time that the script calls it."""
    script = "show() { printf '%s\\0' \"$@\"; printf '\\1'; }\n" + arguments.script_with(script, args, variables)
    done = subprocess.run(["/bin/bash", "-ec", script], env={"PATH": "/usr/bin:/bin", **variables}, capture_output=True)
    assert not done.returncode, done.stderr
    return [call.split("\0")[:-1] for call in done.stdout.decode().split("\1")[:-1]]


@pytest.mark.parametrize(
    ("script", "calls"),
    [
        ("show a", ["a X"]),
        ("show a\nshow b;\n\n# $1 is not used\n", ["a", "b X"]),
        ("true && show 'a#' \\\n  b  # why", ["a# b X"]),
        ("show a 2>&1 | tee /dev/null", ["a X"]),
        ("echo | show '$1'", ["$1 X"]),
        ('show "$@" a\nshow b', ["X a", "b"]),
        ('for n in 1 2; do show "$1"; done', ["X", "X"]),
        ("if true; then :; fi\nshow done $(echo a)", ["done a X"]),
    ],
)
def test_they_go_where_the_script_says_or_else_to_its_last_command(script, calls):
    assert [" ".join(call) for call in received(script, ["X"])] == calls


@pytest.mark.parametrize("script", ["for n in 1; do a; done", "a &\nwait", "a &", "(\na\n) >log", "a <<E\ntext\nE"])
def test_a_script_with_no_last_command_is_asked_where_they_go(script):
    with pytest.raises(WorkloadError, match=r'"\$@"'):
        arguments.script_with(script, ["X"])
    assert arguments.script_with(script, []) == script


@settings(max_examples=25)
@given(st.lists(st.text("a '\"\\$`*;\n{}#é", max_size=6), min_size=1, max_size=4))
def test_any_text_stays_text(args):
    assert received("show", args) == [args]


def test_only_a_variables_name_in_braces_is_its_value():
    args = ["--lr={LR}/{LR}", "${LR}", "{other}", json.dumps({"LR": 1})]
    expected = ["--lr=$(a) b/$(a) b", *args[1:]]
    assert received("show", args, LR="$(a) b") == [expected] == [arguments.filled_in(args, {"LR": "$(a) b"})]


def test_overrides_follow_the_arguments_once():
    values = {"LR": "1", "model.lr": "2", "+seed": "3", "hydra/launcher": "x"}
    once = arguments.with_overrides(["model.lr=0", "-m"], values)
    assert once == arguments.with_overrides(once, values) == ["-m", "model.lr=2", "+seed=3", "hydra/launcher=x"]
    assert arguments.variables(values) == {"LR": "1"}


@pytest.mark.parametrize(
    ("before", "changes", "after"),
    [
        ("data --epochs 3 --lr -1", "--epochs=5 --amp", "data --epochs=5 --lr -1 --amp"),
        ("data --sizes 1 2 -v", "other --sizes 3", "other --sizes 3 -v"),
        ("a=1 b=2", "b=3 c=4", "a=1 b=3 c=4"),
        ("--opt a=1 --opt b=2 -v", "--opt c=3", "--opt c=3 -v"),
    ],
)
def test_a_change_replaces_only_the_options_that_it_names(before, changes, after):
    assert arguments.changed(before.split(), changes.split()) == after.split()


def test_a_table_shows_each_option_with_its_value():
    found = arguments.by_name(["data", "--lr=1", "a.b=2", "--sizes", "1", "2", "--amp"])
    assert found == {"args": "data", "--lr": "1", "a.b": "2", "--sizes": "1 2", "--amp": "on"}
