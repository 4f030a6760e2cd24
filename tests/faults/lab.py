"""Real local nodes, with their sshd, guard and agent, under a stand-in for Pulumi that costs no seconds.

Each command runs in a forked process, as under `fab`, so that it can be interrupted or have a write fail.
"""

import contextlib
import ctypes
import dataclasses
import errno
import json
import os
import pickle
import pwd
import shutil
import sys
import tempfile
import time
import traceback

from gpuherd.agent.protocol import store_keys
from gpuherd.agent.protocol.budget import Limits
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.store import objects
from gpuherd.agent.system import disk, processes
from gpuherd.core import history
from gpuherd.core.backends.local.node import LocalNode
from gpuherd.core.errors import explained
from gpuherd.core.inventory import Inventory, Node
from gpuherd.core.ssh.agent_bundle import bundle
from gpuherd.provision.api import Cluster
from gpuherd.provision.cluster.destroyed import open_cluster
from gpuherd.provision.cluster.stack import NoCluster, Stack
from gpuherd.provision.jobs import find
from gpuherd.provision.operations import clean, down, live_stacks, power, status
from gpuherd.provision.progress import Sink
from gpuherd.provision.results import retention, stored
from tests.rig import mentioning

CLUSTER = "test-1"
_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH = 24, 1, 2
_compiled = tempfile.TemporaryDirectory()
"""A node's copy of the agent, which spares the next nodes compiling it."""


class Heard(Sink):
    def __init__(self):
        self.lines = []

    def say(self, text):
        self.lines.append(text)

    warn = say


class PlainStack(Stack):
    """Its state is one file with the inventory."""

    def inventory(self):
        if not (self.base / "state.json").exists():
            raise NoCluster("The cluster is down.")
        return Inventory.from_output(json.loads((self.base / "state.json").read_text()))

    def pulumi(self, *words):
        assert words == ("stack", "export")
        held = [{"id": CLUSTER, "outputs": {"kind": "identity"}}] * (self.base / "state.json").exists()
        return json.dumps({"deployment": {"resources": held}})


@dataclasses.dataclass
class Done:
    value: object = None
    error: str = ""
    code: str = ""
    """Empty if the command succeeded, and `interrupted` if it was."""
    said: str = ""


def failing_write(number):
    """That write of the process, counted from 0, meets a full disk."""
    writes = iter(range(number, -(1 << 30), -1))

    def hook(event, arguments):
        opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0] != os.devnull
        if ((opens and not isinstance(arguments[0], int)) or event == "os.rename") and not next(writes):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return lambda: sys.addaudithook(hook)


def interrupt(number, signal):
    """The signal comes as the process opens, renames or starts something for that time."""
    steps = iter(range(number, -(1 << 30), -1))

    def hook(event, _):
        if event in ("open", "os.rename", "subprocess.Popen", "os.kill") and not next(steps):
            os.kill(os.getpid(), signal)

    return lambda: sys.addaudithook(hook)


