"""Tracing, mending, chaining and repeating jobs, on local nodes."""

import json
import re
import shlex
import shutil
import urllib.request
import zipfile

import pytest

import gpuherd
from gpuherd.provision.jobs.rerun import pinned
from gpuherd.provision.workload.provenance import git_state
from tests.hosts import free_port
from tests.rig import REPO, until

MANUAL = (REPO / "docs/experiments.md").read_text()
TRAIN = """
import json, os, pathlib
saved = pathlib.Path(os.environ["OUTPUT_DIR"], "weights.json")
start, weight = json.loads(saved.read_text()) if os.environ["ATTEMPT"] != "1" else (0, 0.0)
print("from", start)
for step in range(start + 1, 41):
    weight += float(os.environ["LR"]) * (3 - weight)
    print(f"iter {step}: loss {3 - weight:.4f}")
    if os.environ["NODE_RANK"] == "0":
        saved.write_text(json.dumps([step, weight]))
        if step == 20:
            pirnt("half way")
"""
EVALUATE = """
import json, os, sys
weight, rows = json.load(open(sys.argv[1]))[1], open(sys.argv[2]).read().split()
error = sum(abs(weight - float(row)) for row in rows) / len(rows)
json.dump({"error": error}, open(os.environ["OUTPUT_DIR"] + "/metrics.json", "w"))
"""


def commit(project, folder):
    for words in ("init -qb trunk", "add .", "-c user.name=t -c user.email=t@example.invalid commit -qm first"):
        project.run("git", *words.split(), cwd=folder)
    return project.run("git", "rev-parse", "HEAD", cwd=folder).stdout.strip()


@pytest.fixture
def herd(cluster, monkeypatch):
    cluster.enter(monkeypatch)
    with gpuherd.connect(cluster.folder) as connected:
        yield connected


@pytest.mark.heavy
def test_the_story_in_the_manual(project):
    story = MANUAL[: MANUAL.index("## Debug a job")]
    commands = (
        shlex.split(line) for block in re.findall(r"```sh\n(.*?)```", story, re.S) for line in block.splitlines()
    )

    def step(**options):
        return project.run(*next(commands), **options)

    model, (train, evaluate) = project.folder / "model", re.findall(r"```yaml\n(.*?)```", story, re.S)
    model.mkdir()
    for name, text in {
        "workload.yaml": train,
        "eval.yaml": evaluate,
        "train.py": TRAIN,
        "evaluate.py": EVALUATE,
    }.items():
        (model / name).write_text(text)
    (project.folder / "held-out.txt").write_text("3.5 " * 300_000)
    head = commit(project, model)
    project.up(backend="local", nodes=2)

    assert "NameError" in step(status=1).text
    assert project.last_job()["git"] == {"commit": head, "branch": "trunk", "dirty": False}
    assert sum(line.startswith("node0 | ") for line in step().stdout.splitlines()) == 5
    typed = 'echo "$LR"; ls train.py; cd "$OUTPUT_DIR"; cut -c1-3 weights.json; echo spoilt > weights.json'
    assert step(input=typed).stdout == "0.1\ntrain.py\n[20\n"

    (model / "train.py").write_text(TRAIN.replace("pirnt", "print"))
    step()
    trained, run = project.last_job(), project.last_run()
    assert "from 20\n" in project.log("node1"), "the second node went on from the first one's checkpoint"
    assert not (run / "node1/outputs/weights.json").exists()
    first, second = (attempt["code_digest"] for attempt in trained["attempts"])
    assert first != second == trained["code_digest"] and trained["git"]["dirty"]
    assert re.search(r"Training +improving", step().stdout)

    step()
    number = json.loads((project.last_run() / "node0/outputs/metrics.json").read_text())["error"]
    assert number == pytest.approx(0.5 + 3 * 0.9**40)
    evaluated = project.last_job()
    step(), shutil.rmtree(model), shutil.rmtree(run)
    project.fab("fetch", "--code", "--name", "base")
    assert (run / "code/train.py").read_text() == TRAIN.replace("pirnt", "print")
    assert project.fab("logs", "--job", run.name, "--node", "0", "--tail", "1").stdout == "iter 40: loss 0.0443\n"
    assert "of inputs from" in project.fab("cost").stdout and "of which inputs 1.2 MB" in project.fab("audit").stdout
    step()
    assert "Taking 1.2 MB of inputs from the store" in step().stderr
    again = project.last_job()
    assert again["rerun_of"] == evaluated["id"] and again["cluster"] != evaluated["cluster"]
    assert again["input_digests"] == evaluated["input_digests"] and all(again["input_digests"].values())
    table = step().stdout
    assert table.count(f"{number:.5g}") == 2 and "differ" not in table
    assert next(commands, None) is None

    with (project.folder / "held-out.txt").open("a") as data:
        data.write("4")
    assert "Input DATA has changed" in project.refused("fab", "rerun")
    (project.folder / "held-out.txt").unlink()
    assert "Input DATA: there is no" in project.refused("fab", "rerun")
    project.fab("resume", "--job", evaluated["id"], "--code", project.last_run().with_name(evaluated["id"]) / "code")


