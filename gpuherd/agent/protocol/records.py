"""The records of a job, as they cross the wire and lie on disk, and the one function that reads any record."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence, TypedDict, TypeVar

Record = TypeVar("Record")
FINAL = ("succeeded", "failed", "cancelled", "interrupted", "unknown")
"""A job is `unknown` when it no longer runs and its record is damaged."""
ARRAY_TASK = "SLURM_ARRAY_TASK_ID"
"""The value in which the jobs differ, where a batch script's header asks for an array."""
GRACE = 60.0
"""Seconds between SIGTERM and SIGKILL."""


def decode(kind: type[Record], values: Mapping[str, Any]) -> Record:
    """Read a record of any kind.

    Unknown keys are ignored, so that a later release can add some. A dict keeps them for when it is written back.
    """
    known = getattr(kind, "_fields", None) or getattr(kind, "__dataclass_fields__", values)
    return kind(**{key: value for key, value in values.items() if key in known})


class Outcome(NamedTuple):
    """How a job ended, or why it waits."""

    state: str
    exit_code: int | None = None
    reason: str = ""
    remedy: str = ""
    node: str = ""
    """Where it happened first."""
    retry: bool = False
    """Another attempt could do better."""
    cause: str = ""
    """`reason` as a code for programs. docs/python.md lists them."""

    def as_state(self, ended: float | None = None) -> JobState:
        """The part of a job's state that says this. `ended` is None for a job that has not."""
        return {
            "state": self.state,
            "exit_code": self.exit_code,
            "reason": self.reason,
            "remedy": self.remedy,
            "node": self.node,
            "cause": self.cause,
            "ended": ended,
        }


class Hardware(TypedDict, total=False):
    instance_type: str
    spot: bool
    region: str | None
    link_gbps: float | None


class GitState(TypedDict):
    commit: str | None
    branch: str | None
    dirty: bool


class Stage(TypedDict):
    """What an attempt is to run with."""

    vars: dict[str, str]
    args: list[str]


class BatchScript(TypedDict):
    """A user's own batch script. Its text is the job's `command`."""

    file: str
    options: dict[str, str]
    """What its header asks of sbatch."""


class Experiment(TypedDict, total=False):
    """Where a job's result came from, and how to read it. The first release's jobs have none of this."""

    name: str | None
    git: GitState | None
    code_digest: str
    input_digests: dict[str, str | None]
    """None where the content is not known: a web address, or a path on the node."""
    workload_file: str
    own_command: bool
    """It runs its workload's `run`, and not a `--command`."""
    batch_script: BatchScript
    """On Slurm it runs on the first of the nodes that it needs, which is then the only one in `nodes`."""
    slurm_calls: list[str]
    """Which of `sbatch` and `srun` its scripts name."""
    owner: str
    """The user name of whoever deployed it."""
    rerun_of: str
    leave: list[str]
    """The results that come home only when they are asked for."""
    stages: list[Stage]
    """For a rerun: the values of each attempt that has to succeed before the one with the job's own `vars`."""
    metrics: dict[str, str]
    rank_by: str
    args: list[str]
    """The script's arguments, with the overrides among its `vars`."""
    sample_seed: int
    """That from which its sweep's values were drawn."""


class Exclusiveness(TypedDict, total=False):
    whole: bool
    """It has the cluster to itself, and runs on the first of its nodes."""


class Needs(Exclusiveness):
    """What a job takes: so many nodes, and the rest on each."""

    nodes: int
    gpus: float | str | list[int]
    """A count, a share of one card, the cards' numbers, `all`, or `one` for a card where there are any."""
    cpus: float
    memory: int
    """In bytes."""


class StopEarly(TypedDict):
    metric: str
    lower_is_better: bool


class Loss(TypedDict):
    """A time that a job lost a spot node, and was queued again for it."""

    at: float
    """When the job ended. With no notice, when it was last mirrored."""
    node: str
    cause: str
    has_saved: bool
    """The store has something that it saved in that turn."""
    work_seconds: float
    """For how long its script had run since it last saved."""


class Scheduling(TypedDict, total=False):
    """What the queue goes by. `upgraded` adds it where a release stored none."""

    needs: Needs
    queued: float
    """When it was last put in the queue. Of two records of a job, that with the later time counts."""
    sweep: str
    """The id of its sweep's first job."""
    stop_early: StopEarly
    node_share: float
    """The part of its nodes that it pays for, added up: 0.25 for one of four GPUs. Set when it starts."""
    slurm_options: dict[str, str]
    """The workload's own `sbatch` options."""
    losses: list[Loss]


