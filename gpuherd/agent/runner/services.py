"""JupyterLab and TensorBoard: servers on the node's loopback that outlive the connection which started them."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import socket
import stat
import subprocess
import time
from pathlib import Path
from typing import NoReturn

from ..containers import engines
from ..environments import activation
from ..files.checkout import LINKED_INPUTS
from ..jobs import results
from ..protocol import manifest
from ..protocol.errors import SetupError
from ..protocol.records import LaunchPlan
from ..protocol.replies import ServiceRecord
from ..system import disk, process_runner, processes, scratch

MARKER = "GPUHERD_SERVICE"
FIRST_FOLDER = "GPUHERD_NOTEBOOKS"
"""Names the folder that JupyterLab shows first, in which new notebooks are made."""
# Every account can read a command line, so the token comes from the environment. The fast loader is a second server,
# which asks for nothing, and TensorBoard notes its address in TMPDIR for all to read.
_TENSORBOARD = """export TMPDIR="$GPUHERD_SERVICE"
exec python -c '
import os, sys
from tensorboard.main import run_main
sys.argv += ["--path_prefix", "/" + os.environ["TENSORBOARD_TOKEN"]]
run_main()' --logdir . --load_fast false --host 127.0.0.1"""
# Anyone could read a kernel's output from its ports, so kernels get sockets in a private folder. A socket's path has
# to be short, which it is by way of a descriptor.
_JUPYTER = """tools={tools}
export JUPYTER_CONFIG_DIR="$tools/jupyter_config_dir" JUPYTER_DATA_DIR="$tools/jupyter_data_dir"
export IPYTHONDIR="$tools/ipythondir" JUPYTER_RUNTIME_DIR=/proc/$$/fd/9/runtime
mkdir -p "$JUPYTER_DATA_DIR"
exec 9< "$JUPYTER_DATA_DIR"
exec jupyter lab --no-browser --allow-root --ServerApp.port_retries=0 --LabApp.news_url=None \\
  --KernelManager.transport=ipc --ContentsManager.preferred_dir="${{GPUHERD_NOTEBOOKS:-}}\""""


def jupyter_script(root: Path, options: str) -> str:
    """A script that becomes JupyterLab, with its own files in our folder. It takes its token from `JUPYTER_TOKEN`."""
    return f"{_JUPYTER.format(tools=shlex.quote(str(root / 'tools')))} {options}"


class Service:
    def __init__(self, root: Path, name: str) -> None:
        self.root, self.name = root, name
        self.folder = root / "services" / name

    def record(self) -> ServiceRecord:
        """Its port and token. Empty unless it is running."""
        lock = disk.try_lock(self.folder / "lock") if self.folder.exists() else None
        if lock:
            lock.close()
            return {}
        return disk.read_record(self.folder / "service.json", ServiceRecord)

    def start(self, plan: LaunchPlan, variables: dict[str, str]) -> ServiceRecord:
        """Start the server. Returns once it takes connections."""
        with disk.locked(self.root / "services" / "starting.lock"):
            if not self.record():
                self._launch(plan, variables)
            while not self._answers():
                if not self.record():
                    said = results.tail(self.folder / "log.txt", 2000).decode(errors="replace").strip()
                    raise SetupError(f"{self.name} did not start:\n{said}", "Correct that and try again.")
                time.sleep(0.2)
                disk.mark_busy(self.root)
        return self.record()

    def _launch(self, plan: LaunchPlan, variables: dict[str, str]) -> None:
        self.stop()
        self.folder.mkdir(mode=0o700, parents=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        record = ServiceRecord(version=1, port=port, token=os.urandom(24).hex(), cleanup=plan.get("cleanup"))
        disk.write_json(self.folder / "service.json", record)

        def watch() -> None:
            process_runner.ProcessRunner(lambda: self._become(plan, variables, record), output=2).result()

        lock = disk.try_lock(self.folder / "lock")
        assert lock
        with lock:
            process_runner.detach(watch, [lock.fileno()], str(self.folder / "log.txt"))

    def _answers(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.record().get("port", 0))) == 0

    def _become(self, plan: LaunchPlan, variables: dict[str, str], record: ServiceRecord) -> NoReturn:
        variables = {**variables, MARKER: str(self.folder)}
        if self.name == "tensorboard":
            script = f"{_TENSORBOARD} --port {record['port']}"
            folder = self._gather_logs()
            variables.update(TENSORBOARD_TOKEN=record["token"])
        else:
            script = jupyter_script(self.root, f"--ip 127.0.0.1 --port {record['port']}")
            folder = self.root / "workspace"
            variables.update(JUPYTER_TOKEN=record["token"], CACHE_DIR=str(scratch.cache(self.root)))
        (self.folder / "run.sh").write_text(script + "\n")
        plan = {**plan, "folder": str(folder)}
        if "image" in plan:
            engines.enter(plan, self.folder / "run.sh", variables)
        activation.enter(plan, ["bash", str(self.folder / "run.sh")], variables)

    def _gather_logs(self) -> Path:
        """Every place where a job or a notebook may write event files."""
        folder = self.folder / "logs"
        folder.mkdir()
        for name, target in (("jobs", "jobs"), ("running", "work"), ("workspace", "workspace")):
            (folder / name).symlink_to(self.root / target)
        return folder

    def stop(self) -> None:
        cleanup = disk.read_record(self.folder / "service.json", ServiceRecord).get("cleanup")
        if cleanup:
            with contextlib.suppress(OSError):
                subprocess.run(cleanup, capture_output=True)
        processes.kill_all(lambda: processes.family(f"{MARKER}={self.folder}"))
        disk.remove(self.folder)


def running(root: Path) -> list[Service]:
    found = [Service(root, path.parent.name) for path in root.glob("services/*/service.json")]
    return [service for service in found if service.record()]


def _is_the_users(path: str) -> bool:
    """The `.git` on a node has no files in it, so nobody should be led to commit there."""
    return os.path.basename(path) not in (".git", LINKED_INPUTS)


def seed_workspace(root: Path, source: Path, name: str) -> None:
    """Add to the notebooks' folder what does not come from home, such as links to inputs and built files."""
    folder, books = root / "workspace" / name, source.with_name(f"{source.name}.seeded")
    folder.mkdir(parents=True, exist_ok=True)
    seeded = disk.read_json(books)
    for path, status in disk.walk(source, _is_the_users):
        target = folder / path
        if not _is_the_users(path):
            continue
        if status.st_mode == manifest.SECRET_MODE:  # Noted before it is there for the mirror to find.
            note = root / results.WORKSPACE_SECRETS
            disk.write_json(note, {**disk.read_json(note), str(target.relative_to(root)): None})
        if stat.S_ISDIR(status.st_mode):
            target.mkdir(exist_ok=True)
        elif not os.path.lexists(target) or results.stamp(target.lstat()) == seeded.get(path):
            disk.remove(target)
            shutil.copy2(source / path, target, follow_symlinks=False)
            seeded[path] = results.stamp(target.lstat())
    disk.write_json(books, seeded)
