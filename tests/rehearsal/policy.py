"""The policies that we publish, and iam-simulate, which evaluates them with their resources and conditions.

iam-simulate is AGPL and a test tool only. It is installed into build/ at first use.
"""

import fcntl
import json
import os
import re
import shutil
import subprocess
from fnmatch import fnmatch
from pathlib import Path

from gpuherd.core.installing import fetch
from tests.rig import REPO

_SOURCE, _INSTALLED, _NODE = Path(__file__).with_name("iam"), REPO / "build" / "iam-simulate", REPO / "build" / "nodejs"
_PATH = f"{os.environ['PATH']}{os.pathsep}{_NODE / 'bin'}"


def published(name):
    return json.loads((REPO / "docs" / name).read_text())


POLICY = published("iam-policy.json")
ADMINISTRATOR = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}
GRANTED = [action for statement in POLICY["Statement"] for action in statement["Action"]]
NEEDS_NO_PERMISSION = {"sts:GetCallerIdentity"}


def uncovered(actions):
    """The actions that the user's policy grants on no resource at all."""
    return {
        action
        for action in set(actions) - NEEDS_NO_PERMISSION
        if not any(fnmatch(action, granted) for granted in GRANTED)
    }


def install():
    _INSTALLED.mkdir(parents=True, exist_ok=True)
    with open(_INSTALLED / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not shutil.which("npm", path=_PATH):
            fetch(("nodejs",), _NODE)
        wanted, stamp = "".join(path.read_text() for path in sorted(_SOURCE.iterdir())), _INSTALLED / "installed"
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.copytree(_SOURCE, _INSTALLED, dirs_exist_ok=True)
            command = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
            subprocess.run(command, cwd=_INSTALLED, env=os.environ | {"PATH": _PATH}, check=True, stdout=2)
            stamp.write_text(wanted)


class Evaluator:
    def __init__(self):
        install()
        command = [shutil.which("node", path=_PATH), _INSTALLED / "evaluate.mjs"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._answers = {}

    def close(self):
        self._process.communicate()

    def refusal(self, principal, policies, action, resources, boundary=None, organisation=None):
        """Why IAM would refuse, in its words, or nothing. `resources` are pairs of an ARN and its condition keys."""
        asked = {"principal": principal, "action": action, "resources": resources}
        question = json.dumps(asked | {"policies": policies, "boundary": boundary, "organisation": organisation})
        # AWS's own parameters and documents have no account in their ARNs, and iam-simulate wants one.
        question = re.sub(r"(arn:aws:ssm:[\w*-]+)::", r"\1:aws:", question)
        if question not in self._answers:
            print(question, file=self._process.stdin, flush=True)
            self._answers[question] = json.loads(self._process.stdout.readline())
        if (answer := self._answers[question]) is None:
            return ""
        if "error" in answer:
            return f"The rehearsal could not evaluate {action}: {answer['error']}"
        why = f"because no identity-based policy allows the {action} action"
        if answer["explicit"]:
            kind = "a service control" if answer["byOrganisation"] else "an identity-based"
            why = f"with an explicit deny in {kind} policy"
        return f"User: {principal} is not authorized to perform: {action} on resource: {answer['resource']} {why}"
