"""`fab deploy` and the tasks that follow a job, on two real local nodes."""

import json
import os
import signal

import pytest

from tests.rig import alive, until

HOLD = 'touch "$GATE.$NODE_RANK"; until [ -e "$GATE" ]; do sleep 0.05; done'


def test_a_job_runs_everywhere_and_its_results_come_home(cluster):
    script = """
        echo "rank $NODE_RANK of $NUM_NODES, attempt $ATTEMPT, $GPUS_PER_NODE GPUs, $(cat data/note.txt)"
        echo "$JOB_ID" > "$OUTPUT_DIR/id"
        mkdir checkpoints __pycache__; echo weights > checkpoints/1.pt; ln -s 1.pt checkpoints/latest
        touch __pycache__/x.pyc; echo changed >> edited.txt; ln -s /etc/passwd "$OUTPUT_DIR/elsewhere"
        ln -s "$OUTPUT_DIR/id" "$OUTPUT_DIR/last"; ln -s "$PWD/checkpoints/1.pt" "$OUTPUT_DIR/best"
    """
    folder = cluster.workload("basic", f"run: |{script}", {"data/note.txt": "hello", "edited.txt": "kept\n"})
    for _ in range(2):  # The second run finds the folder as the user has it, not as the first left it.
        done = cluster.fab("deploy", folder)
        run, job = cluster.last_run(), cluster.last_job()
        assert sorted(done.stdout.splitlines()) == [
            f"node{n} | rank {n} of 2, attempt 1, 0 GPUs, hello" for n in (0, 1)
        ]
        assert (job["version"], job["state"], job["exit_code"], job["workload"]) == (1, "succeeded", 0, "basic")
        for node in (run / "node0", run / "node1"):
            assert (node / "outputs/id").read_text() == f"{run.name}\n"
            files = sorted(str(path.relative_to(node / "files")) for path in (node / "files").rglob("*.*"))
            assert files == ["checkpoints/1.pt", "edited.txt"]
            assert (node / "files/checkpoints/latest").read_text() == "weights\n"
            assert (node / "files/edited.txt").read_text() == "kept\nchanged\n"
            assert [os.readlink(node / "outputs" / name) for name in ("last", "best")] == [
                "id",
                "../files/checkpoints/1.pt",
            ]
            assert not os.path.lexists(node / "outputs/elsewhere")
    assert cluster.fab("logs", "--node", "node1").stdout == cluster.log("node1")
    assert cluster.json("jobs")[-1]["id"] == run.name


def test_values_arrive_byte_for_byte(cluster):
    values = ["a & b", "it's", "$5 `id` $(id)", "two\nlines\n", 'ü "q" \\', "--detach", "a=b", "", "\udcff"]
    names = [f"V{index}" for index in range(len(values))]
    script = "; ".join(f'printf %s "${name}" > "$OUTPUT_DIR/{name}"' for name in [*names, "LR", "LANG_", "PY"])
    folder = cluster.workload("values", f"nodes: 1\nvars: {{LR: 3e-4, LANG_: no, PY: 3.10}}\nrun: {script}")
    cluster.fab("deploy", folder, *(f"--set={name}={value}" for name, value in zip(names, values, strict=True)))
    arrived = [(cluster.last_run() / "node0/outputs" / name).read_bytes() for name in [*names, "LR", "LANG_", "PY"]]
    assert arrived == [*map(os.fsencode, values), b"3e-4", b"no", b"3.10"]
    assert not (cluster.last_run() / "node1").exists()


def test_an_unchanged_torchrun_script_spans_the_nodes_from_one_line(cluster):
    script = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print("sum", int(total), "over", dist.get_world_size())
