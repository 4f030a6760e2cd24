"""End a task of the user's own with a message when the cluster or a group's command fails, not with a traceback."""

from typing import Any

from fabric.exceptions import GroupException
from fabric.executor import Executor
from invoke.exceptions import Exit, UnexpectedExit

from gpuherd.agent.protocol.errors import HerdError


def _failure(host: str, error: BaseException) -> str:
    if not isinstance(error, UnexpectedExit):
        return f"{host}: {error}"
    result = error.result
    unseen = result.tail("stderr").strip() if "stderr" in result.hide else ""
    return f"{host}: `{result.command}` exited with status {result.exited}. {unseen}".rstrip()


def install() -> None:
    """Fabric explains one connection's failed command, but not a group's."""
    plain = Executor.execute

    def execute(executor: Any, *tasks: Any) -> Any:
        try:
            return plain(executor, *tasks)
        except HerdError as error:
            raise Exit(f"Error: {error}", 1) from None
        except GroupException as error:
            lines = (_failure(connection.host, each) for connection, each in error.result.failed.items())
            raise Exit("\n".join(sorted(lines)), 1) from None

    Executor.execute = execute