def test_a_chain_runs_with_no_client_and_a_failure_cancels_the_rest(cluster, herd):
    gate = cluster.root / "chain-gate"
    folder = cluster.workload("chain", "run: 'true'")
    prepare = f'until [ -e {gate} ]; do sleep 0.05; done; mkdir "$OUTPUT_DIR/d"; echo 1 > "$OUTPUT_DIR/d/a"; echo 2 > b'
    first = herd.deploy(folder, command=prepare, name="prepared")
    inputs = {"ALL": first, "ONE": "job:prepared/b"}
    second = herd.deploy(
        folder, input=inputs, command='cat "$ALL/d/a" "$ONE"; echo 3 > "$ALL/d/a"; test "$ATTEMPT" = 2'
    )
    third = herd.deploy(folder, input={"X": f"job:{second.id}"})
    assert second.state == "queued"
    gate.touch()
    assert third.wait() == 143
    assert (third.record["cause"], third.record["attempts"]) == ("dependency", [])
    assert f"job {second.id}, which is failed" in third.record["reason"]
    assert second.logs("node1") == "1\n2\n"
    assert (first.fetch() / "node0/outputs/d/a").read_text() == "1\n"

    missing = herd.deploy(folder, input={"X": f"job:{first.id}/e"})
    assert missing.wait() == 1 and "has no e" in missing.record["reason"] and "hold: d" in missing.record["remedy"]
    for wrong in ("job:", f"job:{first.id}/../x", "job:unheard-of"):
        with pytest.raises(gpuherd.HerdError):
            herd.deploy(folder, input={"X": wrong})


def test_a_retry_gives_each_node_the_first_ones_newest_files_and_keeps_its_own(cluster, herd):
    script = """
    if [ "$ATTEMPT" != 1 ]; then echo $(cat ckpt/last "$OUTPUT_DIR/link" "$OUTPUT_DIR/own"); fi
    if [ "$NODE_RANK" = 0 ]; then mkdir -p ckpt; echo "a$ATTEMPT" > ckpt/last; echo "b$ATTEMPT" > "$OUTPUT_DIR/b"; fi
    if [ "$NODE_RANK" = 0 ]; then ln -sf "$OUTPUT_DIR/b" "$OUTPUT_DIR/link"; fi
    echo "rank$NODE_RANK" > "$OUTPUT_DIR/own"; touch "$GATE.$ATTEMPT.$NODE_RANK"
    until [ -e "$GATE.$ATTEMPT.0" -a -e "$GATE.$ATTEMPT.1" ]; do sleep 0.02; done; test "$ATTEMPT" = 3
    """
    job = herd.deploy(
        cluster.workload("retry", "retries: 2"), command=script, env={"GATE": cluster.root / "retry-gate"}
    )
    assert job.wait() == 0
    assert re.findall("(?m)^a.*", job.logs("node1")) == ["a1 b1 rank1", "a2 b2 rank1"]
    assert [path.name for path in (job.fetch() / "node1").rglob("*") if path.name in ("last", "b")] == []


def wheel(folder, version):
    with zipfile.ZipFile(folder / f"tiny-{version}-py3-none-any.whl", "w") as packed:
        packed.writestr("tiny.py", f"print({version!r})")
        info = f"tiny-{version}.dist-info"
        packed.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n")
        packed.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        packed.writestr(f"{info}/RECORD", "")


def test_a_colleagues_folder_reruns_with_its_package_versions_and_a_moved_input(cluster, herd, tmp_path):
    wheel(tmp_path, "1.0")
    (tmp_path / "data").write_text("rows\n")
    files = {"requirements.txt": f"--no-index\n--find-links {tmp_path.as_uri()}\ntiny\n", "go": "echo $N"}
    folder = cluster.workload("pinned", 'run: python -m tiny; cat "$DATA"; sh go\nnodes: 1\nvars: {N: 1}', files)
    first = herd.deploy(folder, input={"DATA": tmp_path / "data"})
    assert (first.wait(), first.logs()) == (0, "1.0\nrows\n1\n")
    theirs = shutil.copytree(first.fetch(code=True), tmp_path / "from a colleague", symlinks=True)
    assert "tiny==1.0" in (theirs / "node0/packages.txt").read_text().splitlines()

    wheel(tmp_path, "2.0")
    (tmp_path / "data").rename(tmp_path / "renamed")
    again = herd.rerun(theirs, set={"N": 2}, input={"DATA": tmp_path / "renamed"})
    assert (again.wait(), again.logs()) == (0, "1.0\nrows\n2\n")
    assert "Building" in (again.fetch() / "node0/setup.txt").read_text()

    (theirs / "code/go").write_text("edited")
    with pytest.raises(gpuherd.HerdError, match="go is missing or has been edited"):
        herd.rerun(str(theirs))
    (theirs / "code.json").unlink()
    with pytest.raises(gpuherd.HerdError, match="fab fetch --code"):
        herd.rerun(theirs)
    (first.fetch() / "code/go").write_text("mine")
    assert (first.fetch(code=True) / "code/go").read_text() == "echo $N"
    assert [path.read_text() for path in first.fetch().glob("code.old-*/go")] == ["mine"]


