"""`gpuherd init`: make a folder a project. Of the files that are there, it changes only an outdated Pulumi.yaml."""

import os
import re
from pathlib import Path

from gpuherd.agent.protocol.errors import UsageError
from gpuherd.core import stack_file

from . import project_file

CONFIG_KEYS = {
    "backend": "aws (default), local, ssh or slurm",
    "preset": "A named set of these keys; explicit keys win",
    "instanceType": "EC2 instance type (default g4dn.xlarge)",
    "gpu": "In place of instanceType: a GPU, like L4 or A100:8, for the cheapest type that has it",
    "nodes": "Number of nodes (default 1); for slurm, of each job that names none",
    "region": "AWS region (default: aws:region, the AWS profile's, else us-east-1)",
    "fallbackTypes": "Instance types that `fab up` tries next, comma-separated",
    "fallbackRegions": "Regions that `fab up` tries next for a new cluster, comma-separated",
    "ami": "base (default), pytorch, single-cuda, amazon-linux or an AMI id",
    "diskGb": "Root disk size in GB (default: from the image)",
    "zone": "Availability zone (default: one that offers the type)",
    "spot": "Rent spot instances (default false)",
    "efa": "Attach an Elastic Fabric Adapter (default false)",
    "access": "ssh (default), or ssm to open no port",
    "allowFrom": "Addresses that may use SSH (default: the caller's)",
    "subnetId": "An existing subnet (default: a VPC of the cluster's own)",
    "tags": "Extra tags, like course=nlp,team=3",
    "permissionsBoundary": "The ARN of a policy that bounds every role of the cluster",
    "budget": "Dollars for the cluster from up to destroy (default 20), or none",
    "idleTimeout": "Stop an idle node after this long (default 30m on aws, else none)",
    "deleteAfter": "Terminate a node that has been stopped this long (default: before the cap), or none",
    "keepResults": "Expiry of all results in the S3 store (default: 90d, for those that have been fetched)",
    "notify": "A webhook to call when a job ends, at 80% of the budget and at a stop; set it with --secret",
    "hosts": "For ssh: [user@]host[:port] or SSH config aliases, comma-separated. For slurm: the login node",
    "workDir": "For ssh and slurm: the one folder gpuherd writes in (default ~/.gpuherd)",
    "slurmOptions": "For slurm: sbatch options for every job, like partition=gpu account=nlp",
    "hourlyUsd": "The price of one node, or on slurm of one GPU (default: list price on aws, else 0)",
}
_PROGRAM = '''"""The Pulumi program."""

from gpuherd.infra import run_program

run_program()
'''
_TASKS = "from gpuherd.provision.tasks import *  # noqa: F403"
_FABFILE = f'''"""The tasks that `fab --list` shows. Add your own below."""

import fabric

{_TASKS}
from gpuherd.provision.tasks import connect


@fabric.task
def disks(c):
    """Show each node's free space. This is an example of a task of your own."""
    with connect(c) as cluster:
        for node, result in cluster.group().run("df -h .", hide=True).items():
            print(node.host, result.stdout.splitlines()[-1])
'''
_NO_SSH_CONFIG = "load_ssh_configs: false"


def _project_name(folder: Path) -> str:
    """A new project's name.

    Pulumi finds stacks by the project's name, so two folders with one name would share their clusters.
    """
    label = re.sub("[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-")[:40] or "project"
    return f"{label}-gpus-{os.urandom(2).hex()}"


def _keep_out_of_git(folder: Path) -> str:
    """A stack's config is private. A .gitignore that is there stays as it is. Returns a line to show."""
    path = folder / ".gitignore"
    if not os.path.lexists(path):
        path.write_text(f"{stack_file.PATTERN}\n__pycache__/\n", encoding="utf-8")
        return f"Wrote {path}"
    if stack_file.PATTERN in path.read_text(errors="replace"):
        return f"Kept {path}"
    stack_file.exclude(folder, stack_file.PATTERN)
    return f"Kept {path}. Add this line to it yourself: {stack_file.PATTERN}"


def init(folder: Path) -> list[str]:
    """Write the files that are missing. Returns a line about each."""
    for other in folder.glob("Pulumi.y*ml"):
        if "instanceType" not in other.read_text(errors="replace"):
            remedy = f"Give gpuherd a folder of its own: gpuherd init {folder / 'cluster'}"
            raise UsageError(f"{other} belongs to another Pulumi project.", remedy)
    # Each file, and the line that one of the user's own needs. Not __main__.py, which would start their package.
    files = {
        "Pulumi.yaml": (project_file.render(_project_name(folder), CONFIG_KEYS, "gpuherd_stack.py"), ""),
        "gpuherd_stack.py": (_PROGRAM, ""),
        "fabfile.py": (_FABFILE, _TASKS),
        "fabric.yaml": (f"# gpuherd leaves SSH config to OpenSSH.\n{_NO_SSH_CONFIG}\n", _NO_SSH_CONFIG),
    }
    folder.mkdir(parents=True, exist_ok=True)
    report = []
    for name, (text, needed) in files.items():
        if not os.path.lexists(path := folder / name):
            path.write_text(text, encoding="utf-8")
            report.append(f"Wrote {path}")
        elif name == "Pulumi.yaml" and (mended := project_file.mend(folder)):
            report.append(mended)
        elif needed.partition("  #")[0] in path.read_text(errors="replace"):
            report.append(f"Kept {path}")
        else:
            report.append(f"Kept {path}. Add this line to it yourself: {needed}")
    report.append(_keep_out_of_git(folder))
    return report + [f"Pulumi.yaml needs a change by hand. {each}" for each in project_file.needed_by_hand(folder)]