class JobDescription(Hardware, Experiment, Scheduling):
    """What the user asked for, and where it runs."""

    id: str
    workload: str
    source: str
    command: str
    environment: str
    vars: dict[str, str]
    inputs: dict[str, str]
    secrets: list[str]
    nodes: list[str]
    """Empty until it first starts. In runs/, the results of the first are in node0/, whatever its name."""
    gpus_asked: str | float | list[int]
    timeout: float | None
    hang_timeout: float | None
    retries: int
    submitted: float
    cluster: str
    backend: str
    hourly_usd: float


class SpotPricing(TypedDict, total=False):
    on_demand_usd: float
    """What an hour would have cost on demand. It is there when `hourly_usd` is a spot price."""


class Attempt(SpotPricing):
    began: float
    started: float | None
    """When the set-up was over and the script began."""
    ended: float | None
    exit_code: int | None
    hourly_usd: float
    code_digest: str | None
    vars: dict[str, str]
    """The values that it ran with."""
    args: list[str]
    succeeded: bool
    """On all of its nodes."""


class GpuRecord(TypedDict):
    number: int
    uuid: str
    name: str
    driver: str
    memory_mib: float | None
    capability: float | None


class Allocation(TypedDict, total=False):
    """What Slurm has given a job, or when it expects to."""

    id: str
    """As squeue shows it."""
    number: str
    """As srun wants it. The two differ in an array."""
    expected_start: float | None
    hosts: str
    gpus: int
    """On all nodes together."""
    restarts: int
    fruitless: int
    """The allocations in a row that were cut short with nothing new saved."""
    files: int
    """How many its first node had saved at its end."""


class JobState(TypedDict, total=False):
    """state.json. It has no keys once the job's folder is gone."""

    version: int
    state: str
    phase: str
    exit_code: int | None
    reason: str
    remedy: str
    cause: str
    node: str
    ended: float | None
    cleaned: bool
    unmirrored: bool
    """It was cleaned off the node before a store had all of its files."""
    saved_at: float | None
    """Of an interrupted spot job: when it last wrote anything that it could go on from."""
    behind: str | None
    """The job that it waits for, if it waits for room."""
    missing_metric: str
    """Says that the job reports other metrics than that of `--stop-early`."""
    hung_since: float | None
    """Set while the job has shown nothing new for so long that it has probably hung."""
    attempt: int
    attempts: list[Attempt]
    gpus: list[GpuRecord]
    neighbours: list[str]
    """The jobs that have shared a card with it."""
    handed: dict[str, str]
    """The digests of the inputs that it has run on."""
    by_hand: float
    """When a shell in the job was last opened or closed after its end."""
    logged: dict[str, int]
    """The size of each log when the job was last queued."""
    allocation: Allocation


class JobRecord(JobDescription, JobState):
    """All that a node knows of a job."""


def folder_name(job: str, node: str) -> str:
    """Of a job's folder for one of its nodes, where they all share one disk."""
    return job if node == "node0" else f"{job}@{node}"


def upgraded(about: JobDescription) -> JobDescription:
    """A description as it is written now. Releases stored no needs for a job that had the cluster to itself."""
    if "needs" in about or not about["nodes"]:
        return about
    count = len(about["nodes"])
    needs = Needs(nodes=count, gpus=about.get("gpus_asked", "all"), cpus=0, memory=0, whole=True)
    return {**about, "needs": needs, "queued": 0.0, "node_share": count}


def attempts_of(about: JobDescription, state: JobState) -> list[Attempt]:
    """A job's attempts as they are written now. Releases stored only the values of the last."""
    found: list[Attempt] = []
    for attempt in state.get("attempts", ()):
        if "vars" not in attempt:
            attempt = {**attempt, "vars": about.get("vars", {}), "succeeded": attempt.get("exit_code") == 0}
        found.append({**attempt, "args": attempt.get("args", [])})
    return found


def record_of(about: JobDescription, state: JobState) -> JobRecord:
    record: JobRecord = {**upgraded(about), **state, "attempts": attempts_of(about, state)}
    if state.get("handed"):
        record["input_digests"] = {**about.get("input_digests", {}), **state["handed"]}
    return record


def is_concurrent(job: JobDescription) -> bool:
    """Whether it runs beside other jobs."""
    return "needs" in job and not job["needs"].get("whole")


def has_started(job: JobDescription) -> bool:
    """Whether its nodes have it, as it was last queued. Until then only the queue does."""
    return "node_share" in job or "needs" not in job


def time_and_cost(attempts: Sequence[Attempt], now: float) -> tuple[float, float]:
    """The seconds and dollars of these attempts, set-up included. One that has not ended counts up to `now`."""
    seconds = usd = 0.0
    for attempt in attempts:
        length = (attempt["ended"] or now) - attempt["began"]
        seconds += length
        usd += length * attempt["hourly_usd"] / 3600
    return seconds, usd


