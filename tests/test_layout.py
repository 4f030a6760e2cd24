"""Each folder has one job, imports go one way, only the tasks print, and the agent needs nothing but Python 3.8."""

import ast
import graphlib
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuherd.agent.protocol.budget import PLATFORMS
from gpuherd.core.ssh.agent_bundle import bundle
from tests.rig import REPO

# A folder imports only from those before it. infra and provision never import each other.
ORDER = [
    *("agent.protocol", "agent.queue", "agent.system", "agent.files", "agent.environments", "agent.containers"),
    *("agent.jobs", "agent.telemetry", "agent.store", "agent.sbatch"),
    *("agent.runner", "agent.guard", "agent.dispatch", "agent", "agent.slurm"),
    *("core", "core.ssh", "core.backends", "core.backends.local", "core.backends.aws"),
    *("core.backends.aws.planning", "core.backends.aws.searching"),
    *("infra.aws", "infra"),
    *("provision", "provision.git", "provision.workload", "provision.cluster", "provision.results", "provision.jobs"),
    *("provision.report", "provision.interactive", "provision.operations", "provision.api"),
    *("provision.tasks.views", "provision.tasks"),
]
MODULES = {
    ".".join(path.relative_to(REPO / "gpuherd").with_suffix("").parts): path
    for top in ("agent", "core", "infra", "provision")
    for path in (REPO / "gpuherd" / top).rglob("*.py")
}
# This one module puts its own folder, `planning` and `searching` together, so it comes after all three.
AWS_BACKEND = "core.backends.aws.backend"


def folder_of(module):
    return module.rpartition(".")[0]


def imported(path, package=None):
    """Full names, with what a `from` takes added. Relative ones only where the package is given."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def imports_of(module):
    return list(imported(MODULES[module], f"gpuherd.{folder_of(module)}"))


def target_folder(name):
    parts = name.split(".")[1:]
    return next(folder for count in range(len(parts), 0, -1) if (folder := ".".join(parts[:count])) in ORDER)


def test_every_folder_has_a_place_a_stated_job_and_few_modules():
    assert {folder_of(module) for module in MODULES} == set(ORDER)
    for folder in ORDER:
        assert ast.get_docstring(ast.parse(MODULES[f"{folder}.__init__"].read_text())), folder
        assert sum(folder_of(module) == folder for module in MODULES) <= 18, folder


def test_imports_go_one_way():
    edges = {
        (module, target_folder(name))
        for module in MODULES
        for name in imports_of(module)
        if name.startswith("gpuherd.")
    }
    assert ("provision.jobs.submit", "provision.workload") in edges, "relative imports are followed"
    backwards = [
        (module, target)
        for module, target in sorted(edges)
        if ORDER.index(target) > ORDER.index(folder_of(module)) + 2 * (module == AWS_BACKEND)
        or (module.startswith("provision") and target.startswith("infra"))
    ]
    assert backwards == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too, and so do those for the type checker."""

    def module_of(name):
        parts = name.split(".")[1:]
        candidates = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
        return next((each for each in candidates if each in MODULES), None)

    graph = {
        module: {module_of(name) for name in imports_of(module) if name.startswith("gpuherd.")} - {None}
        for module in MODULES
    }
    assert "provision.cluster.spending" in graph["provision.cluster.nodes"]
    graphlib.TopologicalSorter(graph).prepare()


def backend_tests_in(source):
    """The lines that compare something with a backend's name, or look one up in `PLATFORMS`."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        is_lookup = isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("PLATFORMS")
        if isinstance(node, ast.Compare | ast.MatchValue) or is_lookup:
            constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
            lines += [node.lineno for value in constants if value in PLATFORMS]
    return lines


def test_only_a_backend_s_own_code_tests_its_name_or_imports_it():
    samples = ['backend == "aws"', 'x in ("lab", "ssh")', 'budget.PLATFORMS["local"]', 'find_program("ssh")']
    assert [backend_tests_in(sample) for sample in samples] == [[1], [1], [1], []]
    # The tasks in `account` are about an AWS account: its quotas and prices.
    own = ("core.backends.", "infra.", "agent.slurm.", "agent.guard.on_local", "provision.tasks.account")
    others = [module for module in MODULES if not module.startswith(own)]
    assert [(module, line) for module in others for line in backend_tests_in(MODULES[module].read_text())] == []
    backends = tuple(f"gpuherd.core.backends.{name}" for name in ("aws", "local", "hosts", "slurm"))
    assert [(module, name) for module in others for name in imports_of(module) if name.startswith(backends)] == []


def test_workloads_do_not_import_gpuherd():
    names = [(path, name) for path in (REPO / "workloads").rglob("*.py") for name in imported(path)]
    assert names
    assert [(path, name) for path, name in names if name.startswith("gpuherd")] == []


def test_the_agent_imports_only_itself_and_the_standard_library():
    """By relative names, since on a node it is called gpuherd_agent."""
    names = {
        name.split(".")[0] for module, path in MODULES.items() if module.startswith("agent") for name in imported(path)
    }
    assert names - sys.stdlib_module_names == {"typing_extensions"}  # Only for the type checker.


def test_only_the_tasks_print_or_exit():
    """On a node standard output is the job's log, and Pulumi shows what a provider prints."""
    programs = ("core.installing", "infra.dynamic")
    found = [
        (module, node.lineno)
        for module, path in MODULES.items()
        if not module.startswith(("agent.", "provision.tasks.", *programs))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Name | ast.Attribute)
        and ast.unparse(node) in ("print", "sys.exit", "SystemExit", "sys.stdout", "sys.stderr", "os.execv")
    ]
    assert found == []


def test_the_agent_loads_on_python_3_8(tmp_path):
    candidates = [*Path.home().glob(".pyenv/versions/3.8*/bin/python"), *filter(None, [shutil.which("python3.8")])]
    if not candidates or subprocess.run([candidates[0], "-V"], capture_output=True).returncode:
        pytest.skip("there is no Python 3.8 here")
    (tmp_path / "agent.zip").write_bytes(bundle())
    modules = ", ".join(f"gpuherd_{module}" for module in MODULES if module.startswith("agent") and "__" not in module)
    script = f"import sys; sys.path.insert(0, 'agent.zip'); import {modules}"
    done = subprocess.run([candidates[0], "-ISc", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_listing_the_tasks_loads_nothing_heavy():
    script = "import sys, fabfile; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], cwd=REPO, capture_output=True, text=True, check=True).stdout
    assert "gpuherd.provision.tasks.launch" in loaded.split()
    heavy = {"boto3", "pulumi", "pydantic", "rich", "jinja2", "torch", "gpuherd.provision.api"}
    assert heavy & set(loaded.split()) == set()
