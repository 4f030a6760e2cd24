"""After a takeover, ask the nodes which jobs they have started that the store's journals do not know of.

The last first node may have booked a job and gone before it had mirrored that. Booked anew, the job would run twice.
"""

from __future__ import annotations

from typing import Iterable

from ..jobs.batches import BatchFile
from ..queue import rules
from .crew import Crew
from .messages import Recall, Recalled


def _taken_over(batches: Iterable[BatchFile]) -> list[BatchFile]:
    return [each for each in batches if each.batch.get("is_taken_over")]


class Recaller:
    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self._answered: set[str] = set()

    def ask(self, node: str, unfinished: list[BatchFile]) -> None:
        """Ask a worker that has just joined."""
        journals = [each.journal for each in _taken_over(unfinished)]
        turns = {job: journal.queued for journal in journals for job in journal.not_begun}
        self._answered.discard(node)
        if turns:
            self.crew.tell(node, Recall(turns))
        else:
            self._answered.add(node)

    def hear(self, node: str, answer: Recalled, unfinished: list[BatchFile]) -> set[str]:
        """Returns the jobs that have been booked by this. The caller holds the queue's lock."""
        found = set()
        for batch in _taken_over(unfinished):
            for request in answer.requests:
                if events := rules.missed_start(batch.journal, request):
                    batch.note(*events)
                    found.add(request["about"]["id"])
        self._answered.add(node)
        return found

    def is_waiting(self, unfinished: list[BatchFile]) -> bool:
        """Whether to book nothing yet. A node that has been given up is not waited for."""
        if not any(each.journal.waiting for each in _taken_over(unfinished)):
            return False
        return self.crew.is_open or not self.crew.heard() <= self._answered
