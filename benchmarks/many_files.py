"""Fetch many small files from a node, beside rsync on the same sshd, and then from the store; and many jobs.

Needs rsync. Our times are those of the whole `fab` command. The arguments are numbers of files.
"""

import json
import shlex
import shutil
import sys

from bench_rig import bench, measured, report

from gpuherd.core.backends.local.node import LocalNode
from tests.rig import until

WRITE = """
import os
for number in range(int(os.environ["FILES"])):
    folder = f"{os.environ['OUTPUT_DIR']}/{number // 1000}"
    os.makedirs(folder, exist_ok=True)
    open(f"{folder}/{number}.txt", "w").write(f"{number:9}\\n" * 100)
"""


def compare(files: int) -> None:
    with bench() as (project, _):
        project.up(backend="local")
        job = project.detach(project.workload("w", f"vars: {{FILES: {files}}}\nrun: python3 w.py", {"w.py": WRITE}))
        node = LocalNode(next(project.home.glob("local/*/node0")))
        folder = node.home / ".gpuherd/jobs" / job
        until((folder / "mirrored.json").exists, 1800)
        (project.root / "known").write_text(f"node {node.host_key}")
        ssh = ["ssh", "-F", "/dev/null", "-p", str(node.port), "-i", str(project.home / "keys/id_ed25519")]
        ssh += ["-o", "HostKeyAlias=node", "-o", f"UserKnownHostsFile={project.root / 'known'}"]
        theirs = ["rsync", "-as", "-e", shlex.join(ssh), f"127.0.0.1:{folder}/outputs", project.root / "back"]
        reference, _ = measured(project, *theirs)
        for source in ("node", "store"):
            taken, memory = measured(project, "fab", "fetch")
            assert sum(1 for _ in project.last_run().glob("node0/outputs/*/*")) == files
            figures = {"ours": taken, "rsync": reference, "times_rsync": taken / reference}
            report(f"{files} files from the {source}", **figures, client_mb=memory)
            shutil.rmtree(project.folder / "runs")
            if source == "node":
                project.fab("stop")


def many_jobs() -> None:
    """Copies of one finished job."""
    with bench() as (project, _):
        project.up(backend="local")
        project.fab("deploy", project.workload("w", "run: echo result > result"))
        (first,) = project.home.glob("local/*/node0/home/.gpuherd/jobs/*")
        until((first / "mirrored.json").exists)
        request = json.loads((first / "request.json").read_text())
        for count in (100, 1000):
            for number in range(len(list(first.parent.iterdir())), count):
                request["about"]["id"] = f"20260101-000000-{number:04}"
                copy = shutil.copytree(first, project.root / "copy")
                (copy / "request.json").write_text(json.dumps(request))
                copy.rename(first.with_name(request["about"]["id"]))
            shutil.rmtree(project.folder / "runs")
            for words in (["fetch", "--all"], ["jobs"]):
                taken, memory = measured(project, "fab", *words)
                report(f"fab {words[0]}, {count} jobs", seconds=taken, client_mb=memory)


if __name__ == "__main__":
    if not shutil.which("rsync"):
        sys.exit("This benchmark needs rsync.")
    for count in [int(word) for word in sys.argv[1:]] or [10_000, 100_000]:
        compare(count)
    many_jobs()
