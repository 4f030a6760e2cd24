"""Real jobs on two local nodes, each hit by one fault at a seeded random moment.

FAULT_ROUNDS=200 pytest tests/test_faults.py -m heavy runs more of them, and FAULT_FIRST sets the first seed.
"""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from gpuherd.agent.system import processes
from tests.hosts import Relay
from tests.rig import Project, holding, mentioning, until

pytestmark = pytest.mark.heavy
FIRST, ROUNDS = int(os.environ.get("FAULT_FIRST", 0)), int(os.environ.get("FAULT_ROUNDS", 8))
FAULTS = ["client", "supervisor", "rank", "sshd", "cut", "stall", "disk", "twins"]
STEPS = 12
# The witness files lie outside the nodes, so they tell what really happened whatever the nodes' records say.
JOB = f"""
vars: {{WITNESS: , BALLAST: }}
run: |
  note() {{ echo "$@" >> "$WITNESS/$JOB_ID.$NODE_RANK"; }}
  note began $$
  setsid sleep 600 &
  for step in $(seq {STEPS}); do
    for folder in "$OUTPUT_DIR" .; do
      {{ cat "$DATA"; echo $step; }} > "$folder/draft"; mv "$folder/draft" "$folder/step$step"
    done
    note saved $step; echo step $step; sleep 0.05
  done
  note done
"""


class Arena(Project):
    """Its nodes live on a small disk in a mount namespace, and every SSH connection goes through a relay."""

    def __init__(self, root):
        super().__init__(root)
        self.nodes = self.home / "local"
        self.nodes.mkdir(parents=True)
        mount = 'mount -t tmpfs -o size=100m none "$0" && echo mounted && exec cat'
        command = ["unshare", "--mount", "sh", "-c", mount, self.nodes]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self.holder.stdout.readline():
            pytest.skip("needs the right to make a mount namespace")
        self.inside = ["nsenter", f"--target={self.holder.pid}", "--mount", f"--wdns={self.folder}"]
        self.disk = Path(f"/proc/{self.holder.pid}/root{self.nodes}")
        self.relays = []
        (root / "bin").mkdir()
        self.env["PATH"] = f"{root / 'bin'}:{self.env['PATH']}"

    def run(self, *command, **options):
        return super().run(*self.inside, *command, **options)

    def spawn(self, *command, **options):
        return super().spawn(*self.inside, *command, **options)

    def build(self):
        self.up(backend="local", nodes=2)
        self.relays = [Relay(node["port"]) for node in self.inventory()["nodes"]]
        swaps = "".join(f'set -- "${{@/#Port={relay.target}/Port={relay.port}}}"\n' for relay in self.relays)
        (self.root / "bin/ssh").write_text(f'#!/bin/bash\n{swaps}exec {shutil.which("ssh")} "$@"\n')
        (self.root / "bin/ssh").chmod(0o755)

    def raze(self):
        relays, self.relays = self.relays, []
        self.destroy()
        for relay in relays:
            relay.close()
        assert list(self.disk.iterdir()) == []
        until(lambda: mentioning(f"GPUHERD_LOCAL_NODE={self.nodes}") == {}, 30)

    def holding(self, suffix):
        """The processes that have a file of that name open."""
        return holding(self.nodes, suffix)


@pytest.fixture(scope="module")
def arena(tmp_path_factory):
    made = Arena(tmp_path_factory.mktemp("faults"))
    yield made
    made.close()
    made.holder.communicate()


def kill(pids):
    processes.send(filter(None, map(processes.inspect, pids)), signal.SIGKILL)


