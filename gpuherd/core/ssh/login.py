"""Logging in to the user's own hosts: their SSH config, OpenSSH's questions, and its refusals in plain words."""

import atexit
import contextlib
import functools
import getpass
import os
import pwd
import re
import shlex
import shutil
import socket
import sys
import tempfile
import termios
import threading
from pathlib import Path

from gpuherd.agent.protocol.advice import pulumi
from gpuherd.agent.protocol.errors import HerdError, NodeError
from gpuherd.agent.protocol.manifest import digest
from gpuherd.core.home import home_folder
from gpuherd.core.ssh.route import Route

# OpenSSH runs this for each question. It passes the question on to us, with the asker's pid, and prints the answer.
_ASKPASS = """
import os, socket, sys
if os.environ.get("SSH_ASKPASS_PROMPT") == "none":  # Only a notice, such as to touch a security key.
    sys.exit(not open("/dev/tty", "w").write(sys.argv[2] + "\\n"))
with socket.socket(socket.AF_UNIX) as line:
    line.connect(sys.argv[1])
    line.sendall(os.fsencode(f"{os.getppid()} {sys.argv[2]}"))
    line.shutdown(socket.SHUT_WR)
    answer = line.makefile("rb").read()
sys.stdout.buffer.write(answer)
sys.exit(not answer)
"""
_starting = threading.Lock()
_unanswered: list[str] = []


class Denied(HerdError):
    """The host answered, and would not let us in."""

    code = "denied"


def config_file() -> str | None:
    """The SSH config to name on the command line, where OpenSSH would not find it by itself."""
    if given := os.environ.get("GPUHERD_SSH_CONFIG"):
        return given
    own = Path.home() / ".ssh" / "config"  # OpenSSH goes by the user database and ignores $HOME.
    return str(own) if str(Path.home()) != pwd.getpwuid(os.getuid()).pw_dir and own.exists() else None


def environment() -> dict[str, str]:
    """The variables for an `ssh` that has no terminal. Each question is asked once; answers are kept only in memory."""
    if os.environ.get("SSH_ASKPASS") and not _has_terminal():
        return {"SSH_ASKPASS_REQUIRE": "force", **os.environ}
    with _starting:
        program = _start_answering()
    return {"DISPLAY": "none", **os.environ, "SSH_ASKPASS": program, "SSH_ASKPASS_REQUIRE": "force"}


def can_ask() -> bool:
    return bool(os.environ.get("SSH_ASKPASS")) or _has_terminal()


def first_try_note(route: Route) -> Path:
    """A marker file.

    Exists if only the second way in worked of late. sshd shuts out an address whose logins keep failing.
    """
    return home_folder("cache", "logins") / digest(f"{route.destination} {route.identity}".encode())


def if_answering() -> dict[str, str]:
    """For another program that will log in to the same hosts: it gets the answers that we have been given."""
    return environment() if _start_answering.cache_info().currsize else {}


def _has_terminal() -> bool:
    """Whether we are in a terminal's foreground.

    A process in the background, as Pulumi's plugins are, would be suspended if it read from one.
    """
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@functools.cache
def _start_answering() -> str:
    folder = Path(tempfile.mkdtemp(prefix="gpuherd-", dir="/tmp"))  # A socket's path has to be short.
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    door = socket.socket(socket.AF_UNIX)
    door.bind(str(folder / "questions"))
    door.listen(256)
    # /tmp, and with it a GPUHERD_HOME there, may be mounted noexec.
    usable = (
        each for each in (folder, home_folder("cache")) if not os.statvfs(each).f_flag & getattr(os, "ST_NOEXEC", 0)
    )
    program = next(usable, Path(sys.prefix)) / f"askpass-{folder.name}"
    atexit.register(program.unlink, missing_ok=True)
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-ISc", _ASKPASS, door.getsockname()])} "$1"\n')
    program.chmod(0o700)
    threading.Thread(target=_answer, args=(door,), daemon=True).start()
    return str(program)


def _answer(door: socket.socket) -> None:
    answers: dict[str, str] = {}
    told: set[str] = set()
    while True:
        with contextlib.suppress(OSError), door.accept()[0] as asker:
            asked = os.fsdecode(asker.makefile("rb").read())
            question = asked.partition(" ")[2]
            # The same ssh asking again means that the answer was wrong. A one-time code is never good twice.
            if question not in answers or asked in told or not re.search("(?i)password|passphrase", question):
                answers.pop(question, None)
                if (answer := _ask(question)) is None:
                    _unanswered.append(question)
                    continue
                answers[question] = answer
            told.add(asked)
            asker.sendall(os.fsencode(answers[question]) + b"\n")


def _ask(question: str) -> str | None:
    if not _has_terminal():
        return None
    # Ctrl-C ends the program while this thread has the echo turned off.
    screen = os.open("/dev/tty", os.O_RDWR)
    atexit.register(termios.tcsetattr, screen, termios.TCSANOW, termios.tcgetattr(screen))
    try:
        if "(yes/no" not in question:
            return getpass.getpass(question)
        with open("/dev/tty", "r+b", buffering=0) as terminal:
            terminal.write(os.fsencode(question))
            return terminal.readline().decode(errors="replace").strip()
    except EOFError:
        return None


def explain(name: str, route: Route, said: str) -> HerdError | None:
    """Why OpenSSH would not log in, from what it said. None if it never got that far."""
    by_hand = f"ssh {shlex.quote(route.destination)}"
    if "HOST IDENTIFICATION HAS CHANGED" in said:
        offending = re.search(r"Offending \S+ key in (.+)", said)
        remedy = f"If the host was reinstalled, delete the line {offending[1] if offending else 'in known_hosts'}."
        if not route.own_config:
            remedy = "Something else answers at its address. If you changed the key, replace the node."
        return NodeError(f"The host key of {name} has changed, so nothing was sent to it.", remedy)
    if "Host key verification failed" in said:
        return NodeError(f"The host key of {name} is not known yet.", f"Check and accept it once with: {by_hand}")
    if bad := re.search(r"(.+ line \d+: .+)|Can't open user config file.+|Bad owner or permissions on.+", said):
        return NodeError(f"OpenSSH cannot use its config: {bad[0]}", "Correct that file.")
    denied = re.search(r"(\S+): Permission denied \(.*\)|Too many authentication failures", said)
    if not denied:
        return None
    if unusable := re.search(
        r'Load key "(.+)": (.+)|Identity file (.+) not accessible: (.+)|no such identity: (.+): (.+)', said
    ):
        key, why = (part for part in unusable.groups() if part)
        if "passphrase" not in why:
            return Denied(
                f"The key {key} cannot be read: {why.rstrip('.')}.", "It must be a private key with mode 600."
            )
    if locked := re.search("passphrase for key '(.+)'", "\n".join(_unanswered)):
        return Denied(f"The key {locked[1]} is locked.", f"Unlock it with: ssh-add {shlex.quote(locked[1])}")
    if _unanswered:
        remedy = f"Run this in a terminal, or set up a key with: ssh-copy-id {shlex.quote(route.destination)}"
        return Denied(f"{name} asks for a password, and there is no terminal to ask on.", remedy)
    remedy = f"Check the user and the key; this has to work: {by_hand}"
    if not route.own_config:
        remedy = f"The node does not know this machine's key. Run: {pulumi('up')}"
    return Denied(f"{name} refused the login: {denied[0]}.", remedy)
