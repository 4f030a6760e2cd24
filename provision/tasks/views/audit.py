"""What `fab audit` prints."""

from collections.abc import Sequence

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.frames import Message
from gpuherd.core.audit_findings import AuditFinding, Verdict
from gpuherd.core.units import format_usd

from ...operations.audit import Audit
from . import console

_LABELS: dict[Verdict, str] = {
    "orphan": "ORPHAN",
    "unverified": "UNVERIFIED",
    "live": "live stack",
    "colleague": "a colleague's",
    "results": "stored results",
    "other": "not gpuherd's",
}


def _usd(usd: float | None) -> str:
    return "unknown" if usd is None else format_usd(usd)


def _monthly(findings: list[AuditFinding]) -> str:
    known = format_usd(sum(each.usd_per_month or 0 for each in findings))
    return f"{known} or more" if any(each.usd_per_month is None for each in findings) else known


def _table(judged: list[tuple[AuditFinding, Verdict]]) -> None:
    """What is free and is no node takes one line for each cluster."""
    rows, free = [], dict[tuple[Verdict, str], list[AuditFinding]]()
    for each, verdict in judged:
        if each.billable or each.kind in ("instance", "local node", "results", "schedules"):
            cost = _usd(each.usd_per_month)
            rows.append((verdict, each.cluster, each.owner, each.place, f"{each.kind} {each.id}", each.detail, cost))
        else:
            free.setdefault((verdict, each.cluster), []).append(each)
    for (verdict, cluster), group in free.items():
        kinds = ", ".join(dict.fromkeys(each.kind for each in group))
        rows.append((verdict, cluster, group[0].owner, group[0].place, f"{len(group)} more", kinds, format_usd(0)))
    rows.sort(key=lambda row: (list(_LABELS).index(row[0]), row[1]))
    headings = ["", "Cluster", "Owner", "Where", "What", "Detail", "A month"]
    cells = [(_LABELS[row[0]], *row[1:]) for row in rows]
    console.print_table(headings, cells, drop=["Owner", "Detail", "Where"], fold=["What", "Detail"])


def _owners(owners: Sequence[Message]) -> None:
    rows = [(each["owner"], _usd(each["spent_usd"]), each["running"], _usd(each["usd_per_month"])) for each in owners]
    console.print_table(["Owner", "Spent so far", "Nodes running", "A month, at this rate"], rows)


def show(done: Audit, owners: Sequence[Message] = ()) -> None:
    if done.judged:
        _table(done.judged)
    if owners:
        _owners(owners)
    places_by_cause: dict[str, list[str]] = {}
    for place, causes in done.problems.items():
        places_by_cause.setdefault(causes[0], []).append(place)
    for cause, places in places_by_cause.items():
        console.warn(f"{', '.join(sorted(places))} could not be searched in full. {cause}")
    orphans = [each for each, verdict in done.judged if verdict == "orphan"]
    if done.leaks:
        console.show(f"{_monthly(done.leaks)} a month goes on things that no live stack is known to hold.")
    elif done.problems:
        console.show("Nothing billable is left without a stack in what could be searched.")
    elif extents := [survey.extent for survey in done.surveys if survey.extent]:
        console.show(f"Nothing billable is left without a stack {' or '.join(extents)}.")
    if orphans:
        running = any(each.running for each in orphans)
        console.show(f"Delete the orphans with: {fab('audit', delete=True, running=running)}")
