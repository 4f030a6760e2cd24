"""Every task and API call on a local node, with 10 finished jobs and with 10,000, and what the idle node then uses.

Ten jobs are deployed one by one. The rest are copies of their files under other ids: on the node, in its queue, in
the store and in runs/.
"""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from bench_rig import bench, report, seconds

import gpuherd
from tests.rig import Project, mentioning, until

FEW, MANY = 10, 10_000
LONG = 3
"""Seconds. A quicker call is made twice, and the better time counts."""
WORKLOAD = 'vars: {LR: 0, A: }\nrun: |\n  echo "{\\"loss\\": $LR}" | tee "$OUTPUT_DIR/metrics.json"'


def copy_renamed(source: Path, target: Path, old: str, new: str) -> None:
    """Copy a file or a folder, with one job's id in place of another's."""
    if source.is_dir():
        target.mkdir()
        for child in source.iterdir():
            copy_renamed(child, target / child.name, old, new)
    else:
        target.write_bytes(source.read_bytes().replace(old.encode(), new.encode()))
        shutil.copystat(source, target)


def multiply(project: Project, count: int) -> None:
    """The cluster is stopped meanwhile."""
    project.fab("stop")
    (node,), (store,) = project.home.glob("local/*/node0/home/.gpuherd"), project.home.glob("store/*/results")
    batches = sorted(node.glob("batches/0*.json"))
    stored_batches = list(store.glob("batches/*"))
    for number in range(len(batches) + 1, count + 1):
        batch = batches[-1 - number % FEW]
        old = json.loads(batch.read_text())["jobs"][0]["id"]
        new = f"20200101-{number:06}-{old[-4:]}"
        for suffix in (".json", ".log"):
            copy_renamed(batch.with_suffix(suffix), batch.with_name(f"{number:09}{suffix}"), old, new)
        places = [node / "jobs", store / "records", store / "shelves", project.folder / "runs"]
        for path in [
            *(place / old for place in places),
            *(each for each in stored_batches if each.name.startswith(old)),
        ]:
            copy_renamed(path, path.with_name(path.name.replace(old, new)), old, new)
    project.fab("start")


def cpu_seconds(project: Project) -> float:
    """What the node's processes have used so far."""
    ticks = 0
    for pid in mentioning(f"GPUHERD_LOCAL_NODE={project.home}"):
        with contextlib.suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


def idle_percent(project: Project) -> float:
    """Of one core, once the mirror and the scheduler have had time to finish."""
    time.sleep(30)
    before = cpu_seconds(project)
    time.sleep(30)
    return 100 * (cpu_seconds(project) - before) / 30


def calls(project: Project, cluster: gpuherd.Cluster, folder: Path) -> dict[str, Callable[[], object]]:
    job = cluster.job().id

    def fab(*words: object) -> Callable[[], object]:
        return lambda: project.fab(*words)

    return {
        "fab jobs": fab("jobs"),
        "fab jobs --json": fab("jobs", "--json"),
        "fab status": fab("status"),
        "fab cost": fab("cost"),
        "fab top": fab("top"),
        "fab logs": fab("logs"),
        "fab wait": fab("wait"),
        "fab fetch": fab("fetch"),
        "fab fetch --all": fab("fetch", "--all"),
        "fab cancel": fab("cancel"),
        "fab report": fab("report"),
        "fab compare": fab("compare"),
        "fab deploy": fab("deploy", folder),
        "fab deploy with job:": fab("deploy", folder, f"--input=A=job:{job}"),
        "fab resume": fab("resume", f"--job={job}", "--set=LR=1"),
        "fab rerun": fab("rerun", f"--job={job}"),
        "fab run": fab("run", "true"),
        "fab doctor": fab("doctor"),
        "fab audit": fab("audit"),
        "cluster.jobs()": cluster.jobs,
        "cluster.job(id)": lambda: cluster.job(job),
        "cluster.resume()": cluster.resume,
        "job.refresh()": cluster.job(job).refresh,
        "job.logs()": cluster.job(job).logs,
        "job.fetch()": cluster.job(job).fetch,
        "job.cancel()": cluster.job(job).cancel,
        "cluster.deploy().wait()": lambda: cluster.deploy(folder).wait(),
        "fab stop, fab start": lambda: (project.fab("stop"), project.fab("start")),
        "fab clean": fab("clean"),
    }


def timed(project: Project, folder: Path) -> dict[str, float]:
    with gpuherd.connect(project.folder) as cluster:
        times = {}
        for name, call in calls(project, cluster, folder).items():
            times[name] = seconds(call)
            if times[name] < LONG or not times.keys() - {name}:  # The very first call fills the node's cache.
                times[name] = min(times[name], seconds(call))
            report(name, seconds=times[name])
        return times


def deploy_few(project: Project, folder: Path) -> None:
    for number in range(FEW):
        project.fab("deploy", folder, f"--set=LR={number}")


def main() -> None:
    with bench() as (project, _):
        os.environ.update(project.env)
        project.up(backend="local")
        folder = project.workload("quick", WORKLOAD)
        deploy_few(project, folder)
        few = timed(project, folder)
        deploy_few(project, folder)
        multiply(project, MANY)
        until(lambda: next(project.home.glob("store/*/nodes/rosters/node0.json")).stat().st_size > 20 * MANY)
        report("idle node", percent_of_a_core=idle_percent(project))
        many = timed(project, folder)
        print(f"| Call | {FEW} jobs | {MANY:,} jobs |\n|---|---|---|")
        for name in many:
            print(f"| `{name}` | {few[name]:.2f} s | {many[name]:.2f} s |")


if __name__ == "__main__":
    main()
