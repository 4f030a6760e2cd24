"""Find what still exists, say whose it is and what it costs, and delete what the caller has orphaned."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.protocol.frames import Message
from gpuherd.agent.store import objects
from gpuherd.core.audit_findings import RESULTS, Finding, Verdict, judge
from gpuherd.core.backends.local import audit as local

from ..cluster.stack import Stack
from ..progress import QUIET, Sink
from .live_stacks import live_clusters

LEAK, INCOMPLETE = 1, 2


@dataclass(frozen=True)
class Audit:
    caller: str
    judged: list[tuple[Finding, Verdict]]
    in_use: set[str]
    """The clusters that are live, or may be."""
    problems: dict[str, list[str]]
    """Why a place could not be searched in full."""
    searched_aws: bool

    @property
    def leaks(self) -> list[Finding]:
        return [found for found, verdict in self.judged if verdict in ("orphan", "unverified") and found.billable]

    @property
    def status(self) -> int:
        return LEAK if self.leaks else INCOMPLETE if self.problems else 0


def _aws_settings(stack: Stack) -> tuple[bool, str | None, str | None]:
    """Whether the stack is for AWS, its region and its profile. An audit needs neither a stack nor Pulumi."""
    try:
        spec = stack.spec()
        return spec.backend == "aws", spec.region, stack.aws_profile()
    except HerdError as error:
        if stack.given:
            stack.sink.warn(f"{error.cause} Going by the default AWS profile.")
        return True, None, None


def _kept_at(found: list[Finding], profile: str | None, cluster: str) -> str | None:
    """See `KeptAt`."""
    places = {each.place for each in found if each.cluster == cluster} - {"global"}
    if "local" in places:
        return local.kept_at(cluster)
    from gpuherd.core.backends.aws.account import Account
    from gpuherd.core.backends.aws.bucket import bucket_name, store_address
    from gpuherd.core.backends.aws.s3_store import Objects

    for region in sorted(places):
        try:
            owner = (account := Account(region, profile)).identity.account_id
            store = Objects(account, store_address(bucket_name(owner, region), cluster), owner)
            if settings := objects.read_intact(store, store_keys.SETTINGS):
                return str(settings.get("state", ""))
        except HerdError as error:
            if error.code != "NoSuchBucket":
                return ""
    return None


def audit(stack: Stack, with_aws: bool = True, results: bool = True, abandoned: str = "") -> Audit:
    """`abandoned` is a cluster whose state the caller knows to be nowhere else."""
    caller, searched, profile = "you", False, None
    found: list[Finding] = []
    problems: dict[str, list[str]] = {}
    if with_aws:
        from gpuherd.core.backends.aws.account import Account
        from gpuherd.core.backends.aws.audit import survey

        needed, region, profile = _aws_settings(stack)
        try:
            account = Account(region, profile)
            caller = account.identity.owner
            found, problems = survey(account, results, stack.sink.say)
            searched = True
        except HerdError as error:
            if not needed and error.code == "no-credentials":
                stack.sink.say("There are no AWS credentials, so only this machine is searched.")
            else:
                problems = {"AWS": [" ".join(str(error).split())]}
    found += local.survey(caller)
    own = {each.cluster: each.stack for each in found if each.cluster and each.owner == caller}
    live, unasked = live_clusters(own, stack.base, partial(_kept_at, found, profile))
    unasked.pop(abandoned, None)
    for why in set(unasked.values()):
        stack.sink.warn(
            f"Cannot tell whether a stack holds {', '.join(c for c in unasked if unasked[c] == why)}. {why}"
        )
    judged = [(each, judge(each, caller, live, unasked)) for each in found]
    return Audit(caller, judged, {*live, *unasked}, problems, searched)


def spend_by_owner(stack: Stack, done: Audit) -> list[Message]:
    """For each owner in the AWS account: what has been spent so far, and what the findings cost now."""
    if not done.searched_aws:
        return []
    from gpuherd.core.backends.aws.account import Account
    from gpuherd.core.backends.aws.spend import by_owner

    spends = {each.owner: each for each in by_owner(Account(*_aws_settings(stack)[1:]), stack.sink.warn)}
    found = [each for each, _ in done.judged if each.owner and each.place != "local"]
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
    names = [field.name for field in fields(Finding) if field.name not in ("delete", "machine")]
    found = [{**{name: getattr(each, name) for name in names}, "verdict": verdict} for each, verdict in done.judged]
    return {"found": found, "leaks": len(done.leaks), "unsearched": done.problems}


def deletable(done: Audit, running: bool, results: bool, sink: Sink = QUIET) -> list[Finding]:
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


def delete(findings: list[Finding], agree: Callable[[str], None], sink: Sink = QUIET) -> None:
    """Delete findings, after asking. `agree` is given the question, and raises to call it off."""
    for each in findings:
        sink.say(f"  {each.place}: {each.kind} {each.id} {each.detail}".rstrip())
    if any(each.kind == RESULTS for each in findings):
        sink.warn("Stored results are the only copy of what has not been fetched. `fab jobs` shows which that is.")
    agree(f"Delete these {len(findings)} for good, with whatever is on their disks?")
    stuck = set()
    for each in findings:
        assert each.delete
        try:
            if each.cluster not in stuck:
                each.delete()
                sink.say(f"Deleted {each.kind} {each.id}")
        except HerdError as error:
            sink.warn(f"{each.kind} {each.id} is still there. {error.cause}")
            if each.running:  # It keeps what guards it.
                stuck.add(each.cluster)
