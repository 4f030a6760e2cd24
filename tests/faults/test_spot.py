"""Spot nodes that are lost with no client attached. The test plays the group, which rents another machine."""

import functools
import http.server
import os
import subprocess
import sys
import threading
import time

import pytest

from gpuherd.agent.dispatch import cards
from gpuherd.agent.guard import takeover
from gpuherd.agent.guard.ledgers import read_ledgers
from gpuherd.agent.jobs import batches
from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.protocol import manifest, store_keys
from gpuherd.agent.store import file_set, objects, stored_batches
from gpuherd.agent.system import disk, processes
from gpuherd.provision.jobs import losses
from tests.faults.lab import work_dir
from tests.faults.test_pipelines import call, deploy
from tests.hooks import Hook
from tests.rig import until

pytestmark = pytest.mark.heavy
TRAINER = """\
import json, os, random, signal, time

path, stop = os.environ["OUTPUT_DIR"] + "/model.json", []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
slope, attempt = float(open(os.environ["DATA"]).read()), int(os.environ["ATTEMPT"])
model = json.load(open(path)) if os.path.exists(path) else {"step": 0, "weight": 0.0}
print("from step", model["step"])

def save():
    with open(path + ".new", "w") as file:
        json.dump(model, file)
    os.replace(path + ".new", path)

while model["step"] < 200 and not stop:
    x = random.Random(model["step"] + 1000 * int(os.environ["NODE_RANK"])).random()
    model = {"step": model["step"] + 1, "weight": model["weight"] - 0.01 * (model["weight"] - slope) * x * x}
    if model["step"] % 50 == 0:
        save()
    if attempt <= int(os.environ["V"]) and model["step"] == 50 * attempt + 10:
        print("waiting in attempt", attempt)
        while not stop:
            time.sleep(0.05)
save()
"""


class Metadata(http.server.ThreadingHTTPServer):
    """A metadata service that gives `notices` spot notices, one to each node that asks."""

    notices = 0

    class Handler(http.server.BaseHTTPRequestHandler):
        def _answer(self, status, body=b""):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_PUT(self):
            self._answer(200, b"token")

        def do_GET(self):
            asked = self.path.endswith("/spot/instance-action") and self.headers["X-aws-ec2-metadata-token"] == "token"
            if asked and self.server.notices:
                self.server.notices -= 1
                self._answer(200, b'{"action": "terminate", "time": "2030-01-01T00:00:00Z"}')
            else:
                self._answer(404)

        def log_message(self, *_):
            pass


