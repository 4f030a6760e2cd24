"""Edit one of 2,000 files and get the result back: gpuherd, Ray's launcher and bare rsync with ssh, on one sshd.

Needs rsync. Ray is installed into build/ray-venv on the first run.
"""

import getpass
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from bench_rig import bench, deploy_an_edit, edit, medians, report, source_tree

from tests.hosts import use_hosts
from tests.rig import REPO

RAY = REPO / "build/ray-venv/bin/ray"
RAY_CLUSTER = """
cluster_name: bench
provider: {{type: local, head_ip: 127.0.0.1, worker_ips: []}}
auth: {{ssh_user: {user}, ssh_private_key: "{key}"}}
setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
"""
DELAY = 0.05


def install_ray() -> None:
    uv = Path(sys.prefix, "bin/uv")
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, RAY.parents[1]], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--compile-bytecode", "--python", RAY.parents[1], "ray"], check=True)


def main() -> None:
    if not RAY.exists():
        install_ray()
    with bench() as (project, hosts):
        host = hosts.sshd("lab")
        near, far = hosts.relay(host), hosts.relay(host, DELAY)
        folder, config = source_tree(project, 2000), project.root / "ssh_config"
        use_hosts(project, host.entry("lab"), "lab")

        # Ray has no setting for the port.
        (project.root / "bin").mkdir()
        (project.root / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -p {host.port} "$@"\n')
        (project.root / "bin/ssh").chmod(0o755)
        (project.folder / "ray.yaml").write_text(RAY_CLUSTER.format(user=getpass.getuser(), key=host.key))
        for_ray = {"PATH": f"{project.root}/bin:{project.env['PATH']}", "RAY_TMPDIR": str(project.root)}
        for_ray |= {"RAY_USAGE_STATS_ENABLED": "0", "HOME": str(project.root)}
        project.run(RAY, "up", "--yes", "--no-config-cache", "ray.yaml", env=for_ray)

        def ray() -> None:
            word = edit(folder)
            project.run(RAY, "rsync-up", "ray.yaml", f"{folder}/", f"{host.home}/ray/", env=for_ray)
            assert word.strip() in project.run(RAY, "exec", "ray.yaml", f"cat {host.home}/ray/edited", env=for_ray).text

        def bare() -> None:
            word, ssh = edit(folder), ["ssh", "-F", str(config)]
            project.run(
                "rsync", "-a", "--modify-window=-1", "-e", shlex.join(ssh), f"{folder}/", f"lab:{host.home}/bare/"
            )
            assert project.run(*ssh, "lab", f"cat {host.home}/bare/edited").stdout == word

        times = medians(21, ours=lambda: deploy_an_edit(project, folder), ray=ray, rsync_and_ssh=bare)
        version = project.run(RAY, "--version").stdout.strip()
        report("warm round trip", **times, ratio=times["ours"] / times["ray"], target="at most 0.33", against=version)

        def through(port: int) -> None:
            config.write_text(host.entry("lab", port=port))
            deploy_an_edit(project, folder)

        times = medians(5, near=lambda: through(near.port), far=lambda: through(far.port))
        more = times["far"] - times["near"]
        report("100 ms round trips", **times, more=more, round_trips=more / (2 * DELAY), target="at most 4")

        times = medians(21, list=lambda: project.fab("--list"), version=lambda: project.fab("--version"))
        report("fab --list", **times, ratio=times["list"] / times["version"], target="at most 1.3")


if __name__ == "__main__":
    main()
