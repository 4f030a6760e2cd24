"""With no settings, a secret is in no stored file, and a second account can read and reach nothing."""

import contextlib
import json
import os
import shutil

import pytest

import gpuherd
from tests import neighbour
from tests.hosts import use_hosts
from tests.rig import Project, mentioning, until
from tests.slurm import Slurm

pytestmark = pytest.mark.heavy
# It shows all that it is given, as a careless script does, and changes one of its secret files.
CARELESS = """
secrets: [NAMED]
vars: {{MAX_TOKENS: "512", SET_API_KEY: "", WRITTEN_TOKEN: {written}}}
run: |
  set -x
  . ./.env
  all="$NAMED $FLAGGED $ENV_TOKEN $SET_API_KEY $WRITTEN_TOKEN $FILE_TOKEN $(sed -n 2p deploy_key)"
  echo "$all" | cksum > "$OUTPUT_DIR/seen"
  stat -c %a deploy_key > "$OUTPUT_DIR/mode"
  test -s "$DATA/.netrc"
  echo "ADDED=1" >> .env
  test $ATTEMPT = 2
"""
WAITING = 'login: false\ngpus: 0\nrun: echo "$NODE_RANK is up" | tee "$OUTPUT_DIR/score"; sleep 600'


def holders(values, *folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files
    found = []
    for path in files:
        with contextlib.suppress(FileNotFoundError):
            content = path.read_bytes()
            found += [(name, path) for name, value in values.items() if value.encode() in content]
    return found


def test_a_secret_given_in_each_way_reaches_the_job_and_no_stored_file(project, monkeypatch):
    variables = {name: os.urandom(12).hex() for name in ("named", "flagged", "env", "set", "written")}
    files = {name: os.urandom(24).hex() for name in ("dotenv", "key", "input")}
    key = f"-----BEGIN PRIVATE KEY-----\n{files['key']}\n-----END PRIVATE KEY-----\n"
    content = {".env": f"FILE_TOKEN={files['dotenv']}\n", "deploy_key": key, "train.py": ""}
    folder = project.workload("careless", CARELESS.format(**variables), content)
    data = project.workload("data", "nodes: 1", {".netrc": f"password {files['input']}"})
    project.env |= {"NAMED": variables["named"], "FLAGGED": variables["flagged"]}
    project.up(backend="local")
    given = ["--secret", "FLAGGED", "--env", f"ENV_TOKEN={variables['env']}", "--input", f"DATA={data}"]
    shown = project.fab("deploy", folder, *given, "--set", f"SET_API_KEY={variables['set']}", status=1).text
    run = project.last_run()
    everything = " ".join([*variables.values(), files["dotenv"], files["key"]]) + "\n"
    assert (run / "node0/outputs/seen").read_text() == project.run("cksum", input=everything).stdout
    assert (run / "node0/outputs/mode").read_text() == "600\n"
    assert project.last_job()["vars"] == {"MAX_TOKENS": "512"}
    shown += project.fab("jobs").text + project.fab("report").text + project.fab("fetch", "--code").text
    assert [path.name for path in (run / "code").iterdir()] == ["train.py"]
    assert holders(variables, project.home) == [], "a variable is not even on the node"

    # On a new cluster the code comes from the store, and the secrets from this machine again.
    project.fab("down", "--yes")
    assert holders(variables | files, project.home, project.folder / "runs", project.root / "state") == []
    project.up()
    project.env |= {"ENV_TOKEN": variables["env"], "SET_API_KEY": variables["set"]}
    project.env["WRITTEN_TOKEN"] = variables["written"]
    shown += project.fab("resume", "--job", run.name).text
    assert (run / "node0/outputs/seen").read_text() == project.run("cksum", input=everything).stdout
    assert not [name for name, value in (variables | files).items() if value in shown]

    # Whoever is handed the run brings secrets of their own.
    handed = shutil.copytree(run, project.root / "handed")
    (handed / "job.json").write_text(json.dumps({**project.last_job(), "owner": "a colleague"}))
    assert f"Put your own in {handed}/code" in project.refused("fab", "rerun", "--job", handed)
    (handed / "code/.env").write_text("FILE_TOKEN=another-one\n")
    (handed / "code/deploy_key").write_text("\nanother\n")
    project.enter(monkeypatch)
    with gpuherd.connect(project.folder) as cluster:
        rerun = cluster.rerun(handed)
        assert rerun.wait() == 1 and "another" in rerun.logs()
        job = cluster.deploy(data, command='echo "$FLAGGED ${#FLAGGED}"', secrets=["FLAGGED"])
        assert (job.wait(), job.logs()) == (0, "*** 24\n")


def on_local(project, hosts, closing):
    project.up(backend="local", nodes=2)
    return project.home


def on_ssh(project, hosts, closing):
    (hosts.folder / "scratch").mkdir()
    config = "".join(hosts.sshd(name).entry(name) for name in "ab")
    use_hosts(project, config, "a,b", workDir=hosts.folder / "scratch")
    return hosts.folder / "scratch"


def on_slurm(project, hosts, closing):
    slurm = closing.enter_context(contextlib.closing(Slurm(hosts)))
    slurm.use(project, nodes=2)
    return slurm.shared


@neighbour.needs_root
@pytest.mark.parametrize("bring_up", [on_local, on_ssh, on_slurm])
def test_a_second_account_can_read_and_reach_nothing(hosts, bring_up):
    """The user's folders are open to all, as they are on many shared machines."""
    with contextlib.ExitStack() as closing:
        closing.callback(os.umask, os.umask(0o022))
        project = Project(hosts.folder / "user")
        work = bring_up(project, hosts, closing)
        closing.callback(project.close)
        folder = project.workload("study", WAITING, {".env": "A=b"})
        job = project.detach(folder, "--input", f"DATA={folder}/.env")
        until(lambda: project.fab("logs", "--job", job).text.count("is up") == 2)
        project.fab("fetch", "--code", "--job", job)

        assert neighbour.readable(folder), "the check can fail"
        assert neighbour.readable(work, project.home, project.folder / "runs") == []
        ours = [pid for pid, line in mentioning(str(hosts.folder)).items() if "python" in line.partition(" ")[0]]
        ports = neighbour.listening(ours)
        assert ports and {neighbour.answer(port) for port in ports} == {""}
        assert project.states() == {job: "running"}