class Lab:
    def __init__(self, root, nodes=1, hourly_usd=0, budget=None, **limits):
        self.root, self.home, self.folder = root, root / "home", root / "project"
        self.runs, self.store = self.folder / "runs", self.home / "store" / CLUSTER
        self.limits, self.clock_error = Limits("local", nodes, hourly_usd, budget, **limits), 0
        self.nodes = [LocalNode(self.home / "local" / CLUSTER / f"node{rank}") for rank in range(nodes)]
        self.folder.mkdir(parents=True)
        (self.folder / "Pulumi.yaml").write_text("name: lab\n")
        bundle()

    def do(self, command, *arguments, fault=None):
        """Run one of the methods below that take a stack. Anything but a HerdError fails the test."""
        return self.at_once((command, *arguments), fault=fault)[0]

    def at_once(self, *commands, fault=None):
        """Run each of these, a name or a function with its arguments, as a client of its own."""
        clients, results = [], []
        for command, *arguments in commands:
            answer = tempfile.TemporaryFile()  # noqa: SIM115
            if not (pid := os.fork()):
                try:
                    work = command if callable(command) else getattr(self, f"_{command}")
                    answer.write(pickle.dumps(self._run(work, arguments, fault)))
                    answer.flush()
                finally:
                    os._exit(0)
            clients.append((pid, answer))
        for pid, answer in clients:
            with answer:
                os.waitpid(pid, 0)
                answer.seek(0)
                results.append(pickle.loads(answer.read() or pickle.dumps(Done(code="interrupted"))))
        for done in results:
            assert done.code != "crashed", done.error
        return results

    def resize(self, count):
        """As `pulumi up` does with another number of nodes."""
        gone = self.nodes[count:]
        self.limits = self.limits._replace(nodes=count)
        self.nodes = [LocalNode(self.home / "local" / CLUSTER / f"node{rank}") for rank in range(count)]
        self.ok("up")
        for node in gone:
            self.ok(lambda stack, node=node: node.destroy())

    def ok(self, command, *arguments):
        done = self.do(command, *arguments)
        assert not done.code, done
        return done.value

    def _run(self, command, arguments, fault):
        os.environ.update(GPUHERD_HOME=str(self.home), PULUMI_BACKEND_URL=self.root.as_uri())
        for capability in (_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH):  # Or root's nodes could read any file.
            ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
        down.destroy, live_stacks._ask = self._destroy, self._ask
        clock, sink, done = time.time, Heard(), Done()
        time.time = lambda: clock() + self.clock_error
        try:
            if fault:
                fault()
            with explained():
                done.value = command(PlainStack("test", self.folder, sink), *arguments)
        except HerdError as error:
            done.code, done.error = error.code, str(error)
        except KeyboardInterrupt:
            done.code = "interrupted"
        except BaseException:
            done.code, done.error = "crashed", traceback.format_exc()
        done.said = "\n".join(sink.lines)
        return done

    def _up(self, stack):
        objects.write(objects.Folder(self.store), store_keys.LIMITS, self.limits._asdict())
        made, user = self.nodes, pwd.getpwuid(os.getuid())
        for node in made:
            if not node.folder.exists():
                LocalNode.create(CLUSTER, node.folder.name)
                shutil.copytree(_compiled.name, node.home / ".gpuherd/agent", dirs_exist_ok=True)
        common = {"host": "127.0.0.1", "private_address": "127.0.0.1", "user": user.pw_name}
        nodes = [
            Node(name=each.folder.name, port=each.port, id=str(each.folder), work_dir=str(work_dir(each)), **common)
            for each in made
        ]
        price, limits = self.limits.hourly_usd * len(nodes), self.limits._asdict()
        inventory = Inventory(
            backend="local", hourly_usd=price, nodes=nodes, cluster=CLUSTER, store=str(self.store), limits=limits
        )
        history.remember(inventory, self.folder, "lab", "test")
        disk.write_json(self.folder / "state.json", dataclasses.asdict(inventory))

    def _destroy(self, stack, checked=False):
        for node in self.nodes:
            node.destroy(force=checked)
        (self.folder / "state.json").unlink(missing_ok=True)

    def _ask(self, *_):
        return {CLUSTER: {str(each.folder) for each in self.nodes}} if (self.folder / "state.json").exists() else {}

    def _deploy(self, stack, script, wait=True, more=""):
        """Returns the job's id. It is not fetched."""
        (folder := self.root / "workload").mkdir(exist_ok=True)
        (folder / "workload.yaml").write_text(f"run: {json.dumps(script)}\n{more}")
        with Cluster(stack) as cluster:
            job = cluster.deploy(folder)
            if wait:
                job.wait()
        return job.id

    def _sweep(self, stack, script, count, more=""):
        """Queue so many jobs named `sweep`, with N from 0 on."""
        (folder := self.root / "workload").mkdir(exist_ok=True)
        (folder / "workload.yaml").write_text(f"run: {json.dumps(script)}\nvars: {{N: }}\n{more}")
        with Cluster(stack) as cluster:
            cluster.deploy(folder, sweep={"N": range(count)}, name="sweep")

    def _resume_all(self, stack, name=""):
        with Cluster(stack) as cluster:
            return cluster.resume(name).wait()

    def _fetch(self, stack, job=""):
        with Cluster(stack) as cluster:
            cluster.job(job).fetch(refresh=False)

    def _job(self, stack, method, job=""):
        with Cluster(stack) as cluster:
            value = getattr(cluster.job(job), method)()
        return getattr(value, "id", value)

    def _jobs(self, stack):
        with open_cluster(stack) as cluster:
            kept = retention.with_retention(cluster, find.records(cluster), stored.copies(cluster))
            return {job["id"]: job for job in kept}

    def _status(self, stack):
        return status.survey(stack)

    def _stop(self, stack):
        with open_cluster(stack) as cluster:
            power.stop(cluster, force=True)

    def _start(self, stack):
        with open_cluster(stack) as cluster:
            power.start(cluster)

    def _clean(self, stack):
        with open_cluster(stack) as cluster:
            return clean.clean(cluster, cache=True, unfetched=False)

    def _down(self, stack, force=False):
        down.take_down(stack, lambda _: None, force)

    def job_folder(self, job, rank=0):
        return work_dir(self.nodes[rank]) / "jobs" / job

    def is_mirrored(self, job):
        return all((self.job_folder(job, rank) / "mirrored.json").exists() for rank in range(len(self.nodes)))

    def exists(self):
        return any(node.folder.exists() for node in self.nodes)

    def keep_the_agent(self):
        with contextlib.suppress(OSError):
            if not os.listdir(_compiled.name):
                shutil.copytree(work_dir(self.nodes[0]) / "agent", _compiled.name, dirs_exist_ok=True)

    def close(self):
        processes.kill_all(lambda: processes.family(None, mentioning(f"{self.home}/")))
        self.keep_the_agent()
        disk.remove(self.root)


def work_dir(node):
    return node.home / ".gpuherd"


def spoil(path, how):
    """What a power cut, a full disk or a careless hand leaves of a file."""
    if how == "removed":
        path.unlink()
    else:
        os.truncate(path, path.stat().st_size // 2 if how == "torn" else 0)
