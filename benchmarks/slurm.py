"""`fab deploy` on a real Slurm beside a bare ssh, rsync and sbatch, and the submission of a sweep of 1,000.

`added` is what a deploy takes beyond the bare commands with a tight wait. `script` is the same job as a batch script.
Run as root, after scripts/test-tools: python benchmarks/slurm.py. It needs rsync.
"""

import contextlib
import shlex
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from bench_rig import bench, deploy_an_edit, edit, medians, report, seconds, source_tree

from tests.rig import Project, until
from tests.slurm import Slurm

ROUNDS = 15


def deploy(project: Project, slurm: Slurm) -> None:
    """`sbatch --wait` looks only now and then, so `polled` does the same with a loop that sees the result at once."""
    folder, there = source_tree(project, 200), slurm.shared / "bare"
    shared = ["-oControlMaster=auto", f"-oControlPath={project.root}/ssh", "-oControlPersist=60"]
    ssh = ["ssh", "-F", str(project.root / "ssh_config"), *shared]
    rsync = ["rsync", "--archive", "--protect-args", "--rsh", shlex.join(ssh)]
    sbatch = f"cd {shlex.quote(str(there))} && rm -f result && sbatch --gres=gpu:1 --wrap 'tee result < edited'"

    script = folder / "job.sbatch"
    script.write_text("#!/bin/bash\n#SBATCH --gres=gpu:1\ntee result < edited\n")

    def as_batch_script() -> None:
        word = edit(folder)
        project.fab("deploy", script)
        assert (project.last_run() / "node0/files/result").read_text() == word

    def bare(command: str) -> None:
        word = edit(folder)
        project.run(*rsync, f"{folder}/", f"login:{there}")
        project.run(*ssh, "login", command)
        project.run(*rsync, "--ignore-times", f"login:{there}/result", project.root)
        assert (project.root / "result").read_text() == word

    found = medians(
        ROUNDS,
        fab=lambda: deploy_an_edit(project, folder),
        script=as_batch_script,
        bare=lambda: bare(f"{sbatch} --wait"),
        polled=lambda: bare(f"{sbatch} && until [ -s result ]; do sleep 0.02; done"),
    )
    project.run(*ssh, "-O", "exit", "login")
    ratios = {"ratio": found["fab"] / found["polled"], "ratio_to_wait": found["fab"] / found["bare"]}
    report("deploy", **found, added=found["fab"] - found["polled"], **ratios)


def sweep(project: Project, slurm: Slurm) -> None:
    folder, values = project.workload("grid", "run: echo $X\nslurm: hold"), ",".join(map(str, range(1000)))
    ssh = ["ssh", "-F", project.root / "ssh_config", "login"]
    times: dict[str, list[float]] = {"fab": [], "bare": [], "jobs": [], "cancel": []}
    for _ in range(3):
        times["fab"].append(seconds(lambda: project.detach(folder, "--sweep", f"X={values}")))
        assert len(slurm.queue()) == 1000
        times["jobs"].append(seconds(lambda: project.json("jobs")))
        times["cancel"].append(seconds(lambda: project.fab("cancel", "--all")))
        until(lambda: not slurm.queue())
        times["bare"].append(seconds(lambda: project.run(*ssh, "sbatch --hold --array=0-999 --wrap true")))
        slurm.run("scancel", "--name=wrap")
    found = {name: statistics.median(each) for name, each in times.items()}
    report("sweep of 1,000", **found, ratio=found["fab"] / found["bare"])


def main() -> None:
    with bench() as (project, hosts), contextlib.closing(Slurm(hosts, array_size=1001)) as slurm:
        slurm.use(project)
        deploy(project, slurm)
        sweep(project, slurm)
        project.destroy()


if __name__ == "__main__":
    main()
