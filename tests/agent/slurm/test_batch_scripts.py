"""People's own batch scripts, and Slurm's commands in ordinary workloads, as an ordinary user of a real Slurm."""

import contextlib
import socket
import sys
import sysconfig
from pathlib import Path

import pytest

import gpuherd
from tests.hosts import Hosts, free_port
from tests.rig import Project, until
from tests.slurm import Slurm

pytestmark = pytest.mark.heavy
TRAIN = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, weight = dist.get_rank(), torch.zeros(1)
for step in range(1, 31):
    gradient = weight - (2.0, 4.0)[rank]  # Only together do they find 3.
    dist.all_reduce(gradient)
    weight -= 0.25 * gradient
    if not rank:
        print(f"step {step} loss {(weight.item() - 3) ** 2:.6f}")
with open(f"rank{rank}", "w") as file:
    print(f"{weight.item():.3f}", os.environ["SLURMD_NODENAME"], os.getuid(), *sys.argv[1:], file=file)
dist.destroy_process_group()
"""
WITH_TORCHRUN = """#!/bin/bash

#SBATCH --job-name=by-torchrun
#SBATCH --nodes=2
#SBATCH --ntasks=2
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=2

. SOFTWARE/activate
hosts=( $( scontrol show hostnames $SLURM_JOB_NODELIST ) )
address=$(srun --nodes=1 --ntasks=1 -w "${hosts[0]}" hostname --ip-address)
echo "meeting at $address"

srun torchrun \\
  --nnodes 2 --nproc_per_node 1 --rdzv_id $RANDOM --rdzv_backend c10d --rdzv_endpoint $address:PORT \\
  train.py "$@"
"""
# c10d deals out the ranks. With --machine_rank 0, a launcher would refuse the port that the other has on this host.
WITH_ACCELERATE = """#!/bin/bash

#SBATCH --job-name=by-accelerate
#SBATCH -D .
#SBATCH --output=O-%x.%j
#SBATCH --error=E-%x.%j
#SBATCH --nodes=2                   # machines
#SBATCH --ntasks-per-node=1         # one launcher on each
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=2
#SBATCH --time=00:10:00             # HH:MM:SS

source enter.sh
export GPUS_PER_NODE=1
first=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
echo "meeting at $first"
export START="accelerate launch --multi_gpu \\
    --num_processes $((SLURM_NNODES * GPUS_PER_NODE)) --num_machines $SLURM_NNODES \\
    --machine_rank 1 --rdzv_backend c10d --main_process_ip $first --main_process_port PORT"
srun $START train.py "$@"
"""


class Campus(Hosts):
    """Its nodes know each other's names, and its users have PyTorch in `software`, wherever this Python lies."""

    def add_student(self, home, shell="/bin/bash"):
        self.software = self.folder / "software"
        for name in ("base", "packages", "bin"):
            (self.software / name).mkdir(parents=True)
        python = self.software / "base" / Path(sys.executable).resolve().relative_to(Path(sys.base_prefix).resolve())
        for name, module in (
            ("torchrun", "torch.distributed.run"),
            ("accelerate", "accelerate.commands.accelerate_cli"),
        ):
            (self.software / "bin" / name).write_text(f'#!/bin/sh\nexec {python} -S -m {module} "$@"\n')
            (self.software / "bin" / name).chmod(0o755)
        (self.software / "activate").write_text(
            f"export PATH={self.software}/bin:$PATH PYTHONPATH={self.software}/packages GLOO_SOCKET_IFNAME=lo\n"
        )
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost n1 n2 {socket.gethostname()}\n")
        mounts = {
            self.folder / "hosts": "/etc/hosts",
            sys.base_prefix: self.software / "base",
            sysconfig.get_path("purelib"): self.software / "packages",
        }
        binds = (f"mount --bind '{source}' '{target}'" for source, target in mounts.items())
        return "; ".join([super().add_student(home, shell), *binds])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with contextlib.closing(Campus()) as hosts, contextlib.closing(Slurm(hosts, array_size=10)) as slurm:
        project = Project(tmp_path_factory.mktemp("student"))
        slurm.use(project, slurm.student_login(), workDir="scratch")
        project.slurm, project.software = slurm, hosts.software
        yield project


@pytest.fixture
def student(site, monkeypatch):
    site.enter(monkeypatch)
    with gpuherd.connect(site.folder, "test") as site.api:
        yield site
    site.slurm.run("scancel", "--partition=gpu")
    until(lambda: not site.slurm.queue())


def batch_file(project, name, text, **files):
    folder = project.root / name
    folder.mkdir()
    for path, content in {"job.sbatch": text, **files}.items():
        (folder / path).write_text(content)
    return folder / "job.sbatch"


def saved(job, name):
    return (job.fetch() / "node0/files" / name).read_text()


@pytest.mark.parametrize(
    ("name", "text"), [("torchrun", WITH_TORCHRUN), ("accelerate", WITH_ACCELERATE)], ids=["a", "b"]
)
def test_a_script_that_works_with_sbatch_trains_on_two_nodes(student, name, text):
    text = text.replace("SOFTWARE", str(student.software)).replace("PORT", str(free_port()))
    files = {"train.py": TRAIN, "enter.sh": f". {student.software}/activate", "requirements.txt": "not-to-be-built"}
    said = student.fab("deploy", batch_file(student, name, text, **files), "--", "two words").text
    assert said.count("meeting at") == 1
    assert "step 30 loss 0.000000" in said
    ranks = [(student.last_run() / f"node0/files/rank{rank}").read_text().split(maxsplit=3) for rank in (0, 1)]
    assert sorted(ranks) == [["3.000", node, "54321", "two words\n"] for node in ("n1", "n2")]
    job = student.last_job()
    assert (job["needs"]["nodes"], job["allocation"]["gpus"]) == (2, 2)
    if name == "torchrun":
        assert "the first of 2 nodes" in student.fab("report").text


