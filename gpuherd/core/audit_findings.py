"""Things that exist somewhere because of a cluster, as an audit finds them, and whose they are."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from gpuherd.agent.protocol import store_keys
from gpuherd.core.units import format_size

Verdict = Literal["live", "orphan", "unverified", "colleague", "results", "other"]
RESULTS = "results"


@dataclass(frozen=True)
class AuditFinding:
    kind: str
    id: str
    place: str
    """A region, `global` or `local`."""
    cluster: str = ""
    """Empty for what gpuherd did not make."""
    stack: str = ""
    owner: str = ""
    detail: str = ""
    running: bool = False
    usd_per_month: float | None = 0.0
    """None is unknown, not free."""
    machine: str | None = None
    """For what goes with a machine: its id, or empty if it has lost it. None for what the whole cluster shares."""
    delete: Callable[[], object] | None = field(default=None, compare=False)

    @property
    def billable(self) -> bool:
        return self.usd_per_month != 0


@dataclass(frozen=True)
class Spend:
    """What one owner's clusters have cost so far, the destroyed ones included."""

    owner: str
    clusters: int
    spent_usd: float


@dataclass(frozen=True)
class Survey:
    """What a backend found of any stack's clusters. The default is that of one which leaves nothing behind."""

    findings: list[AuditFinding] = field(default_factory=list)
    extent: str = ""
    """Where it has searched, to end a sentence with, such as `in any region`. Empty if nowhere."""
    problems: dict[str, list[str]] = field(default_factory=dict)
    """For each place that could not be searched in full, why not."""
    caller: str = ""
    """The caller's name among the owners. Empty where all findings are the caller's."""
    kept_at: Callable[[str], str | None] = lambda cluster: None
    """Gives the `state_identity` that a cluster notes in its store: empty if it notes none, None if it has no store."""
    spending: Callable[[], list[Spend]] | None = None
    """Sums up what each owner has spent, where several share an account."""


def stored_size(sizes: Mapping[str, int]) -> str:
    """Of a cluster's part of the store, given each object's size by its key."""
    inputs = sum(size for key, size in sizes.items() if store_keys.INPUTS in key)
    return format_size(sum(sizes.values())) + (f", of which inputs {format_size(inputs)}" if inputs else "")


def judge(finding: AuditFinding, caller: str, live: Mapping[str, Collection[str]], unasked: Collection[str]) -> Verdict:
    """The verdict on a finding.

    `live` has the machines of each cluster that a stack holds. For the `unasked`, Pulumi gave no answer.
    """
    if not finding.cluster:
        return "other"
    if finding.kind == RESULTS:
        return "results"
    if finding.owner != caller:
        return "colleague"
    if finding.cluster in live:
        return "live" if finding.machine is None or finding.machine in live[finding.cluster] else "orphan"
    return "unverified" if finding.cluster in unasked else "orphan"