@pytest.fixture
def metadata(monkeypatch):
    with Metadata(("127.0.0.1", 0), Metadata.Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def train(lab, waits, **options):
    (folder := lab.root / "workload").mkdir(exist_ok=True)
    (folder / "train.py").write_text(TRAINER)
    (lab.root / "slope").write_text("3.5")
    job = deploy(lab, "python3 -u train.py", "", set={"V": waits}, input={"DATA": str(lab.root / "slope")}, **options)
    disk.remove(folder)
    disk.remove(lab.root / "slope")
    return job


def unbroken(tmp_path, rank=0):
    (tmp_path / "slope").write_text("3.5")
    (outputs := tmp_path / f"unbroken{rank}").mkdir()
    env = {"OUTPUT_DIR": outputs, "DATA": tmp_path / "slope", "ATTEMPT": "1", "V": "0", "NODE_RANK": str(rank)}
    subprocess.run([sys.executable, "-Sc", TRAINER], env=env, check=True, stdout=subprocess.DEVNULL)
    return (outputs / "model.json").read_text()


def stored(lab, job, path, node="node0"):
    store, prefix = objects.Folder(lab.store), store_keys.file_set(job, node)
    parts = file_set.contents(store, prefix).get(path, {}).get("parts", [])
    return b"".join(store.get(file_set.part_key(prefix, digest)) or b"" for digest, _ in parts).decode()


def await_mirror(lab, job, text, node="node0"):
    """Until the store has that line of the log, the job's journal, and its inputs."""
    store = objects.Folder(lab.store)

    def has_all():
        journal = [each.journal for each in stored_batches.read_all(store) if job in each.journal.members][-1:]
        record = objects.read(store, store_keys.record(job, node))
        if not (journal and job in journal[0].began and "bytes" in record):
            return False
        inputs = {
            source["key"] for source in journal[0].request(job)["inputs"].values() if source["kind"] != "download"
        }
        return (
            text in stored(lab, job, "log.txt", node) and inputs <= file_set.contents(store, store_keys.INPUTS).keys()
        )

    until(has_all)


def lose(lab, rank=0):
    """With no notice. The machine's disk goes with it."""
    node = lab.nodes[rank]
    processes.kill_all(node.processes)
    disk.remove(node.folder)
    lab.ok("up")


def await_end(lab, job, rank=0):
    until(lambda: disk.read_json(lab.job_folder(job, rank) / "state.json").get("state") == "succeeded")


def test_a_job_loses_its_node_three_times_and_ends_with_the_weights_of_an_unbroken_run(labs, metadata, tmp_path):
    lab = labs(spot=True, hourly_usd=1)
    job = train(lab, waits=3)
    child = deploy(lab, 'cat "$A/model.json"', "", input={"A": f"job:{job}"})

    await_mirror(lab, job, "waiting in attempt 1")
    metadata.notices = 1
    until(lambda: not lab.exists())
    lab.ok("up")
    for attempt in (2, 3):
        await_mirror(lab, job, f"waiting in attempt {attempt}")
        lose(lab)
    await_end(lab, child)

    assert call(lab, child, "logs") == unbroken(tmp_path)
    log = call(lab, job, "logs").splitlines()
    assert [line for line in log if line.startswith("from")] == [f"from step {step}" for step in (0, 60, 100, 150)]
    record, status = lab.ok("jobs")[job], lab.ok("status")
    assert (record["state"], record["retries"], len(record["attempts"])) == ("succeeded", 0, 4)
    assert [(loss["job"], loss["cause"]) for loss in status["losses"]] == [(job, "spot"), (job, "lost"), (job, "lost")]
    assert all(loss["paused_seconds"] > 0 for loss in status["losses"])
    assert all(loss["has_saved"] for loss in record["losses"])
    assert "It lost node0 on" in losses.sentences(record)[0] and "after a notice" in losses.sentences(record)[0]
    assert '"step": 60' in stored(lab, job, "earlier/attempt1/outputs/model.json")
    ledgers = sorted(
        (entry.ledger for entry in read_ledgers(objects.Folder(lab.store)).values()), key=lambda each: each.first
    )
    assert [ledger.follows for ledger in ledgers] == ["", "spot", "lost", "lost"]


def test_a_job_on_two_nodes_outlives_the_loss_of_each_and_keeps_its_secret_while_the_first_lasts(
    labs, metadata, tmp_path, monkeypatch
):
    lab = labs(nodes=2, spot=True)
    monkeypatch.setenv("TOKEN", "not on any disk")
    first = deploy(lab, 'echo "${#TOKEN} in $ATTEMPT"; [ $ATTEMPT = 2 ] || sleep 600', "secrets: [TOKEN]")
    job = train(lab, waits=2)
    monkeypatch.delenv("TOKEN")
    await_mirror(lab, first, "15 in 1", "node1")
    lose(lab, 1)

    for node in ("node0", "node1"):
        await_mirror(lab, job, "waiting in attempt 1", node)
    store, key = objects.Folder(lab.store), store_keys.record(first, "node0")
    until(lambda: (kept := objects.read(store, key))["complete"] and kept["state"]["state"] == "succeeded")
    lose(lab, 0)
    for node in ("node0", "node1"):
        await_mirror(lab, job, "waiting in attempt 2", node)
    metadata.notices = 1
    until(lambda: not all(node.folder.exists() for node in lab.nodes))
    lab.ok("up")
    for rank in range(2):
        await_end(lab, job, rank)
    for rank, second_start in enumerate((50, 60)):  # The node that was not lost could save.
        log = call(lab, job, "logs", f"node{rank}").splitlines()
        assert [line for line in log if "from" in line] == [f"from step {step}" for step in (0, second_start, 110)]
        assert (lab.job_folder(job, rank) / "outputs/model.json").read_text() == unbroken(tmp_path, rank)
    assert call(lab, first, "logs", "node1").endswith("15 in 2\n") and lab.ok("jobs")[first]["state"] == "succeeded"


def test_nothing_stays_rented_for_jobs_whose_secrets_are_gone_and_the_hook_says_so(labs, monkeypatch):
    lab = labs(spot=True)
    monkeypatch.setenv("TOKEN", "not on any disk")
    script = 'echo "$TOKEN$(cat .env 2>/dev/null)" | wc -c; cat "$OUTPUT_DIR/x" && exit; echo saved > "$OUTPUT_DIR/x"; '
    job = deploy(lab, script + "echo ready; sleep 600", "cpus: 0\nsecrets: [TOKEN]", nodes=1)
    (lab.root / "workload/.env").write_text("API_KEY=abcdefghijklmnop")
    with_file = deploy(lab, script + "echo ready; sleep 600", nodes=1)
    for each in (job, with_file):
        await_mirror(lab, each, "ready")
    with Hook() as hook:
        objects.write(objects.Folder(lab.store), store_keys.NOTIFY, {"url": hook.url, "stack": "lab/test"})
        lose(lab)
        until(lambda: not lab.nodes[0].sshd() and len(hook.events) >= 3)
    held = {event["id"]: event["text"] for event in hook.events if event["event"] == "held"}
    assert "It waits for TOKEN" in held[job] and "The file .env in its code is a secret" in held[with_file]
    assert [event["state"] for event in hook.events if event["event"] == "stop"] == ["held"]
    jobs = lab.ok("jobs")
    assert [(jobs[each]["state"], jobs[each]["cause"]) for each in (job, with_file)] == [
        ("queued", "secrets"),
        ("queued", "files"),
    ]
    assert "nothing stays rented" in lab.ok("status")["nodes"][0]["reason"]
    call(lab, job, "fetch")
    assert (lab.runs / job / "node0/outputs/x").read_text() == "saved\n"

    disk.remove(lab.nodes[0].folder)  # As a group's size of 0 does.
    lab.ok("up")
    until(lambda: takeover.is_done(work_dir(lab.nodes[0])))
    assert [lab.ok("jobs")[each]["state"] for each in (job, with_file)] == ["queued", "queued"]
    assert lab.ok("resume_all") == 0
    assert call(lab, job, "logs").endswith("16\nsaved\n") and call(lab, with_file, "logs").endswith("25\nsaved\n")


def test_jobs_whose_input_was_not_in_the_store_are_held_and_go_on_once_it_is_sent_again(labs):
    lab = labs(spot=True)
    (lab.root / "rows").write_text("1,2")
    script = 'echo "$(cat "$DATA") in $ATTEMPT"; [ $V$ATTEMPT != 11 ] || sleep 600'
    first = deploy(
        lab,
        script,
        f"cpus: {cards.measure('', False).cores}",
        sweep={"V": [1, 2]},
        input={"DATA": str(lab.root / "rows")},
    )
    await_mirror(lab, first, "1,2 in 1")
    processes.kill_all(lab.nodes[0].processes)
    disk.remove(lab.store / store_keys.INPUTS)
    lose(lab)
    until(lambda: not lab.nodes[0].sshd())
    jobs = lab.ok("jobs")
    assert [(job["state"], job["cause"]) for job in jobs.values()] == [("queued", "files")] * 2
    assert lab.ok("resume_all") == 0
    assert {call(lab, job, "logs").splitlines()[-1] for job in jobs} == {"1,2 in 2", "1,2 in 1"}


def test_a_run_whose_booking_went_with_the_first_node_is_not_started_again(labs):
    lab = labs(nodes=2, spot=True)
    store, starts = objects.Folder(lab.store), lab.root / "gate"
    deploy(lab, 'touch "$GATE.$NODE_RANK"; until [ -e "$GATE" ]; do sleep 0.1; done', "")
    until(starts.with_suffix(".1").exists)  # Both nodes take jobs, so each gets one of the runs.
    deploy(lab, 'echo $V >> "$GATE"; until [ $(wc -l < "$GATE") -ge 2 ]; do sleep 0.1; done', sweep={"V": [1, 2]})
    starts.touch()

    def finished():
        return next((each for each in stored_batches.read_all(store)[1:] if each.journal.is_finished), None)

    def forget_booking():
        processes.kill_all(lab.nodes[0].processes)
        batch = finished()
        store.put(f"{batch.key}.log", b"".join(line for line in batch.log.splitlines(True) if job.encode() not in line))

    jobs = {booking.nodes[0]: name for name, booking in until(finished).journal.began.items()}
    until(lambda: all(objects.read(store, store_keys.record(jobs[node], node)).get("complete") for node in jobs))
    job = jobs["node1"]
    record = store.get(key := store_keys.record(job, "node1"))

    forget_booking()
    store.delete(key)  # Only node1 knows.
    lose(lab)
    assert until(finished).journal.ended[job].state["state"] == "succeeded"
    assert sorted(starts.read_text().split()) == ["1", "2"]

    forget_booking()
    processes.kill_all(lab.nodes[1].processes)
    disk.remove(lab.nodes[1].folder)
    store.put(key, record)  # Only the store knows.
    lose(lab)
    assert until(finished).journal.ended[job].state["state"] == "succeeded"
    assert sorted(starts.read_text().split()) == ["1", "2"]


def test_a_job_goes_on_with_what_is_left_of_its_timeout_and_a_resume_has_all_of_it(labs):
    lab = labs(spot=True)
    job = deploy(lab, 'echo "in $ATTEMPT"; [ $ATTEMPT = 3 ] || sleep 600', "timeout: 1h")
    await_mirror(lab, job, "in 1")
    processes.kill_all(lab.nodes[0].processes)
    store, key = objects.Folder(lab.store), store_keys.record(job, "node0")
    record = objects.read(store, key)
    record["state"]["attempts"][0]["started"] = time.time() - 3599
    objects.write(store, key, record)
    lose(lab)
    until(lambda: disk.read_json(lab.job_folder(job) / "state.json").get("cause") == "timeout")
    call(lab, job, "resume")
    assert call(lab, job, "wait") == 0 and "seconds_run" not in disk.read_json(lab.job_folder(job) / "request.json")


@pytest.fixture
def web(tmp_path):
    (tmp_path / "rows.csv").write_text("1,2")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/rows.csv"
        server.shutdown()


def test_a_sweep_with_a_public_download_goes_on_and_a_run_whose_last_files_were_not_stored_runs_again(labs, web):
    lab = labs(spot=True)
    script = 'echo "$V in $ATTEMPT" | tee "$OUTPUT_DIR/x"; [ $V != 3 ] || [ $ATTEMPT = 2 ] || sleep 600'
    deploy(lab, f'test -s "$WEB"; {script}', f"cpus: 0\ninputs: {{WEB: '{web}'}}", sweep={"V": [1, 2, 3]}, name="grid")
    ids = {job["vars"]["V"]: name for name, job in lab.ok("jobs").items()}
    await_mirror(lab, ids["3"], "3 in 1")
    store = objects.Folder(lab.store)
    until(lambda: all(lab.is_mirrored(ids[value]) for value in "12"))
    until(lambda: len(stored_batches.read_all(store)[0].journal.ended) == 2)
    processes.kill_all(lab.nodes[0].processes)
    for value, is_stored in (("1", True), ("2", False)):  # Both were lost before they could say that they had ended.
        record = objects.read(store, key := store_keys.record(ids[value], "node0"))
        record["state"] |= {"state": "running", "phase": "storing", "ended": None}
        objects.write(store, key, record | {"complete": is_stored, "has_last_files": is_stored})
    batch = stored_batches.read_all(store)[0]
    store.put(f"{batch.key}.log", b"".join(line for line in batch.log.splitlines(True) if b"Ended" not in line))
    assert [lab.ok("jobs")[ids[value]]["state"] for value in "12"] == ["succeeded", "interrupted"]
    lose(lab)
    for value in "23":
        await_end(lab, ids[value])
    for name in ids.values():
        call(lab, name, "fetch")
    signed = stored_batches.read_all(store)[0].journal
    signed.batch["request"]["inputs"]["WEB"]["key"] = manifest.digest(f"{web}?signature=1".encode())
    assert signed.needs_secrets
    assert [(lab.runs / name / "node0/outputs/x").read_text() for name in ids.values()] == [
        "1 in 1\n",
        "2 in 2\n",
        "3 in 2\n",
    ]


def test_a_success_on_the_second_node_frees_its_room_and_is_made_again_if_its_last_files_go_with_the_node(labs):
    lab = labs(nodes=2, spot=True)
    store, gate, cores = objects.Folder(lab.store), lab.root / "gate", cards.measure("", False).cores
    wait = 'until [ -e "$GATE" ]; do sleep 0.1; done'
    deploy(lab, f'touch "$GATE.$NODE_RANK"; {wait}', "")
    until(gate.with_suffix(".1").exists)  # Both nodes take jobs, so each gets one of the runs.
    script = 'until [ -e "$GATE.runs" ]; do sleep 0.1; done; echo "made in $ATTEMPT" > "$OUTPUT_DIR/x"'
    first = deploy(lab, script, f"cpus: {cores / 2}", sweep={"V": [1, 2]})
    gate.touch()

    def on_second_node():
        began = (each.journal.began for each in stored_batches.read_all(store) if first in each.journal.members)
        return next((job for each in began for job, booking in each.items() if booking.nodes == ["node1"]), None)

    job = until(on_second_node)
    obstacle = refuse(lab, job, "node1", "made in 1\n")
    gate.with_suffix(".runs").touch()
    await_end(lab, deploy(lab, "true", f"cpus: {cores}", nodes=1))
    processes.kill_all(lab.nodes[1].processes)
    obstacle.rmdir()
    lose(lab, 1)
    until(lambda: stored(lab, job, "outputs/x", "node1") == "made in 2\n")
    until(lambda: all(each.journal.is_finished for each in stored_batches.read_all(store)))
    assert lab.ok("jobs")[job]["state"] == "succeeded"


def refuse(lab, job, node, content):
    """Have the store refuse a file with this content, until the folder that is returned is removed."""
    obstacle = lab.store / file_set.part_key(store_keys.file_set(job, node), manifest.digest(content.encode()))
    obstacle.mkdir(parents=True)
    return obstacle


def test_a_job_on_two_nodes_has_not_succeeded_until_the_store_has_the_files_of_both(labs):
    lab = labs(nodes=2, spot=True)
    store, wait = objects.Folder(lab.store), 'until [ -e "$GATE" ]; do sleep 0.1; done'
    job = deploy(lab, f'{wait}; echo "rank $NODE_RANK in $ATTEMPT" > "$OUTPUT_DIR/x"', "")
    obstacle = refuse(lab, job, "node1", "rank 1 in 1\n")
    (lab.root / "gate").touch()
    until(lambda: objects.read(store, store_keys.record(job, "node0")).get("complete"))
    assert lab.ok("jobs")[job]["state"] == "running"

    processes.kill_all(lab.nodes[1].processes)
    obstacle.rmdir()
    lose(lab, 1)
    await_end(lab, job)
    assert [stored(lab, job, "outputs/x", f"node{rank}") for rank in (0, 1)] == ["rank 0 in 2\n", "rank 1 in 2\n"]


def test_a_job_whose_results_the_store_refuses_keeps_no_node_awake_and_does_not_succeed(labs):
    lab = labs(spot=True)
    job = deploy(lab, 'until [ -e "$GATE" ]; do sleep 0.1; done; echo made > "$OUTPUT_DIR/x"')
    folder = JobFolder(work_dir(lab.nodes[0]), job)
    refuse(lab, job, "node0", "made\n")
    (lab.root / "gate").touch()
    until(lambda: folder.saved_state().get("phase") == "storing")
    objects.write(objects.Folder(lab.store), store_keys.LIMITS, lab.limits._replace(idle_timeout=1)._asdict())
    asked = until(folder.stop_request)[0]
    folder.ask_to_stop(asked.state, asked.reason, 0, asked.cause)  # As when its minute to save is over.
    until(lambda: folder.saved_state()["phase"] == "ended")
    assert (folder.state()["state"], folder.state()["cause"]) == ("interrupted", "idle")


def stall_upload(lab, job, node):
    """Have the node's mirror hang once it comes to the job's files, as it does during a long upload."""
    index = lab.store / file_set.index_key(store_keys.file_set(job, node))
    index.parent.mkdir(parents=True)
    os.mkfifo(index)
    return index


def test_a_deploy_that_comes_during_a_long_upload_reaches_the_store_and_no_attempt_of_it_starts_twice(labs):
    lab = labs(spot=True)
    store, cores = objects.Folder(lab.store), f"cpus: {cards.measure('', False).cores}"
    deploy(lab, 'until [ -e "$GATE" ]; do sleep 0.1; done', cores)
    slow = deploy(lab, "true", cores)
    stalled, starts = stall_upload(lab, slow, "node0"), lab.root / "gate.starts"
    (lab.root / "gate").touch()
    until(lambda: slow in objects.read(store, store_keys.roster("node0")).get("jobs", ()))
    late = deploy(lab, 'echo $ATTEMPT >> "$GATE.starts"; [ $(wc -l < "$GATE.starts") = 2 ] || sleep 600', cores)
    batch = until(lambda: next((each for each in stored_batches.read_all(store) if late in each.journal.began), None))
    until(lambda: starts.exists() and starts.read_text())
    processes.kill_all(lab.nodes[0].processes)
    assert "bytes" not in objects.read(store, store_keys.record(late, "node0"))

    store.put(f"{batch.key}.log", b"")  # Nor had its booking been mirrored.
    stalled.unlink()
    lose(lab)
    await_end(lab, late)
    assert starts.read_text().split() == ["1", "2"]


def test_a_job_that_never_saves_is_held_and_one_that_was_stopped_stays_so(labs):
    lab = labs(spot=True)
    parent = deploy(lab, 'echo made > "$OUTPUT_DIR/x"')
    script = 'echo "$(cat "$A/x") in $ATTEMPT"; [ $ATTEMPT = 5 ] || sleep 600'
    job = deploy(lab, script, input={"A": f"job:{parent}"})
    for attempt in (1, 2, 3):
        await_mirror(lab, job, f"made in {attempt}")
        lose(lab)
    until(lambda: not lab.nodes[0].sshd())
    record = lab.ok("jobs")[job]
    assert (record["state"], record["cause"], len(record["attempts"])) == ("queued", "held", 3)

    call(lab, job, "resume")
    await_mirror(lab, job, "made in 4")
    lab.ok("stop")
    lose(lab)
    until(lambda: takeover.is_done(work_dir(lab.nodes[0])))
    lab.ok("start")
    assert lab.ok("jobs")[job]["state"] == "interrupted"
    call(lab, job, "resume")
    assert call(lab, job, "wait") == 0 and call(lab, job, "logs").endswith("made in 5\n")


def test_a_lost_job_does_not_go_on_until_the_store_has_its_new_turn(labs):
    lab = labs(spot=True)
    job = deploy(lab, 'echo "in $ATTEMPT"; [ $ATTEMPT = 2 ] || sleep 600')
    await_mirror(lab, job, "in 1")
    folder, stored_queue = JobFolder(work_dir(lab.nodes[0]), job), lab.store / store_keys.BATCHES
    stored_queue.chmod(0o500)
    folder.ask_to_stop("interrupted", "It lost a peer.", cause="lost")
    until(lambda: len(batches.listed(folder.root)) == 2)
    deploy(lab, "true")  # By its end the scheduler has started all that it would.
    assert job in batches.BatchFile(folder.root, batches.listed(folder.root)[1]).journal.waiting
    stored_queue.chmod(0o700)
    await_end(lab, job)
