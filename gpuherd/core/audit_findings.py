"""Things that exist somewhere because of a cluster, as an audit finds them, and whose they are."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from gpuherd.agent.protocol import store_keys
from gpuherd.core.units import format_size

Verdict = Literal["live", "orphan", "unverified", "colleague", "results", "other"]
RESULTS = "results"


@dataclass(frozen=True)
class Finding:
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


def stored_size(sizes: Mapping[str, int]) -> str:
    """Of a cluster's part of the store, given each object's size by its key."""
    inputs = sum(size for key, size in sizes.items() if store_keys.INPUTS in key)
    return format_size(sum(sizes.values())) + (f", of which inputs {format_size(inputs)}" if inputs else "")


def judge(finding: Finding, caller: str, live: Mapping[str, Collection[str]], unasked: Collection[str]) -> Verdict:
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
