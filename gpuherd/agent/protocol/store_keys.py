"""Where things are under a cluster's prefix in the store."""

CONFIG = "config/"
"""Written by the cluster's owner. Nodes may only read it."""
AGENT = CONFIG + "agent.zip"
SETTINGS = CONFIG + "cluster.json"
KEYS = CONFIG + "keys/"
"""The public key of each machine that may log in."""
NOTIFY = CONFIG + "notify.json"
NODES = "nodes/"
VACANCY = NODES + "vacancy.json"
"""How a new node reaches the scheduler, while jobs wait for room."""
NOTIFIED = NODES + "notified/"
"""An empty object for each event of the whole cluster that the hook has been told of."""
RESULTS = "results/"
"""The one part that expires."""

VERSION = 1
"""Of the settings and the boot record."""


def boot_record(instance_id: str) -> str:
    return f"{NODES}{instance_id}/boot.json"


LIMITS = CONFIG + "limits.json"
LEDGERS = NODES + "ledgers/"
"""What each machine that the cluster has ever had has cost."""
OWNER = NODES + "owner.json"
"""Whose results these are. It stays when the cluster, and with it every tag, is gone."""
RECORDS = RESULTS + "records/"
"""`JOB/NODE.json`: a job's request and state."""
BATCHES = RESULTS + "batches/"
"""The queue of concurrent jobs: for each batch a .json and a .log, as on the first node."""
FILE_SETS = RESULTS + "shelves/"
"""Sets of files, as `file_set.py` keeps them."""
WORKSPACE = "workspace"
"""Stands in for a job's id in the record and the file set of a node's notebooks."""


def record(job: str, node: str) -> str:
    return f"{RECORDS}{job}/{node}.json"


def file_set(job: str, node: str) -> str:
    return f"{FILE_SETS}{job}/{node}/"


def fetched_mark(prefix: str) -> str:
    """Exists once a file set's objects may expire for having been fetched."""
    return f"{prefix}fetched"


def batch(first_job: str, queued: float) -> str:
    return f"{BATCHES}{first_job}_{queued:.6f}"


def roster(node: str) -> str:
    return f"{NODES}rosters/{node}.json"


def set_aside(key: str) -> str:
    """Where a damaged object is kept once its writer has replaced it."""
    return f"{RESULTS}damaged/{key}"


def ledger(machine: str) -> str:
    return f"{LEDGERS}{machine}.json"


def machine_of(ledger_key: str) -> str:
    return ledger_key[len(LEDGERS) : -len(".json")]


INPUTS = file_set("inputs", "all")
"""Uploaded inputs, named by digest."""
