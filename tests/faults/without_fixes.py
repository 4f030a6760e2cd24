"""Take each safeguard out of a copy of the source, and see that its test then fails.

python -m tests.faults.without_fixes [NAME...]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rig import REPO

AGENT, STOP = "gpuherd/agent", "../agent/system/test_graceful_stop.py"
# Name -> the file, the text in it, what replaces that, the test's file, and a word of the test's name.
SAFEGUARDS = {
    "unreadable-folders": (
        f"{AGENT}/system/disk.py",
        'failed(prefix.rstrip("/"), str(error.strerror))',
        "pass",
        "test_fetching.py",
        "cannot_be_brought",
    ),
    "set-aside": (f"{AGENT}/files/checkout.py", "if stuck:", "if False:", "test_fetching.py", "cannot_be_brought"),
    "links": (f"{AGENT}/jobs/links.py", "if ours or ", "if True or ", "test_fetching.py", "behind_links"),
    "comparison": ("provision/results/receiver.py", "if path not in self.home", "if 0", "test_fetching.py", "vanishes"),
    "lost-index": (
        "provision/results/stored.py",
        'if not found and (record.get("bytes") or record.get("files")):',
        "if False:",
        "test_fetching.py",
        "damaged_store",
    ),
    "unheard-of-jobs": (
        "provision/operations/down.py",
        "if store is None:",
        "if 1:",
        "test_fetching.py",
        "first_mirror",
    ),
    "workers": (f"{AGENT}/system/graceful_stop.py", "if shell or not saves:", "if True:", STOP, "workers_alive"),
    "torchrun": (f"{AGENT}/system/graceful_stop.py", "TORCHELASTIC_RUN_ID=", "NOTHING=", STOP, "cannot_be_traced"),
    "container": (f"{AGENT}/system/process_runner.py", "family(self.marker,", "family(None,", STOP, "container"),
    "force": (
        "provision/operations/down.py",
        "except Exception as raised:",
        "except HerdError as raised:",
        "test_ending_the_bill.py",
        "fault_of_our_own",
    ),
    "ask-the-backend": (
        "provision/cluster/destroyed.py",
        "remaining(cluster.backend)",
        "[]",
        "test_ending_the_bill.py",
        "word_of_the_backend",
    ),
    "second-ledger": (f"{AGENT}/guard/ledger_copies.py", "if self.path and", "if 0 and", "test_cap.py", "never_goes"),
    "standby": (f"{AGENT}/guard/on_local.py", 'exec "$0"', ': "$0"', "test_cap.py", "killed_guard"),
    "guard-before-deploy": ("provision/jobs/submit.py", "spending.check_guarded", "print", "test_cap.py", "silent"),
    "guard-before-start": (f"{AGENT}/runner/supervisor.py", "if not self.guarded:", "if 0:", "test_cap.py", "queued"),
    "hangs": (f"{AGENT}/runner/supervisor.py", "if self.output and", "if 0 and", "test_cap.py", "nothing_new"),
    "damaged-records": (
        f"{AGENT}/jobs/job_folder.py",
        "return damage.unknown_state(error, self.last_sign_of_life())",
        "raise",
        "test_damage.py",
        "no_hindrance",
    ),
    "sync": (f"{AGENT}/system/disk.py", "os.fsync(descriptor)", "pass", "test_damage.py", "synced"),
    "bounded-pools": (f"{AGENT}/system/pools.py", "len(pending) >= ahead", "False", "test_fetching.py", "few_threads"),
    "dead-locks": ("provision/cluster/locks.py", "bool(holders) and", "0 and", "test_ending_the_bill.py", "complaint"),
    "state-elsewhere": (
        "provision/operations/live_stacks.py",
        "if kept_at is None:",
        "if True:",
        "test_ending_the_bill.py",
        "state_elsewhere",
    ),
    "rehearsal": (
        "tests/rehearsal/command.py",
        '"PULUMI_BACKEND_URL": scratch.as_uri(), ',
        "",
        "test_ending_the_bill.py",
        "rehearsal",
    ),
}


def is_noticed(file, old, new, tests, word):
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        shutil.copytree(REPO, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "runs"))
        (copy / ".venv").symlink_to(sys.prefix)
        text = (copy / file).read_text()
        assert text.count(old) == 1, f"{file} no longer has {old!r} once"
        (copy / file).write_text(text.replace(old, new))
        command = [sys.executable, "-m", "pytest", "-xq", "-m", "", f"tests/faults/{tests}", "-k", word]
        done = subprocess.run(command, cwd=copy, env={**os.environ, "PYTHONPATH": str(copy)}, capture_output=True)
    said = next((line for line in done.stdout.decode().splitlines() if line.startswith("E  ")), "")
    return done.returncode == 1, said[1:120].strip()


if __name__ == "__main__":
    missed = 0
    for name in sys.argv[1:] or SAFEGUARDS:
        noticed, said = is_noticed(*SAFEGUARDS[name])
        print(f"{name}: {'its test fails' if noticed else 'NOT NOTICED'}. {said}", flush=True)
        missed += not noticed
    sys.exit(bool(missed))