def test_pins_for_each_kind_of_environment():
    listed = [
        "# python 3.11.7",
        "# conda numpy=2.1=py311_0",
        "# from a file own==1",
        "torch==2.5+cpu",
        "x @ git+https://h/x@ab",
    ]
    assert pinned({"kind": "pip"}, listed) == {
        "kind": "pip",
        "python": "3.11",
        "constraints": ["torch==2.5"],
        "bare": listed[-1:],
    }
    assert pinned({"kind": "conda", "packages": ["numpy"]}, listed)["packages"] == ["numpy", "numpy=2.1"]
    assert pinned({"kind": "project"}, listed)["bare"] == [listed[-1], "torch==2.5"]
    assert pinned({"kind": "project", "locked": True}, listed) == {"kind": "project", "locked": True}


def test_a_running_job_has_a_shell_a_tunnel_and_a_live_loss(cluster, herd):
    port = free_port()
    script = f"echo served > page; echo 'step 7: loss 2.5'; exec python -m http.server -b 127.0.0.1 {port}"
    job = herd.deploy(cluster.workload("serve", "nodes: 1\nmetrics: {loss: 'loss (\\S+)'}"), command=script, name="web")
    until(lambda: "Serving" in job.logs())
    assert cluster.fab("ssh", "--job", job.id, input='cat page; echo "$JOB_ID"').stdout == f"served\n{job.id}\n"
    assert (
        "-> print(1)"
        in cluster.fab("ssh", "--job", input="echo 'print(1)' > a.py; python -m pdb a.py </dev/null").stdout
    )
    view = cluster.json("top")
    assert (view["step"], view["loss"]) == (7, 2.5)
    with cluster.spawn("fab", "tunnel", port) as tunnel:
        address = next(line for line in tunnel.stdout if line.startswith("http")).strip()
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}page").read()
        tunnel.terminate()
    assert page == b"served\n" and f":{port}/" not in address
    cluster.fab("cancel", "--name", "web")
    assert job.state == "cancelled"


def test_names_pick_jobs_and_the_list_shows_what_differs(cluster, herd):
    folder = cluster.workload("named", "run: test $X != b || sleep 60\nnodes: 1\nvars: {X: a, SAME: z}")
    jobs = [herd.deploy(folder, set={"X": value}, name="[pair]", timeout="0.5s" * (value == "b")) for value in "ab"]
    cluster.fab("wait", "--name", "[pair]", status=124)
    rows = cluster.fab("jobs", "--name", "[pair]").stdout.splitlines()[1:]
    assert [(row.split()[1], row.split()[-1]) for row in rows] == [("[pair]", "X=a"), ("[pair]", "X=b")]
    assert (
        cluster.fab("resume", "--name", "[pair]", "--set", "X=c", "--timeout", "1h", "--detach").stdout
        == f"{jobs[1].id}\n"
    )
    assert (jobs[1].wait(), herd.job("[pair]").record["timeout"]) == (0, 3600)
    for wrong, cause in [
        ({"name": "a\nb"}, "cannot be named"),
        ({"timeout": "5"}, "--timeout"),
        ({"env": ["JOB_ID=1"]}, "set by"),
        ({"set": {"X": 1}, "env": {"X": 2}}, "both"),
        ({"command": ["ls"]}, "one string"),
    ]:
        with pytest.raises(gpuherd.HerdError, match=cause):
            herd.deploy(folder, **wrong)
    with pytest.raises(gpuherd.HerdError, match=r"Did you mean \[pair\]"):
        herd.jobs("pair")


def test_git_state_is_that_of_the_workloads_folder(project):
    top = project.workload("repo", "", {"a/file": "", "b/file": "", ".gitignore": "out/", "out/w/file": ""})
    assert git_state(project.folder) is None
    head = commit(project, top)
    (top / "b/new").touch()
    assert [git_state(top / name)["dirty"] for name in "ab"] == [False, True]
    assert git_state(top / "out/w") is None
    project.run("git", "checkout", "-q", "--detach", cwd=top)
    assert git_state(top / "a") == {"commit": head, "branch": None, "dirty": False}
