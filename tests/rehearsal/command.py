"""`scripts/rehearse-aws`: one command, with a pretend AWS and Pulumi state that are thrown away."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from gpuherd.core.backends.aws.planning.quota import CODES
from gpuherd.core.backends.local.node import LocalNode
from gpuherd.core.pulumi_state import project_file
from tests.rehearsal.cloud import Cloud

MARK = ".gpuherd-rehearsal"
NEW_ACCOUNT = {"quotas": {"L-F678F1CE": 5, **dict.fromkeys([*CODES["G"], *CODES["P"]], 0)}, "grant_seconds": 60}
"""It has no GPU quota in any region. AWS takes hours or days over a request, and the rehearsal a minute."""


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    options = _options()
    command, named = options.command, options.state and _claim(options.state.absolute())
    with ExitStack() as cleanup:
        scratch = named or Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gpuherd-rehearsal-")))
        if not named:
            cleanup.callback(lambda: [LocalNode(node).destroy(force=True) for node in scratch.glob("home/local/*/*")])
        cloud = cleanup.enter_context(closing(Cloud()))
        if options.new_account:
            cloud.arrange(**NEW_ACCOUNT)
        env = cloud.environment(os.environ) | {"GPUHERD_HOME": str(scratch / "home")}
        if "PULUMI_CONFIG_PASSPHRASE_FILE" not in env:
            env.setdefault("PULUMI_CONFIG_PASSPHRASE", "")
        _use_state_of_its_own(env, scratch, cleanup)
        print(f"Rehearsing against a pretend AWS at {cloud.url}; nothing is rented.", file=sys.stderr)
        if options.new_account:
            print("The account has no GPU quota. A request for some is granted after a minute.", file=sys.stderr)
        if Path(command[0]).name == "bash":
            # ~/.bashrc could put another Python first, or bring back the real account and the real Pulumi state.
            command = [command[0], "--norc", *command[1:]]
            env["PS1"] = r"(rehearsal) \w\$ "
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command to handle.
        try:
            status = subprocess.run(command, env=env).returncode
        except OSError as error:
            print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
            status = 127
    sys.exit(status if status >= 0 else 128 - status)


def _options():
    parser = argparse.ArgumentParser("scripts/rehearse-aws", allow_abbrev=False)
    parser.add_argument("--state", type=Path, metavar="FOLDER")
    parser.add_argument("--new-account", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("give a command, such as bash")
    return options


def _claim(folder):
    """Real state must never be taken for a rehearsal's, so the folder has to be new, empty, or marked as one."""
    if not (folder / MARK).exists() and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        sys.exit(f"{folder} was not made by a rehearsal, so it is left alone. Name a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARK).touch()
    return folder


def _use_state_of_its_own(env, scratch, cleanup):
    """An empty twin of the selected stack. On its real state, a destroy would forget real nodes."""

    def pulumi(*words):
        return subprocess.run(["pulumi", "--non-interactive", *words], env=env, capture_output=True, text=True)

    logins = Path(env.get("PULUMI_HOME", "~/.pulumi")).expanduser()
    # With no login, Pulumi would turn to its cloud service.
    logged_in = env.get("PULUMI_BACKEND_URL") or (logins / "credentials.json").exists()
    name = ((logged_in and pulumi("stack", "--show-name").stdout.strip()) or "rehearsal").rpartition("/")[2]
    if fresh := not (scratch / "pulumi").exists():
        (scratch / "pulumi").mkdir()
        if (logins / "plugins").exists():
            (scratch / "pulumi" / "plugins").symlink_to(logins / "plugins")
    for variable in ("PULUMI_ACCESS_TOKEN", "PULUMI_CREDENTIALS_PATH"):
        env.pop(variable, None)
    env |= {"PULUMI_BACKEND_URL": scratch.as_uri(), "PULUMI_HOME": str(scratch / "pulumi")}
    if file := project_file(Path.cwd()):
        for config in file.parent.glob("Pulumi.*.y*ml"):
            cleanup.callback(config.write_bytes, config.read_bytes())
        if not (config := file.with_name(f"Pulumi.{name}{file.suffix}")).exists():
            cleanup.callback(config.unlink, missing_ok=True)
        if fresh and (made := pulumi("stack", "init", name)).returncode:
            sys.exit(made.stderr)