dist.destroy_process_group()
"""
    cluster.fab("deploy", cluster.workload("spans", "run: torchrun train.py", {"train.py": script}))
    assert "sum 3 over 2" in cluster.log("node0")
    assert "sum 3 over 2" in cluster.log("node1")


@pytest.mark.heavy
def test_a_launcher_that_would_wait_for_ever_is_refused_however_it_is_started(cluster):
    script = 'flag=standalone; if true; then python -m torch.distributed.run "--$flag" train.py; fi'
    workload = cluster.workload("lone", "run: bash train.sh", {"train.sh": script, "train.py": ""})
    assert "Take --standalone out" in cluster.refused("fab", "deploy", workload)


def test_when_a_rank_fails_with_no_client_its_peers_stop_and_it_is_shown(cluster, tmp_path):
    script = f"""
        if [ $NODE_RANK = 0 ]; then echo $$ > '{tmp_path}/pid'; exec sleep 600; fi
        until [ -s '{tmp_path}/pid' ]; do sleep 0.05; done; echo the real cause; exit 3
    """
    job = cluster.detach(cluster.workload("ranks", f"run: |{script}"))
    pid = until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    until(lambda: not alive(pid))
    said = cluster.fab("wait", "--job", job[-4:], status=3).stderr
    assert "the real cause" in said
    assert "failed on node1" in said


def test_the_cause_is_blamed_even_if_its_echo_ends_first(cluster):
    script = "if [ $NODE_RANK = 0 ]; then echo Connection reset by peer; exit 1; fi; sleep 1; exit 7"
    cluster.fab("deploy", cluster.workload("echo", f"run: {script}"), status=7)
    assert cluster.last_job()["node"] == "node1"


def test_jobs_queue_in_order_and_each_keeps_its_own_code(cluster, tmp_path):
    gate, order = tmp_path / "gate", tmp_path / "order"
    yaml = f"vars: {{GATE: '{gate}'}}\nrun: |\n  {HOLD}\n  [ $NODE_RANK = 1 ] || cat word >> '{order}'"
    ids = [cluster.detach(cluster.workload("sweep", yaml, {"word": word})) for word in "abcd"]
    assert [*map(cluster.states().get, ids)] == ["running", "queued", "queued", "queued"]
    cluster.fab("cancel", "--job", ids[2])
    gate.touch()
    until(lambda: order.exists() and len(order.read_text()) == 3)
    assert order.read_text() == "abd"
    cluster.fab("wait", "--job", ids[3])
    assert [*map(cluster.states().get, ids)] == ["succeeded", "succeeded", "cancelled", "succeeded"]


def test_cancel_lets_the_job_save_and_ends_every_descendant_and_nothing_else(cluster, tmp_path):
    script = f"""
        (env -i setsid sleep 600 & echo $! >> '{tmp_path}/pids')
        bash -c 'trap "sleep 0.5; echo saved > \\"\\$OUTPUT_DIR/last\\"; exit" TERM; echo $$ >> "{tmp_path}/pids"
                 while :; do sleep 0.05; done'
        echo never
    """
    bystander = cluster.fab("run", "sleep 600 >/dev/null 2>&1 & echo $!", "--node", "node0").stdout
    job = cluster.detach(cluster.workload("stubborn", f"run: |{script}"))
    until(lambda: (tmp_path / "pids").exists() and len((tmp_path / "pids").read_text().split()) == 4)
    cluster.fab("cancel")
    assert not any(alive(pid) for pid in (tmp_path / "pids").read_text().split())
    assert alive(bystander)
    os.kill(int(bystander), signal.SIGKILL)
    cluster.fab("wait", status=143)
    assert (cluster.last_job()["id"], cluster.last_job()["state"]) == (job, "cancelled")
    assert (cluster.last_run() / "node1/outputs/last").read_text() == "saved\n"
    assert "never" not in cluster.log()


def test_ctrl_c_leaves_the_job_running_and_fetch_works_meanwhile(cluster, tmp_path):
    yaml = f"vars: {{GATE: '{tmp_path}/gate'}}\nrun: |\n  echo early > note; echo started\n  {HOLD}\n  echo finished"
    client = cluster.spawn("fab", "deploy", cluster.workload("patient", yaml), start_new_session=True)
    assert any("started" in line for line in client.stdout)
    os.killpg(client.pid, signal.SIGINT)
    said = client.communicate()[0]
    assert (client.returncode, "fab cancel" in said, "Traceback" in said) == (130, True, False)
    until(lambda: (tmp_path / "gate.0").exists())
    cluster.fab("fetch")
    assert (cluster.last_job()["state"], cluster.log()) == ("running", "started\n")
    assert (cluster.last_run() / "node0/files/note").read_text() == "early\n"
    assert "is running" in cluster.refused("fab", "stop")
    (tmp_path / "gate").touch()
    assert cluster.fab("logs", "--follow", "--node", "0").stdout == "started\nfinished\n"
    cluster.fab("fetch")
    assert (cluster.last_job()["state"], cluster.log()) == ("succeeded", "started\nfinished\n")


def test_a_timeout_ends_the_job_and_is_not_retried(cluster):
    said = cluster.fab("deploy", cluster.workload("slow", "timeout: 1s\nretries: 2\nrun: sleep 600"), status=124).text
    assert "timeout" in said
    assert len(cluster.last_job()["attempts"]) == 1


def test_retries_and_resume_go_on_from_the_outputs_and_keep_what_they_overwrite(cluster):
    script = """
        echo $ATTEMPT >> trail; echo "from $ATTEMPT" > "$OUTPUT_DIR/model"
        [ $ATTEMPT != 1 ] || echo once > "$OUTPUT_DIR/vocabulary"
        [ $NODE_RANK = 0 ] || { sleep 0.3; [ $ATTEMPT = $GOAL ]; }
    """
    folder = cluster.workload("flaky", f"retries: 1\nvars: {{GOAL: 9}}\nrun: |{script}")
    cluster.fab("deploy", folder, status=1)
    job = cluster.last_job()["id"]
    (folder / "workload.yaml").write_text("run: exit 5")
    resumed = cluster.fab("resume", "--set", "GOAL=3")
    assert "attempt 2" not in resumed.stdout and "GOAL was '9'. It is now '3'" in resumed.stderr
    node = cluster.last_run() / "node1"
    assert (cluster.last_job()["id"], cluster.last_job()["attempt"]) == (job, 3)
    assert (node / "files/trail").read_text() == "1\n2\n3\n"
    assert (node / "outputs/model").read_text() == "from 3\n"
    assert [path.read_text() for path in sorted(node.glob("earlier/*/outputs/*"))] == ["from 1\n", "from 2\n"]
    assert "succeeded" in cluster.refused("fab", "resume")


def test_a_secret_reaches_the_job_and_no_log_record_or_process_list(cluster):
    secret = "hf_" + os.urandom(8).hex()
    script = """
        echo "is $TOKEN"; printf %s "${TOKEN:0:5}"; sleep 0.2; echo "${TOKEN:5}"; echo "${#TOKEN}"
        cat /proc/[0-9]*/cmdline > "$OUTPUT_DIR/processes" 2>/dev/null || true
    """
    folder = cluster.workload("secretive", f"secrets: [TOKEN]\nrun: |{script}")
    assert "export TOKEN" in cluster.refused("fab", "deploy", folder)
    assert secret not in cluster.fab("deploy", folder, env={"TOKEN": secret}).text
    assert cluster.log("node1") == "is ***\n***\n19\n"
    job = cluster.last_run().name
    stored = [*cluster.last_run().rglob("*"), *cluster.home.glob(f"**/jobs/{job}/**/*")]
    assert len(stored) > 20
    assert [path for path in stored if path.is_file() and secret.encode() in path.read_bytes()] == []


@pytest.mark.parametrize("victim", ["supervisor", "keeper"])
def test_a_job_whose_minder_is_killed_is_interrupted_and_blocks_nothing(cluster, tmp_path, victim):
    script = f"echo half > work; echo $$ $PPID $(cut -d' ' -f4 /proc/$PPID/stat) > '{tmp_path}/'$NODE_RANK; sleep 600"
    job = cluster.detach(cluster.workload("doomed", f"run: {script}"))
    notes = [tmp_path / "0", tmp_path / "1"]
    until(lambda: all(note.exists() and note.read_text() for note in notes))
    os.kill(int(notes[0].read_text().split()[2 if victim == "supervisor" else 1]), signal.SIGKILL)
    until(lambda: not any(alive(pid) for note in notes for pid in note.read_text().split()))
    cluster.fab("deploy", cluster.workload("doomed", "run: test ! -e work"))
    assert "fab resume" in cluster.fab("wait", "--job", job, status=75).stderr
    assert (cluster.folder / "runs" / job / "node0/files/work").read_text() == "half\n"


def test_a_folder_needs_no_yaml_with_a_command(cluster, tmp_path):
    (tmp_path / "hello.sh").write_text("#!/bin/sh\necho hello $WHO\n")
    (tmp_path / "hello.sh").chmod(0o755)
    cluster.fab("deploy", tmp_path, "--command", "./hello.sh && yes | head -1 || true", "--set", "WHO=you")
    assert cluster.log() == "hello you\ny\n"


def test_fetch_leaves_a_file_that_the_user_edited_and_restores_one_that_was_deleted(cluster):
    cluster.fab("deploy", cluster.workload("two", "nodes: 1\nrun: echo 1 > a; echo 2 > b"))
    files = cluster.last_run() / "node0/files"
    (files / "a").write_text("my notes")
    (files / "b").unlink()
    cluster.fab("fetch")
    assert [(files / name).read_text() for name in "ab"] == ["my notes", "2\n"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["deploy", "train-nmr"], "Did you mean train-nmt?"),
        (["deploy", "train-nmt", "--set", "MINUTE=5"], "Did you mean MINUTES?"),
        (["deploy", "train-nmt", "--set", "5X=1"], "not a variable name"),
        (["deploy", "train-nmt", "--input", "DATA=/no/such"], "there is no /no/such"),
        (["deploy", "train-nmt", "--stack", "tests"], "Did you mean test?"),
        (["bootstrap", "train-nmt", "--", "--lr", "1"], "nothing after --"),
        (["logs", "--job", "nonsense"], "no job"),
        (["run", "true", "--node", "node7"], "no node 'node7'"),
        (["run", "--stack", "other", "echo", "stop"], "fab run 'echo stop' --stack other"),
        (["run", "nvidia-smi", "-L"], "Quote the command"),
        (["cancel", "ab12"], "Did you mean --job ab12?"),
        (["deplyo"], "Did you mean deploy?"),
        (["stop", "--dry"], "nothing was done"),
    ],
)
def test_a_mistake_gets_its_remedy_and_changes_nothing(cluster, words, expected):
    assert expected in cluster.refused("fab", *words)
    assert cluster.fab("run", "true").text == ""


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("deploy w --set A=1 B=2", "Did you mean --set B=2?"),
        ("deploy w --detatch", "Did you mean --detach?"),
        ("deploy", "needs a WORKLOAD"),
        ("ssh node1", "Did you mean --node node1?"),
        ("logs -f", "Did you mean --follow?"),
        ("logs --job", "--job needs a value"),
        ("--stack dev jobs", "Options go after the task"),
    ],
)
def test_a_command_line_that_does_not_parse_says_what_was_meant(project, words, expected):
    assert expected in project.refused("fab", *words.split())


@pytest.mark.parametrize(
    ("script", "expected"),
    [("bash go.sh", "Windows line endings"), ("cat data/a", "data was not sent, since git ignores it")],
)
def test_a_failure_with_a_well_known_cause_names_it(cluster, script, expected):
    files = {"go.sh": "true\r\n\r\n", "data/a": "", ".gitignore": "data"}
    assert expected in cluster.refused("fab", "deploy", cluster.workload("known", f"nodes: 1\nrun: {script}", files))


def test_help_is_not_taken_for_a_workload(cluster):
    assert "--detach" in cluster.fab("deploy", "--help").stdout


def test_with_no_stack_the_next_command_is_named(project):
    assert "pulumi stack init" in project.refused("fab", "deploy", "gpu-check")
    names = [each["name"] for each in json.loads(project.fab("workloads", "--json").stdout)]
    assert names == [
        "cuda-lab",
        "finetune-llm",
        "gpu-check",
        "pretrain-bert",
        "rapids-lab",
        "train-nmt",
        "train-resnet",
    ]


def test_deploy_starts_a_stopped_cluster_and_resume_follows_a_forced_stop(project, tmp_path):
    project.up(backend="local")
    folder = project.workload("w", f"vars: {{GATE: '{tmp_path}/gate'}}\nrun: |\n  {HOLD}")
    job = project.detach(folder)
    until((tmp_path / "gate.0").exists)
    project.fab("stop", "--force")
    assert project.json("status")["nodes"][0]["state"] == "stopped"
    assert "fab start" in project.refused("fab", "run", "true")
    (tmp_path / "gate").touch()
    project.fab("deploy", folder)
    assert project.states()[job] == "interrupted"
    project.fab("resume", "--job", job)
    assert project.states()[job] == "succeeded"