class JobSummary(JobRecord):
    """A job's record with its time and cost, as in job.json."""

    seconds: float
    cost_usd: float


class StopRequest(TypedDict, total=False):
    state: str
    reason: str
    cause: str
    grace: float


class InputSource(TypedDict, total=False):
    kind: str
    """`upload`, `download`, `node` for a `path` that is already there, or `job` for one in that `job`'s outputs."""
    job: str
    path: str
    key: str
    """Names its folder on a node. For a `job`, it is the digest that the outputs have, or must have."""
    member: str
    """The file in that folder, if the input is one file."""
    inside: str
    """Its path in the workload's folder, if it lies there."""
    version: str
    """The digest that a download has to have, as for a rerun."""


class Recipe(TypedDict, total=False):
    """How to make an environment. Equal recipes share one build. `kind` says which of the other keys it has."""

    kind: str
    name: str
    torch: bool
    extra: list[str]
    python: str | None
    folder: str
    lines: list[str]
    constraints: list[str]
    links: list[str]
    editable: bool
    local: str
    """A digest of the workload's own files that decide what is installed."""
    options: list[str]
    """Words for `uv pip install`."""
    bare: list[str]
    """Lines to install last, without their dependencies."""
    extras: list[str]
    groups: list[str]
    setup: str
    locked: bool
    relock: bool
    """uv.lock may be behind pyproject.toml."""
    package: bool
    project: str
    channels: list[str]
    packages: list[str]
    variables: dict[str, str]
    advice: str
    version: str
    image: str
    path: str
    text: str


class BuildOptions(TypedDict, total=False):
    """What a request from the first release lacks."""

    login: bool
    venvs: list[str]
    """The folders of the workload that are virtual environments on the user's machine."""
    cards: list[Sequence[Any]]
    """Those that the scheduler has booked for the job, each a `Gpu`."""
    allotted_cores: int
    """The cores that Slurm has given the job on this node. Only a job in an allocation has this key."""
    lane: int
    """No other running job has this number, so none picks the same ports."""
    booking: dict[str, Any]
    """On spot, the journal's event that gave the job its nodes, in case that is lost with the first node."""
    seconds_run: float
    """The part of its timeout that it had used when it lost a spot node."""
    asks: Scheduling
    """For a server that has to ask a scheduler for its place."""
    elsewhere: bool
    """The `cards` are those of another machine."""


class BuildRequest(BuildOptions):
    """What a node needs in order to lay out a workload and its environment."""

    code: str
    """The digest of its manifest."""
    ignored: Sequence[str]
    checkout: str
    environment: Recipe
    inputs: dict[str, InputSource]


class JobRequest(BuildRequest):
    """All that a node needs to run a job, as in request.json."""

    about: JobDescription
    rank: int
    address: str
    """The first node's."""
    defaults: dict[str, str]
    machines: list[str]
    """For each node, a name that is equal for nodes on one machine."""


class GpuShare(NamedTuple):
    """The GPUs of a node that is number `place` of a job's `sharers` nodes on its machine."""

    asked: str | float | list[int]
    place: int = 0
    sharers: int = 1

    @classmethod
    def of(cls, asked: str | float | list[int], machines: list[str], rank: int) -> GpuShare:
        return cls(asked, machines[:rank].count(machines[rank]), machines.count(machines[rank]))


class Contact(TypedDict, total=False):
    """How to reach the supervisor on a job's first node. Empty if it is the only one."""

    addresses: list[str]
    port: int
    token: str
    certificate: str
    """The listener's. Without one it is reached only over loopback, with no TLS."""


class Secrets(TypedDict, total=False):
    """What comes with a request and is never written to a node's disk."""

    secrets: dict[str, str]
    addresses: dict[str, dict[str, str]]
    """Where to download each file of each input. An address can hold a signature."""
    contact: Contact
    head: Contact
    """The scheduler, whose node has the job's code and uploads. Empty on that node."""
    vars: dict[str, str]
    """For a server, which has no request.json."""


class LaunchPlan(TypedDict, total=False):
    """launch.json: how to start the script, or the `cause`, `remedy` and `code` of a set-up that failed."""

    folder: str
    variables: dict[str, str | None]
    wrapper: list[str]
    inputs: dict[str, str]
    gpus: list[GpuRecord]
    handed: dict[str, str]
    image: str
    cleanup: list[str]
    secret_files: list[str]
    """The paths of those in `folder`."""
    cause: str
    remedy: str
    code: str
