"""The decorator that makes a function a `fab` task, without the surprises of Fabric's argument parsing."""

import gc
import inspect
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.tasks import Task

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.errors import explained

from . import fabric_flags, parse_errors, user_errors
from .views import console

parse_errors.install()
fabric_flags.install()
user_errors.install()
# Invoke turns Python's bytecode cache off. After `git pull` or uv's install, every command would compile gpuherd.
sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)

INTERRUPTED = 130
SHARED_HELP = {
    "stack": "The Pulumi stack (default: the selected one).",
    "json": "Print only JSON on standard output.",
    "job": "A job's id, its end or its name (default: the running job, else the latest).",
    "node": "A node, like node1.",
    "name": "All the jobs with this name.",
}
Body = Callable[..., int | None]


def task(*, alone: bool = False, bare: str = "", **help: str) -> Callable[[Body], Task[Any]]:
    """Keywords describe the function's parameters, and what it returns is the exit status.

    A parameter with no default is positional, and one whose default is `()` may be repeated.
    With `alone`, no word may follow the arguments: in `fab run echo stop`, `stop` must not run as a task.
    The option named by `bare` may come without a value, and is then True.
    A parameter `args` is no option, and is given the words after `--`.
    """

    def decorate(body: Body) -> Task[Any]:
        name = body.__name__.replace("_", "-")
        parameters = dict(inspect.signature(body).parameters)
        takes_args = bool(parameters.pop("args", None))
        repeated = [key for key, parameter in parameters.items() if parameter.default == ()]

        def run(context: Context, **arguments: Any) -> None:
            _check_words(name, [arguments[key] for key in made.positional], made if alone else None)
            if takes_args:  # Invoke joins them into one text.
                arguments["args"] = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
            if status := _call(body, arguments):
                raise Exit(code=status)

        first = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        rest = [each.replace(default=None) if key in repeated else each for key, each in parameters.items()]
        run.__signature__ = inspect.Signature([first, *rest])  # type: ignore[attr-defined]
        run.__name__, run.__doc__ = body.__name__, body.__doc__
        texts = {key: text for key, text in (SHARED_HELP | help).items() if key in parameters}
        made = fabric_flags.OwnTask(
            run, name=name, help=texts, iterable=repeated, optional=bare.split(), auto_shortflags=False
        )
        made.takes_args = takes_args
        return made

    return decorate


def _call(body: Body, arguments: dict[str, Any]) -> int | None:
    gc.freeze()  # Or the collector walks through all of Fabric and paramiko, again and again, and once more at exit.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's text, in a locale that cannot show it.
    stack = arguments.get("stack") or ""
    try:
        with explained(stack), console.about(stack):
            return body(**arguments)
    except HerdError as error:
        raise Exit(console.fitted(f"Error: {error}", sys.stderr), 1) from None
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As in `fab logs | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        gc.freeze()  # Or the collector walks through all that the task has loaded, at exit.


def _check_words(name: str, positionals: list[str], alone: Task[Any] | None) -> None:
    for value in positionals:
        if value in ("--help", "-h"):
            from fabric.main import make_program

            make_program().run([sys.argv[0], "--help", name])
        if value.startswith("-"):
            raise Exit(f"fab {name} has no option {value}. See: fab {name} --help", 2)
    if alone is not None and name in sys.argv:
        takes_value = {f"--{argument.names[0]}": argument.takes_value for argument in alone.get_arguments(True)}
        words, loose = iter(sys.argv[sys.argv.index(name) + 1 :]), []
        options: list[str] = []
        for word in words:
            if takes_value.get(word):
                options += [word, next(words, "")]
            elif word.partition("=")[0] in takes_value:
                options.append(word)
            else:
                loose.append(word)
        if len(loose) > len(positionals):
            raise Exit(f"Nothing was run. Quote the command as one word: {fab(name, ' '.join(loose), *options)}", 2)
