"""Work on several nodes at once, keeping each one's result or failure."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from gpuherd.agent.protocol.errors import HerdError

Result = TypeVar("Result")
Item = TypeVar("Item")
MOST_THREADS = 256
"""More than a cluster has nodes, since a job is followed on all of them at once."""


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result | HerdError]:
    """Each item's result or expected failure, in order. The threads are daemons, so that Ctrl-C need not wait."""
    items = list(items)
    results: dict[int, Result | HerdError] = {}
    crashes: list[BaseException] = []
    progress = threading.Semaphore(0)

    def run(first: int) -> None:
        for index in range(first, len(items), MOST_THREADS):
            try:
                results[index] = work(items[index])
            except HerdError as error:
                results[index] = error
            except BaseException as error:
                crashes.append(error)
            progress.release()

    if len(items) == 1:
        run(0)
    else:
        for first in range(min(len(items), MOST_THREADS)):
            threading.Thread(target=run, args=(first,), daemon=True).start()
    for _ in items:
        progress.acquire()
        if crashes:
            raise crashes[0]
    return [results[index] for index in range(len(items))]


def all_or_raise(results: list[Result | HerdError]) -> list[Result]:
    if failures := [result for result in results if isinstance(result, HerdError)]:
        causes = list(dict.fromkeys(failure.cause for failure in failures))
        more = [f"... and {len(causes) - 4} more."] if len(causes) > 4 else []
        raise type(failures[0])("\n".join(causes[:4] + more), failures[0].remedy, failures[0].code)
    return [result for result in results if not isinstance(result, HerdError)]