def strike(fault, arena, client, witness, dice):
    """Wait for a random one of the deploy's stages, then a little longer, and do the damage."""
    rank = dice.randrange(2)
    relay, sent = arena.relays[rank], [each.moved["up"] for each in arena.relays]

    def notes():
        return "".join(path.read_text() for path in witness.glob(f"*.{rank}"))

    stages = [
        lambda: relay.moved["up"] > sent[rank],
        lambda: arena.relays[0].moved["up"] > sent[0] + 1_000_000,
        lambda: arena.holding(f"node{rank}/home/.gpuherd/jobs/*/lock"),
        notes,
        lambda: f"saved {STEPS // 2}" in notes(),
        lambda: "done" in notes(),
    ]
    stage = dice.choice(stages[{"supervisor": 2, "rank": 3}.get(fault, 0) :])
    while not stage() and client.poll() is None:
        time.sleep(0.005)
    time.sleep(dice.uniform(0, 0.1))
    if fault == "client":
        client.kill()
    elif fault == "supervisor":
        kill(arena.holding(f"node{rank}/home/.gpuherd/jobs/*/lock"))
    elif fault == "rank":
        kill([int(notes().split()[1])])
    elif fault == "sshd":
        listener = [pid for pid, line in mentioning(f"{arena.nodes}/").items() if f"node{rank}/sshd_config" in line]
        kill(each.pid for each in processes.family(None, listener) if "sshd" in name_of(each.pid))
    elif fault == "cut":
        relay.cut()
    elif fault == "stall":
        relay.flowing.clear()
        time.sleep(dice.choice([1, 1, 3, 30]))  # The last is longer than OpenSSH waits.
        relay.flowing.set()
    elif fault == "disk":
        with (
            contextlib.suppress(OSError),
            open("/dev/zero", "rb") as zeros,
            open(arena.disk / "filler", "wb") as filler,
        ):
            shutil.copyfileobj(zeros, filler)


def name_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text()
    return ""


@pytest.mark.parametrize("seed", range(FIRST, FIRST + ROUNDS), ids=lambda seed: f"{seed}-{FAULTS[seed % len(FAULTS)]}")
def test_a_fault_loses_nothing_and_leaves_nothing(arena, seed):
    dice, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    if not arena.relays:
        arena.build()
    witness, data = arena.root / f"witness{seed}", arena.root / "data"
    witness.mkdir()
    data.write_bytes(content := dice.randbytes(dice.choice([1000, 100_000])))
    (arena.root / "ballast").write_bytes(dice.randbytes(3 << 20))
    deploy = ["fab", "deploy", arena.workload("w", JOB, {"seed": str(seed)}), "--input", f"DATA={data}"]
    deploy += ["--input", f"BALLAST={arena.root}/ballast"]  # So that there is an upload to interrupt.
    known = arena.states()

    clients = [arena.spawn(*deploy, "--set", f"WITNESS={witness}") for _ in range(2 if fault == "twins" else 1)]
    strike(fault, arena, clients[0], witness, dice)
    said = "".join(client.communicate(timeout=300)[0] for client in clients)
    assert "Traceback" not in said, said
    (arena.disk / "filler").unlink(missing_ok=True)
    if fault == "sshd":
        arena.fab("start")

    arena.fab("deploy", arena.workload("next", "run: 'true'"))  # It queues behind the others, so they have ended.
    new = {job: state for job, state in arena.states().items() if job not in {*known, arena.last_run().name}}
    assert {path.stem for path in witness.iterdir()} <= new.keys()
    if fault == "twins":
        assert (list(new.values()), [client.returncode for client in clients]) == (["succeeded"] * 2, [0, 0]), said
    for job, state in new.items():
        notes = [path.read_text() if path.exists() else "" for path in (witness / f"{job}.{rank}" for rank in (0, 1))]
        if all("done" in note for note in notes):  # Only a last-moment hit on the job itself can still spoil it.
            true = {
                "succeeded",
                *{"supervisor": ["interrupted"], "rank": ["failed"], "disk": ["failed"]}.get(fault, []),
            }
        else:
            never_began = [] if any(notes) else ["cancelled"]
            true = {"supervisor": ["interrupted", *never_began], "rank": ["failed"], "disk": ["failed", *never_began]}
            true = true.get(fault, never_began)
        assert state in true, said
        assert clients[0].returncode != 0 or state == "succeeded", said
        assert fault != "disk" or state == "succeeded" or "disk is" in said, said
        arena.fab("fetch", "--job", job, status=None if state == "cancelled" else 0)
        for rank, note in enumerate(notes):
            for step in (line.split()[1] for line in note.splitlines() if line.startswith("saved")):
                for kind in ("outputs", "files"):
                    saved = arena.folder / "runs" / job / f"node{rank}" / kind / f"step{step}"
                    assert saved.read_bytes() == content + f"{step}\n".encode(), saved
    assert mentioning(f"WITNESS={witness}") == {}
    until(lambda: not arena.holding("jobs/*/*"), 30)
    if dice.random() < 0.3 or seed == FIRST + ROUNDS - 1 or shutil.disk_usage(arena.disk).free < 50 << 20:
        arena.raze()
