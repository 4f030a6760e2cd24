"""A batch script's header, and what is meant for Slurm in other workloads, with no Slurm at hand."""

import codecs

import pytest

import gpuherd
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core import batch_header
from gpuherd.provision.workload import definition, slurm_lines


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (
            "-p gpu -N2 --time 1:00 -Hs",
            {"partition": "gpu", "nodes": "2", "time": "1:00", "hold": "", "oversubscribe": ""},
        ),
        ("--part=gpu --tasks-per-node=2 --mem 1G", {"partition": "gpu", "ntasks-per-node": "2", "mem": "1G"}),
        ("-p a\n#SBATCH -p b#c  # -p d", {"partition": "b"}),
        ("-p a\n\n# words\n##SBATCH -p b\n # SBATCH -p c\n  #SBATCH -p d\ntrue\n#SBATCH -p e", {"partition": "a"}),
        (r"""-J "a #b"'$c'\ \"d --comment='it\'s'""", {"job-name": 'a #b$c "d', "comment": "it's"}),
        ("--mail-type=begin\n#SBATCH --mail-type end", {"mail-type": "begin,end"}),
        ("--exclusive --gpu_cmode shared --nice=5", {"exclusive": "", "gpu_cmode": "shared", "nice": "5"}),
        ("-o logs/%j.out --error=e --wait --comment=", {}),
    ],
)
def test_a_header_is_read_as_sbatch_reads_it(header, expected):
    assert batch_header.read(f"#!/bin/bash\n#SBATCH {header}\n") == expected


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("--time = 5", "line 3: '5' is not an option"),
        ("\u2013\u2013time=5", "line 3: .* is not an option.*\n.*plain dashes"),
        ("-J 'a", "line 3: a quote is not closed"),
        ("--partition", "line 3: --partition has no value"),
        ("--ntasks-per=2", "ambiguous.*\n.*--ntasks-per-node"),
        ("hetjob", "heterogeneous"),
        ("--test-only", "would not run the script"),
    ],
)
def test_a_wrong_header_is_named_with_its_line(tmp_path, header, expected):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n#SBATCH -N 1\n#SBATCH {header}\ntrue\n", encoding="utf-8")
    with pytest.raises(HerdError, match=expected):
        definition.load("job.sh", base=tmp_path)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("-p gpu", (1, 1, None, 1, 0)),
        ("-N 4 -n 4 --gpus-per-task=1 -c 4 --mem=2G", (4, 4, 1, 4, 2 << 30)),
        ("-n 8 --ntasks-per-node=4 --gres=gpu:a100:4,tmp:9 --mem-per-cpu=100", (2, 8, 4, 4, 400 << 20)),
        ("-N 2-4 -G v100:4 --cpus-per-gpu=3", (2, 2, 2, 6, 0)),
        ("--gres=gpu:2 --ntasks-per-gpu=1", (1, 2, 2, 2, 0)),
    ],
)
def test_a_header_says_what_each_node_needs(header, expected):
    assert batch_header.resources(batch_header.read(f"#SBATCH {header}")) == expected


def test_an_array_has_the_tasks_that_slurm_gives_it():
    assert batch_header.array_indices("9,0-6:3,3%2") == [0, 3, 6, 9]
    for wrong in ("5-1", "a", "0-999999999"):
        with pytest.raises(ValueError, match=r"neither|over"):
            batch_header.array_indices(wrong)


def test_a_script_saved_on_windows_reads_like_the_clean_one_and_keeps_the_rest_of_its_workload(tmp_path):
    text = "#!/bin/bash\n#SBATCH -p gpu\necho $LR\n"
    (tmp_path / "job.sh").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    (tmp_path / "workload.yaml").write_text("run: other\nnodes: 4\nvars: {LR: 1}")
    loaded = definition.load(str(tmp_path / "job.sh"))
    assert (loaded.run, loaded.vars, "nodes" in loaded.stated) == (text, {"LR": "1"}, False)
    assert loaded.batch_script == {"file": "job.sh", "options": {"partition": "gpu"}}


@pytest.mark.parametrize(
    ("run", "on_slurm", "expected"),
    [
        ("cd . && sbatch -p gpu one.sh", False, "calls sbatch.*\n.*fab deploy /.*/one.sh"),
        ("bash outer.sh", True, "runs one.sh as a plain script.*\n.*fab deploy /.*/one.sh"),
        ("cd jobs && bash $PWD/first.sh", True, "runs jobs/second.sh as a plain script"),
        ("./many.sh", False, "runs many.sh as a plain script"),
        ("#SBATCH -p gpu\ntrue", True, "count only at the top of a batch script"),
        ("bash outer.sh", False, None),
        ("sbatch --wait one.sh", True, None),
        ("echo 'then; sbatch it'\n# sbatch one.sh", True, None),
    ],
)
def test_an_ordinary_workload_passes_over_nothing_that_is_meant_for_slurm(tmp_path, run, on_slurm, expected):
    scripts = {"outer.sh": "bash one.sh", "one.sh": "#SBATCH -c 3\ntrue", "many.sh": "#SBATCH -n 4\nsrun true"}
    scripts |= {"jobs/first.sh": '. "$(dirname "$0")/second.sh"', "jobs/second.sh": scripts["one.sh"]}
    (tmp_path / "jobs").mkdir()
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)
    workload = definition.load(str(tmp_path), command=run)
    if expected is None:
        assert slurm_lines.check_ordinary(workload, on_slurm) is None
    else:
        with pytest.raises(HerdError, match=expected):
            slurm_lines.check_ordinary(workload, on_slurm)


@pytest.mark.heavy
def test_without_slurm_a_script_of_one_task_runs_and_any_other_is_refused(cluster, monkeypatch):
    one = """#!/bin/bash -e
#SBATCH -J mine -c 1 --time=10 --export=ALL,SEED=7
module load cuda
cd "$SLURM_SUBMIT_DIR"
srun -n1 echo $SLURM_JOB_NAME $SEED $SLURM_CPUS_PER_TASK $((SLURM_JOB_ID > 0)) $(scontrol show hostnames) "$1" > seen
"""
    files = {"one.sh": one, "two.sh": "#!/bin/bash\n#SBATCH --ntasks=2\nsrun true\n"}
    folder = cluster.workload("batch", "run: srun bash -c 'echo task $SLURM_PROCID of $SLURM_NTASKS'", files)
    cluster.enter(monkeypatch)
    with gpuherd.connect(cluster.folder, "test") as api:
        job = api.deploy(folder / "one.sh", args=["a b"])
        assert (job.wait(), job.record["nodes"], job.record["timeout"]) == (0, ["node0"], 600)
        assert (job.fetch() / "node0/files/seen").read_text() == "mine 7 1 1 localhost a b\n"
        with pytest.raises(HerdError, match="asks for 2 tasks, and this cluster has no Slurm"):
            api.deploy(folder / "two.sh")
        ordinary = api.deploy(folder)
        assert ordinary.wait() == 0
        assert [ordinary.logs(f"node{rank}").count(f"task {rank} of 2") for rank in (0, 1)] == [1, 1]
