"""Every command that the source suggests is a value from `advice`, and one that would run."""

import ast
import re

from gpuherd.agent.protocol import advice
from gpuherd.provision import tasks
from tests.rig import REPO

MAKERS = {"fab", "pulumi", "set_config", "remove_config", "reconfigure"}
SOURCES = {
    str(path.relative_to(REPO / "gpuherd")): path.read_text()
    for top in ("agent", "core", "infra", "provision")
    for pattern in ("*.py", "*.html")
    for path in (REPO / "gpuherd" / top).rglob(pattern)
    if path.name != "advice.py"
}
TREES = {name: ast.parse(text) for name, text in SOURCES.items() if name.endswith(".py")}
COMMAND = rf"(?:fab (?:{'|'.join(advice.TASKS)})|pulumi (?:up|destroy|cancel|config|stack|login|refresh))(?![\w-])"
BARE = re.compile(rf"(?<![\w`]){COMMAND}|\b[Rr]un:? `{COMMAND}")
"""In backticks a command is only mentioned, unless the user is told to run it."""


def bare_strings(tree):
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and id(node) not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str) and BARE.search(node.value)]


def is_advice(node):
    return isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("advice.") in MAKERS


def everywhere(kind):
    return [(name, node) for name, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def test_no_advice_is_a_bare_string():
    found = {name: bare_strings(TREES[name]) if name in TREES else BARE.findall(text) for name, text in SOURCES.items()}
    assert {name: strings for name, strings in found.items() if strings} == {}


def test_a_bare_string_would_be_found():
    source = """say(f"See: fab logs --job {job}", "Run `pulumi up` first.", "`fab up` tries others.", f"{fab('up')}")"""
    assert sorted(bare_strings(ast.parse(source))) == ["Run `pulumi up` first.", "See: fab logs --job "]


def test_a_suggested_task_has_the_options_that_it_is_given():
    options = {
        each.name: {argument.name for argument in each.get_arguments(True)}
        for each in map(vars(tasks).get, tasks.__all__)
    }
    calls = [
        (name, call)
        for name, call in everywhere(ast.Call)
        if is_advice(call) and ast.unparse(call.func).endswith("fab")
    ]
    calls = [(name, call) for name, call in calls if isinstance(call.args[0], ast.Constant)]
    assert len(calls) > 100
    for name, call in calls:
        given = {keyword.arg for keyword in call.keywords if keyword.arg}
        assert given <= options[call.args[0].value], f"{name}: {ast.unparse(call)}"


def test_a_command_ends_its_clause_so_that_it_can_be_read_back():
    for name, text in everywhere(ast.JoinedStr):
        for part, after in zip(text.values, text.values[1:], strict=False):
            if isinstance(part, ast.FormattedValue) and is_advice(part.value):
                assert re.match(
                    r"[.,;)]( |\n|$)|\)|\n| && ", getattr(after, "value", "") if isinstance(after, ast.Constant) else ""
                ), f"{name}: {ast.unparse(text)}"


def test_no_task_prints_advice_past_the_console_which_adds_the_stack():
    for name, call in everywhere(ast.Call):
        if name.startswith("provision/") and name != "provision/tasks/init.py" and ast.unparse(call.func) == "print":
            assert not any(map(is_advice, ast.walk(call))), f"{name}: {ast.unparse(call)}"
