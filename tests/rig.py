"""A throw-away gpuherd project, driven through the commands that a user types."""

import contextlib
import glob
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from gpuherd.agent.system import processes
from gpuherd.core.inventory import inventory_output

REPO = Path(__file__).resolve().parents[1]
SHARED = REPO.parent / "shared"
UV_CACHE = os.environ.get("UV_CACHE_DIR", str(REPO / "build" / "uv-cache"))
_EMPTY_STACK = {}


def until(condition, seconds=120):
    """Poll until `condition()` is true, and return its value. The limit only ends a test that hangs."""
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        assert asked < deadline, "the condition never came true"
        time.sleep(min(1, max(0.1, time.monotonic() - asked)))  # A look that runs a command must not take a whole core.


class Project:
    """Its own folder, Pulumi state and GPUHERD_HOME, with no way to reach AWS."""

    def __init__(self, root):
        self.root = root
        self.folder = root / "project"
        self.home = root / "gpuherd home"
        self.folder.mkdir(parents=True)
        (root / "state").mkdir()
        for name in ("Pulumi.yaml", "__main__.py", "fabfile.py", "fabric.yaml"):
            if (REPO / name).exists():
                shutil.copy(REPO / name, self.folder)
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "PULUMI_", "SSH_"))},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "GPUHERD_HOME": str(self.home),
            "UV_CACHE_DIR": UV_CACHE,
            "PULUMI_HOME": str(root / "pulumi"),
            "PULUMI_BACKEND_URL": (root / "state").as_uri(),
            "PULUMI_CONFIG_PASSPHRASE": "",
            "PULUMI_SKIP_UPDATE_CHECK": "true",
            "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "GPUHERD_ADDRESS_URL": "http://127.0.0.1:9",
            "COLUMNS": "200",
            "GOGC": "400",  # Or Pulumi spends much of its start-up collecting garbage.
        }

    def enter(self, monkeypatch):
        """Give this process the project's environment, for calls to the Python API."""
        for name in os.environ.keys() - self.env.keys() - {"PYTEST_CURRENT_TEST"}:
            monkeypatch.delenv(name)
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)

    def pretend_gpus(self, count):
        """Nodes that come up after this see so many idle cards, through a stand-in for nvidia-smi."""
        own = os.urandom(4).hex()  # Stacks on one machine see each other's bookings of the same card.
        cards = "".join(f"{number}, GPU-{own}-{number}, 595.58.03, 15360, 7.5, Tesla T4\n" for number in range(count))
        (program := self.root / "driver/nvidia-smi").parent.mkdir()
        program.write_text(f'#!/bin/sh\ncase "$1" in --query-gpu=index,uuid,driver*) printf "{cards}";; esac\n')
        program.chmod(0o755)
        self.env["PATH"] = f"{program.parent}{os.pathsep}{self.env['PATH']}"
        self.env.pop("CUDA_VISIBLE_DEVICES", None)

    def run(self, *command, status=0, env=None, **options):
        """Run in the project and check the exit status (None: any). `.text` is both output streams."""
        options.setdefault("cwd", self.folder)
        if "input" not in options:
            options["stdin"] = subprocess.DEVNULL
        done = subprocess.run(
            [str(word) for word in command],
            env={**self.env, **(env or {})},
            capture_output=True,
            text=True,
            errors="surrogateescape",
            **options,
        )
        done.text = done.stdout + done.stderr
        assert status is None or done.returncode == status, f"{command} exited {done.returncode}:\n{done.text}"
        return done

    def spawn(self, *command, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
        return subprocess.Popen([str(word) for word in command], cwd=self.folder, env=self.env, text=True, **options)

    def pulumi(self, *words, **options):
        return self.run("pulumi", "--non-interactive", *words, **options)

    def fab(self, *words, **options):
        return self.run("fab", *words, **options)

    def json(self, *words, **options):
        done = self.fab(*words, "--json", **options)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def refused(self, *command, **options):
        """The message of a command that must fail without a traceback."""
        done = self.run(*command, status=None, **options)
        assert done.returncode != 0, done.text
        assert "Traceback" not in done.text, done.text
        return done.text

    def _select_stack(self):
        """Pulumi makes the empty stack of a stock project once. Others get copies, and are spared deriving a key."""
        state, project_file = self.root / "state", self.folder.resolve() / "Pulumi.yaml"
        stock = project_file.read_bytes() == (REPO / "Pulumi.yaml").read_bytes()
        fresh = stock and self.env.get("PULUMI_BACKEND_URL") == state.as_uri() and not any(state.iterdir())
        selection = f"pulumi/workspaces/gpuherd-{hashlib.sha1(bytes(project_file)).hexdigest()}-workspace.json"
        if fresh and _EMPTY_STACK:
            for path, content in {**_EMPTY_STACK, selection: b'{"stack": "test"}'}.items():
                (self.root / path).parent.mkdir(parents=True, exist_ok=True)
                (self.root / path).write_bytes(content)
            return
        self.pulumi("stack", "select", "--create", "test")
        if fresh and (self.root / selection).exists():
            files = filter(Path.is_file, [self.folder / "Pulumi.test.yaml", *state.rglob("*")])
            _EMPTY_STACK.update({path.relative_to(self.root): path.read_bytes() for path in files})

    def configure(self, **config):
        self._select_stack()
        if config:
            self.pulumi("config", "set-all", *(f"--plaintext={key}={value}" for key, value in config.items()))

    def up(self, **config):
        self.configure()
        return self.pulumi("up", "--yes", "--skip-preview", *(f"--config={key}={each}" for key, each in config.items()))

    def destroy(self, **options):
        return self.pulumi("destroy", "--yes", "--skip-preview", **options)

    def inventory(self):
        return inventory_output(json.loads(self.pulumi("stack", "export").stdout)["deployment"]["resources"])

    def workload(self, name, yaml, files=None):
        """Write a workload folder beside the project, and return its path."""
        folder = self.root / "workloads" / name
        for path, content in {"workload.yaml": yaml, **(files or {})}.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder

    def last_run(self):
        """The newest folder in runs/."""
        return max((self.folder / "runs").glob("20*/job.json"), key=lambda path: path.parent.name).parent

    def last_job(self):
        return json.loads((self.last_run() / "job.json").read_text())

    def log(self, node="node0"):
        return (self.last_run() / node / "log.txt").read_bytes().decode(errors="surrogateescape")

    def detach(self, *words, **options):
        """Deploy without waiting, and return the job's id."""
        return self.fab("deploy", *words, "--detach", **options).stdout.strip()

    def states(self):
        return {job["id"]: job["state"] for job in self.json("jobs")}

    def close(self):
        """Remove whatever is up. Local nodes are killed, which needs no Pulumi and waits for no job to save."""
        nodes, states = self.home / "local", self.root.glob("state/.pulumi/stacks/*/test.json")
        if any(nodes.glob("*/node*")):
            processes.kill_all(lambda: processes.family(None, mentioning(f"{nodes}/")))
            shutil.rmtree(nodes, ignore_errors=True)
        elif any(b'"resources"' in state.read_bytes() for state in states):
            self.destroy(status=None)


def alive(pid):
    return processes.inspect(int(pid)) is not None


def mentioning(text):
    """The processes with `text` in their command line or environment."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (folder / "cmdline").read_bytes()
            if os.fsencode(text) in command + (folder / "environ").read_bytes() and alive(folder.name):
                found[int(folder.name)] = command.replace(b"\0", b" ").decode(errors="replace")
    return found


def holding(folder, pattern):
    """The processes that have such a file open below `folder`."""
    found = []
    for link in glob.glob("/proc/[0-9]*/fd/*"):  # Unlike Path.glob, it bears a process that ends meanwhile.
        with contextlib.suppress(OSError):
            if (target := Path(link).readlink()).is_relative_to(folder) and target.match(pattern):
                found.append(int(Path(link).parts[2]))
    return found
