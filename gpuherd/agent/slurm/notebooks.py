"""JupyterLab as a Slurm job. It listens on its compute node, speaks TLS to the user's machine, and wants its token."""

from __future__ import annotations

import os
import shlex
import socket
import time
from pathlib import Path

from ..files.blobs import Blobs
from ..files.checkout import Checkout
from ..protocol import batches, damage
from ..protocol.batches import Batch
from ..protocol.records import BuildRequest, JobRequest, Secrets
from ..protocol.replies import ServiceRecord
from ..runner import services
from ..system import disk, tls
from .submissions import Submission, names_in

WORKLOAD, TOKEN = "jupyter", "JUPYTER_TOKEN"
HOURS = 8
_SCRIPT = """host=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p') || true
host=${{host:-$HOSTNAME}}
echo "$host $MASTER_PORT" > "$GPUHERD_JOB/listening"
cd {workspace}
{jupyter}
"""
# The browser sees plain HTTP on its own machine, so its cookie cannot be one for HTTPS alone.
_OPTIONS = """--ip "$host" --port "$MASTER_PORT" --ServerApp.allow_remote_access=True \\
  --certfile {key} --keyfile {key} --IdentityProvider.secure_cookie=False"""


def seed(root: Path, request: BuildRequest, workload: str) -> None:
    """Give the notebooks' folder all of the workload's files and folders that it lacks."""
    checkout = Checkout(root, f"{request['checkout']}-files")
    checkout.update(list(Blobs(root).entries(request["code"])))
    services.seed_workspace(root, checkout.folder, workload)


def as_batch(root: Path, name: str, request: BuildRequest, private: Secrets) -> Batch:
    """Adds the token to `private`."""
    private["secrets"][TOKEN], now = os.urandom(24).hex(), time.time()
    about = damage.unknown_description(time.strftime("%Y%m%d-%H%M%S-", time.gmtime(now)) + os.urandom(2).hex())
    jupyter = services.jupyter_script(root, _OPTIONS.format(key=shlex.quote(str(root / tls.KEY_FILE))))
    script = _SCRIPT.format(jupyter=jupyter, workspace=shlex.quote(str(root / "workspace")))
    about.update({"workload": WORKLOAD, "name": name, "command": script, "environment": request["environment"]["name"]})
    about.update({"vars": private.get("vars", {}), "secrets": list(private["secrets"]), "timeout": HOURS * 3600})
    about.update({"cluster": root.parent.name, "backend": "slurm", "queued": now})
    about["needs"] = request["asks"]["needs"]
    about["slurm_options"] = {**request["asks"]["slurm_options"], "no-requeue": ""}
    whole: JobRequest = {**request, "about": about, "rank": 0, "address": "", "defaults": {}, "machines": []}
    return Batch(version=batches.VERSION, request=whole, jobs=[{"id": about["id"], "vars": {}}])


def record(submission: Submission) -> ServiceRecord:
    """Empty until it takes connections."""
    folder = submission.root / "jobs" / submission.about["id"]
    words = (folder / "listening").read_text().split() if "listening" in names_in(folder) else []
    try:
        socket.create_connection((words[0], int(words[1])), timeout=5).close()
    except (OSError, IndexError):
        return {}
    token = disk.read_record(submission.secrets, Secrets).get("secrets", {}).get(TOKEN, "")
    certificate = tls.certificate(submission.root)
    return ServiceRecord(version=1, host=words[0], port=int(words[1]), token=token, certificate=certificate)