def test_a_script_sees_what_it_sees_under_sbatch(student):
    text = """#!/bin/bash
#SBATCH -N1-2 -n 3 --cpus-per-t 1
#SBATCH --job-name="it's \\"mine\\"" --mem=300M#--mem=9T
  #SBATCH --mem=9T
#SBATCH --export=ALL,SEED=7 -t 5
false
#SBATCH --mem=9T
[ "$SLURM_SUBMIT_DIR" = "$PWD" ] && { env | grep -E '^(SLURM|SEED|OMP_|MASTER_|PET_|NUM_NODES|CUDA_V|VIRTUAL)'
srun bash -c 'echo task $SLURM_PROCID/$SLURM_NTASKS'; } | sort > seen
"""
    script = batch_file(student, "same", text)
    job = student.api.deploy(script)
    assert job.wait() == 0
    until(lambda: not student.slurm.queue())
    student.slurm.run("sbatch", script)
    until(lambda: not student.slurm.queue())

    def comparable(seen):
        of_the_run = ("JOB_ID", "JOBID", "TASK_PID", "SUBMIT_DIR", "JOB_USER", "JOB_UID", "JOB_GID", "JOB_ACCOUNT")
        ignored = (*(f"SLURM_{name}=" for name in of_the_run), "SLURM_OPEN_MODE=")
        return [line for line in seen.splitlines(keepends=True) if not line.startswith(ignored)]

    ours = comparable(saved(job, "seen"))
    assert ours == comparable((student.slurm.folder / "seen").read_text())
    assert {"task 2/3\n", "SEED=7\n", 'SLURM_JOB_NAME=it\'s "mine"\n'} <= set(ours)


def test_an_array_keeps_its_numbers_and_a_sweep_shows_none(student):
    body = 'echo "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT $X" > seen\nsqueue -hj $SLURM_JOB_ID -o "%A %K" > task\n'
    array = student.api.deploy(batch_file(student, "array", f"#!/bin/sh\n#SBATCH --array=3-7:4%1\n{body}"))
    sweep = student.api.deploy(batch_file(student, "sweep", f"#!/bin/sh\n#SBATCH -t 5\n{body}"), sweep=["X=a,b"])
    array.wait(), sweep.wait()
    assert [saved(job, "seen") for job in (*array, *sweep)] == ["3/2 \n", "7/2 \n", "/ a\n", "/ b\n"]
    again = student.api.rerun(array[1].id)
    again.wait()
    assert (saved(again, "seen"), saved(again, "task").split()[1]) == ("7/2 \n", "7")


def test_a_script_hears_its_signal_requeues_itself_and_its_tasks_save_when_it_is_cancelled(student):
    text = """#!/bin/bash
#SBATCH --nodes=2 --signal=B:USR2@10
if [ -z "$SLURM_RESTART_COUNT" ]; then
    trap 'echo warned > checkpoint; scontrol requeue $SLURM_JOB_ID; exit 0' USR2
    scancel --batch --signal=USR2 $SLURM_JOB_ID
    sleep 600 & wait
fi
srun bash -c 'trap "sleep 1; cp checkpoint saved$SLURM_PROCID; exit" TERM; echo ready; sleep 600 & wait'
touch went-on
"""
    job = student.api.deploy(batch_file(student, "signals", text))
    until(lambda: job.logs().count("ready") == 2)
    job.cancel()
    files = job.fetch() / "node0/files"
    assert {path.name: path.read_text() for path in files.iterdir()} == dict.fromkeys(
        ("checkpoint", "saved0", "saved1"), "warned\n"
    )


def test_an_ordinary_workload_sees_true_variables_and_its_srun_starts_one_task_on_each_node(student):
    yaml = """
nodes: 2
gpus: 2
slurm: exclusive
run: |
  echo "$SLURM_NODEID/$SLURM_NNODES/$SLURM_JOB_NUM_NODES $SLURM_NODELIST $OMP_NUM_THREADS ${SLURM_STEP_ID:-}" > seen
  srun -N 2 --cpu-bind=none bash -c 'echo $SLURM_PROCID/$SLURM_NTASKS $SLURMD_NODENAME' >> "$SLURM_SUBMIT_DIR/seen"
  srun --ntasks-per-node=2 touch twice || true
"""
    job = student.api.deploy(student.workload("ordinary", yaml))
    job.wait()
    assert (job.state, "`srun --ntasks-per-node 2`" in job.record["reason"]) == ("failed", True)
    seen = [(job.fetch() / f"node{rank}/files/seen").read_text() for rank in (0, 1)]
    assert seen == ["0/2/2 n[1-2] 2 \n0/2 n1\n", "1/2/2 n[1-2] 2 \n1/2 n2\n"], "four cores for two cards"


def test_a_job_that_only_submits_others_does_not_succeed(student):
    files = {"submit.py": "import os; os.system('sbatch --hold --wrap true')"}
    job = student.api.deploy(student.workload("submits", "run: python submit.py\ngpus: 0", files))
    job.wait()
    assert (job.state, "submitted jobs with sbatch" in job.record["reason"]) == ("failed", True)
    until(lambda: not student.slurm.queue())
