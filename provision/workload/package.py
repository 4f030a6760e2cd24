"""A package: a workload's code, environment recipe and inputs, read from the caller's disk and ready to send."""

import os
import re
from dataclasses import dataclass, field

from gpuherd.agent.protocol import credentials
from gpuherd.agent.protocol.errors import WorkloadError
from gpuherd.agent.protocol.records import BuildOptions, BuildRequest, JobDescription, JobRequest, Recipe

from ..progress import QUIET, Sink
from . import inputs
from .definition import Workload, checkout_name
from .recipes import recipe_for
from .scan import Tree, scan_code


@dataclass(frozen=True)
class Package:
    checkout: str
    """The name of its folder on a node."""
    code: Tree
    environment: Recipe
    inputs: dict[str, inputs.Input]
    options: BuildOptions = field(default_factory=BuildOptions)

    @property
    def addresses(self) -> dict[str, dict[str, str]]:
        return {name: each.addresses for name, each in self.inputs.items()}

    def request(self, about: JobDescription) -> JobRequest:
        """A job's request, with blanks for what depends on the nodes."""
        return {**self.build_request(), "about": about, "rank": 0, "address": "", "defaults": {}, "machines": []}

    def build_request(self) -> BuildRequest:
        return {
            "code": self.code.entries.digest,
            "ignored": self.code.ignored,
            "checkout": self.checkout,
            "environment": self.environment,
            "inputs": {name: each.source for name, each in self.inputs.items()},
            **self.options,
        }


def _file_with_credential(workload: Workload) -> list[str]:
    """workload.yaml, if a credential is written in it. No job needs the file, so it then stays on this machine."""
    text = (workload.folder / workload.file).read_text("utf-8", "replace") if workload.file else ""
    has_signed_address = re.search(r"(?i)[?&][\w-]*(signature|sig|token)=[\w%-]{8}", text)
    return [workload.file] if has_signed_address or any(credentials.found_in(text)) else []


def scan_workload(workload: Workload, sink: Sink = QUIET) -> Tree:
    """The files that travel as its code."""
    inside = (inputs.inside(place, workload.folder) for place in workload.inputs.values())
    return scan_code(workload.folder, [*filter(None, inside), *_file_with_credential(workload)], sink)


def pack(
    workload: Workload, with_inputs: bool = True, sink: Sink = QUIET, profile: inputs.AwsProfile = lambda: None
) -> Package:
    code = scan_workload(workload, sink)
    environment = recipe_for(workload, code.entries, sink)
    if any(credentials.found_in(repr(environment))):
        raise WorkloadError(
            "The list of packages, or `setup`, holds a credential, and is recorded with the job.",
            "Write ${TOKEN} in its place. Run `export TOKEN=...`, and deploy with --secret TOKEN",
        )
    found = {
        name: inputs.resolve(name, workload.inputs[name], workload.folder, sink, profile)
        for name in workload.inputs
        if with_inputs
    }
    for name, value in workload.vars.items():
        if value.startswith(("../", "~/")) and os.path.exists(workload.base / os.path.expanduser(value)):
            sink.warn(f"{name} is a path on this machine, which a node cannot see. Use: --input {name}={value}")
    # A script that makes its own with `python -m venv` or `uv venv` needs the place empty.
    venvs = [] if re.search(r"(-m|uv) venv|virtualenv", workload.run) else workload.folder.glob("*/pyvenv.cfg")
    options = BuildOptions(login=workload.login, venvs=sorted(file.parent.name for file in venvs))
    return Package(checkout_name(workload), code, environment, found, options)
