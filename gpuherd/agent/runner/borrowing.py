"""Give a job's other nodes what its first one saved in the attempts before, since nodes share no disk."""

from __future__ import annotations

import os
import socket
import stat
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, TypedDict

from ..files.checkout import Checkout
from ..jobs import results
from ..jobs.job_folder import JobFolder
from ..protocol import frames
from ..protocol.advice import fab
from ..protocol.errors import SetupError
from ..protocol.records import Contact
from ..system import disk
from . import peers

if TYPE_CHECKING:
    import tarfile

_PIECE = 1 << 18


class Question(TypedDict):
    """To the first node: the job whose saved files are wanted, less those in `own`."""

    job: str
    own: list[str]


def _archive(stream: IO[bytes], mode: Literal["r|", "w|"]) -> tarfile.TarFile:
    import tarfile

    # By default it copies 16 kB at a time, which takes longer than encrypting does.
    return tarfile.open(fileobj=stream, mode=mode, bufsize=_PIECE, copybufsize=_PIECE)  # type: ignore


def borrow(job: JobFolder, leader: Contact) -> None:
    """Copy what the first node saved to this one, except where this one has a file of its own."""
    import tarfile  # Slow to import, and most jobs never come here.

    checkout = Checkout(job.root, job.request["checkout"])

    def place(path: str) -> Path:
        area, _, below = path.partition("/")
        return checkout.place_of(below) if area == "files" else job.folder / path

    for path, stamp in disk.read_json(job.borrowed).items():  # The first node may have newer ones by now.
        if os.path.lexists(place(path)) and results.stamp(place(path).lstat()) == stamp:
            place(path).unlink()
    stamps, draft = {}, job.folder / "borrowing"
    question = Question(job=job.request["about"]["id"], own=list(results.saved(job)))
    try:
        with peers.call(leader, "question", question) as (answer, _), _archive(answer, "r|") as packed:
            for member in packed:
                path, target = member.name, place(member.name)
                if (
                    any(each.is_file() or each.is_symlink() for each in target.parents if job.root in each.parents)
                    or target.is_dir()
                ):
                    continue
                disk.remove(draft)
                disk.need_space(job.root, member.size, "what the first node saved")
                if member.issym():
                    draft.symlink_to(member.linkname)
                else:
                    packed.makefile(member, str(draft))
                    draft.chmod(member.mode)
                    os.utime(draft, (member.mtime, member.mtime))
                target.parent.mkdir(parents=True, exist_ok=True)
                stamps[path] = results.stamp(draft.lstat())
                os.replace(draft, target)
    except tarfile.TarError as error:
        raise SetupError(f"The first node stopped sending what it saved: {error}.", f"Run: {fab('resume')}") from None
    finally:
        disk.write_json(job.borrowed, stamps)
    if stamps:
        print(f"Took {len(stamps)} saved file{'s' * (len(stamps) > 1)} from the first node", flush=True)


def answer(root: Path, connection: socket.socket) -> None:
    """The first node's half of `borrow`."""
    with connection.makefile("rb") as incoming, connection.makefile("wb") as outgoing:
        asked: Question = frames.receive(incoming)[0]
        _send_saved(JobFolder(root, asked["job"]), set(asked["own"]), outgoing)


def _send_saved(job: JobFolder, own: set[str], outgoing: IO[bytes]) -> None:
    import tarfile

    with _archive(outgoing, "w|") as packed:
        for path, (source, status) in results.saved(job).items():
            if path in own:
                continue
            member = tarfile.TarInfo(path)
            member.mode, member.mtime = stat.S_IMODE(status.st_mode), status.st_mtime
            if stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, results.link_target(path, source)
                packed.addfile(member)
            elif os.access(source, os.R_OK):
                member.size = status.st_size
                with open(source, "rb") as file:
                    packed.addfile(member, file)
