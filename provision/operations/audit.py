"""Find what still exists, say whose it is and what it costs, and delete what the caller has orphaned."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.frames import Message
from gpuherd.core.audit_findings import RESULTS, AuditFinding, Survey, Verdict, judge
from gpuherd.core.backends.interface import all_backends, backend_named

from ..cluster.stack import Stack
from ..progress import QUIET, Sink
from .live_stacks import live_clusters

LEAK, INCOMPLETE = 1, 2


@dataclass(frozen=True)
class Audit:
    caller: str
    judged: list[tuple[AuditFinding, Verdict]]
    in_use: set[str]
    """The clusters that are live, or may be."""
    surveys: list[Survey] = field(default_factory=list)

    @property
    def problems(self) -> dict[str, list[str]]:
        """For each place that could not be searched in full, why not."""
        return {place: causes for survey in self.surveys for place, causes in survey.problems.items()}

    @property
    def leaks(self) -> list[AuditFinding]:
        return [found for found, verdict in self.judged if verdict in ("orphan", "unverified") and found.billable]

    @property
    def status(self) -> int:
        return LEAK if self.leaks else INCOMPLETE if self.problems else 0


def audit(stack: Stack, backend: str = "", results: bool = True, abandoned: str = "") -> Audit:
    """Search every backend, or the one that is named.

    `abandoned` is a cluster whose state the caller knows to be nowhere else.
    """
    kinds = [backend_named(backend)] if backend else all_backends()
    surveys = [kind.survey(stack, results) for kind in kinds]
    caller = next((survey.caller for survey in surveys if survey.caller), "you")
    found: list[AuditFinding] = []
    for survey in surveys:
        found += [each if survey.caller else replace(each, owner=caller) for each in survey.findings]
    found_by = {each.cluster: survey for survey in surveys for each in survey.findings}
    own = {each.cluster: each.stack for each in found if each.cluster and each.owner == caller}
    live, unasked = live_clusters(own, stack.base, lambda cluster: found_by[cluster].kept_at(cluster))
    unasked.pop(abandoned, None)
    for why in set(unasked.values()):
        stack.sink.warn(
            f"Cannot tell whether a stack holds {', '.join(c for c in unasked if unasked[c] == why)}. {why}"
        )
    judged = [(each, judge(each, caller, live, unasked)) for each in found]
    return Audit(caller, judged, {*live, *unasked}, surveys)


def spend_by_owner(done: Audit) -> list[Message]:
    """For each owner in an account that several share: what has been spent so far, and what the findings cost now."""
    spends = {each.owner: each for survey in done.surveys if survey.spending for each in survey.spending()}
    found = [each for survey in done.surveys if survey.spending for each in survey.findings if each.owner]
    return [
        {
            "owner": owner,
            "clusters": spends[owner].clusters if owner in spends else 0,
            "spent_usd": spends[owner].spent_usd if owner in spends else None,
            "running": sum(each.running for each in found if each.owner == owner),
            "usd_per_month": sum(each.usd_per_month or 0 for each in found if each.owner == owner),
        }
        for owner in dict.fromkeys([*spends, *(each.owner for each in found)])
    ]


def as_json(done: Audit) -> Message:
    names = [each.name for each in fields(AuditFinding) if each.name not in ("delete", "machine")]
    found = [{**{name: getattr(each, name) for name in names}, "verdict": verdict} for each, verdict in done.judged]
    return {"found": found, "leaks": len(done.leaks), "unsearched": done.problems}


def deletable(done: Audit, running: bool, results: bool, sink: Sink = QUIET) -> list[AuditFinding]:
    """The findings that `--delete` may remove.

    A cluster with a node that is left running is left whole: its roles and schedule are what guards that node.
    """
    own = [(each, verdict) for each, verdict in done.judged if each.delete and each.owner == done.caller]
    spared = set() if running else {each.cluster for each, verdict in own if verdict == "orphan" and each.running}
    if spared:
        sink.say(f"Leaving {', '.join(sorted(spared))}, where nodes are running. To end those too, add --running.")
    wanted = [each for each, verdict in own if verdict == "orphan"]
    if results:
        wanted += [each for each, verdict in own if verdict == "results" and each.cluster not in done.in_use]
    return [each for each in wanted if each.cluster not in spared]


def delete(findings: list[AuditFinding], agree: Callable[[str], None], sink: Sink = QUIET) -> None:
    """Delete findings, after asking. `agree` is given the question, and raises to call it off."""
    for each in findings:
        sink.say(f"  {each.place}: {each.kind} {each.id} {each.detail}".rstrip())
    if any(each.kind == RESULTS for each in findings):
        sink.warn("Stored results are the only copy of what has not been fetched. `fab jobs` shows which that is.")
    stacks = ", ".join(sorted({each.stack or each.cluster for each in findings}))
    agree(f"Delete these {len(findings)} of {stacks} for good, with whatever is on their disks?")
    stuck = set()
    for each in findings:
        assert each.delete
        try:
            if each.cluster not in stuck:
                each.delete()
                sink.say(f"Deleted {each.kind} {each.id}")
        except HerdError as error:
            sink.warn(f"{each.kind} {each.id} is still there. {error.cause}")
            if each.running or each.usd_per_month is None:  # It may cost money, so it keeps what guards it.
                stuck.add(each.cluster)
