import random
import shlex
import subprocess

import pytest

from gpuherd.agent.protocol import advice
from gpuherd.agent.protocol.advice import addressed, fab, pulumi, reconfigure
from gpuherd.agent.protocol.errors import explain
from gpuherd.core.errors import explained

ADDRESSED = [
    (f"Go on with: {fab('resume')}", "Go on with: fab resume --job J --stack s"),
    (f"Run: {fab('resume', all=True)}. Then wait.", "Run: fab resume --all --stack s. Then wait."),
    (f"See: {fab('logs', job='other', stack='t')}", "See: fab logs --job other --stack t"),
    (f"Run: {fab('ssh-config')}", "Run: fab ssh-config --stack s"),
    (f"Run: {fab('deploy', 'w', '--', '--stack', 'x')}", "Run: fab deploy w --stack s -- --stack x"),
    (f"Run: {fab('wait', name='-a')}", "Run: fab wait --name=-a --stack s"),
    (f"Run: {reconfigure('nodes', 2)}", "Run: pulumi config set nodes 2 --stack s && pulumi up --stack s"),
    (f"Check: {pulumi('stack')}", "Check: pulumi stack --stack s"),
    # As the releases stored them.
    (
        "Run fab doctor, and then fab resume builds.",
        "Run fab doctor --stack s, and then fab resume --job J --stack s builds.",
    ),
    ("Use fab deploy.", "Use fab deploy --stack s."),
    ("Set it (then run pulumi up), or not.", "Set it (then run pulumi up --stack s), or not."),
    ("To go on: fab resume --timeout 12h", "To go on: fab resume --timeout 12h --job J --stack s"),
]
LEFT_ALONE = [
    "`fab up` tries others.",
    "See: fab jobs --help",
    "pulumi stack init dev",
    "pulumi login --local",
    "prefab up",
]


@pytest.mark.parametrize(("text", "expected"), ADDRESSED + [(text, text) for text in LEFT_ALONE])
def test_commands_get_the_stack_and_the_job_once(text, expected):
    assert addressed(text, "s", "J") == expected
    assert addressed(expected, "another", "K") == expected


def test_any_name_reaches_the_program_as_it_was_written():
    draw = random.Random(0)
    pieces = [*" '\"$`;&|*.,:()\\\n#!é", "a", "--stack", " fab down", "$(echo no)"]
    names = ["x" + "".join(draw.choices(pieces, k=draw.randint(0, 5))) for _ in range(300)]
    lines = [addressed(f"Run: {fab('cancel', name=name)}. Then wait.", "org/my stack") for name in names]
    script = "\n".join(line.removeprefix("Run: ").removesuffix(". Then wait.") for line in lines)
    heard = subprocess.check_output(["bash"], input=f"fab() {{ printf '%s\\0' \"$@\"; }}\n{script}", text=True)
    expected = [word for name in names for word in ("cancel", "--name", name, "--stack", "org/my stack")]
    assert heard.split("\0")[:-1] == expected


def test_an_error_is_aimed_at_the_stack_that_it_came_from():
    for stack in ("one", "two"):
        error = explain(OSError(28, "No space left on device"))
        with pytest.raises(type(error)), explained(stack):
            raise error
        assert shlex.split(error.remedy)[-4:] == ["fab", "clean", "--stack", stack]


def test_every_task_is_known():
    from gpuherd.provision import tasks

    assert sorted(advice.TASKS) == sorted(getattr(tasks, name).name for name in tasks.__all__)
