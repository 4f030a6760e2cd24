"""Find what is meant for Slurm in a workload's scripts, and refuse what an ordinary workload would get wrong."""

import os
import re
from pathlib import Path

from gpuherd.agent.protocol import arguments
from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import WorkloadError

from .definition import Workload

_SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_LONGEST = 1 << 18
_MOST_SCRIPTS, _MOST_FOLDERS = 50, 5
_SUBMISSION = re.compile(r"(?m)(?:^|[;&|(`]|\b(?:then|do|else|exec))[ \t]*sbatch\b(?!=)(.*)")
_WAITS = re.compile(r"\s(--wait|-W|--version|--help|--test-only)(\s|$)")


def scripts(workload: Workload) -> dict[str, str]:
    """The text of `run`, under an empty name, and of the workload's shell scripts that it leads to."""
    found, unread = {"": workload.run}, [""]
    while unread and len(found) < _MOST_SCRIPTS:
        name = unread.pop()
        for path in _paths_in(found[name], os.path.dirname(name)):
            if path not in found and (text := _shell_script(workload.folder / path)):
                found[path] = text
                unread.append(path)
    return found


def _paths_in(script: str, own_folder: str) -> list[str]:
    """What its words could mean, from the workload's folder, from its own, or from one that it enters with `cd`."""
    code = re.sub(r"(?m)^\s*#.*|\$\w+", "", script)
    folders = dict.fromkeys(["", own_folder, *re.findall(r"\bcd +([\w.][\w./+-]*)", code)[:_MOST_FOLDERS]])
    words = dict.fromkeys(re.findall(r"[\w.+-][\w./+-]*", code))
    return [os.path.normpath(os.path.join(folder, word)) for folder in folders for word in words]


def _shell_script(path: Path) -> str:
    """Its text. Empty if there is no shell script at this path."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with path.open("rb") as file:
        text = file.read(_LONGEST).decode("utf-8-sig", "replace")
    return text if path.suffix in _SHELL_SUFFIXES or re.match(r"#!.*sh\b|#SBATCH", text) else ""


def calls(workload: Workload) -> list[str]:
    """Which of srun and sbatch its scripts name outside their comments."""
    code = re.sub(r"(?m)(^|\s)#.*", "", "\n".join(scripts(workload).values()))
    return [name for name in ("sbatch", "srun") if re.search(rf"(?<![\w.-]){name}(?![\w.-])", code)]


def check_ordinary(workload: Workload, on_slurm: bool) -> None:
    """Refuse a `run` that only submits its work, and a header that would be passed over."""
    texts = scripts(workload)
    headed = [name for name, text in texts.items() if _would_be_passed_over(text, on_slurm)]
    for rest in _SUBMISSION.findall(arguments.syntax_of(workload.run)):
        if not _WAITS.search(rest):
            script = next((workload.folder / name for name in texts if name and name in rest), "SCRIPT")
            raise WorkloadError(
                "The command calls sbatch, so the job would end before its work began, and bring nothing home.",
                f"Deploy the batch script itself: {fab('deploy', script)}",
            )
    if not headed or "sbatch" in calls(workload):
        return
    if not headed[0]:
        raise WorkloadError(
            "The command has #SBATCH lines, which count only at the top of a batch script.",
            "Put their options under `slurm` in workload.yaml, or save the command as a file and deploy that.",
        )
    raise WorkloadError(
        f"The command runs {headed[0]} as a plain script, so its #SBATCH lines would be passed over.",
        f"To run it as sbatch would: {fab('deploy', workload.folder / headed[0])}\n"
        "If the lines are not meant to count, start them with ##SBATCH.",
    )


def _would_be_passed_over(script: str, on_slurm: bool) -> bool:
    """Without Slurm a job has its node, and so all that the header of a single task can ask for."""
    if "#SBATCH" not in script:
        return False
    from gpuherd.core import batch_header

    if on_slurm:
        return batch_header.has_header(script)
    try:
        return batch_header.resources(batch_header.read(script)).tasks > 1 and "srun" in script
    except batch_header.HeaderError:
        return False
