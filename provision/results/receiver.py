"""Write the files of one node's results at home, and account for every one that the sender lists.

Beside the node's folder, `.fetched/NODE/` has a `ledger` with a line for each file begun or received, so that a file
which the user edits is not sent over it; the parts of unfinished files; and `listed`, the sender's last list.

Until its job succeeds, a file that is replaced moves to `previous/`, since the new one may be half written.
"""

import contextlib
import functools
import json
import os
import stat
import time
import unicodedata
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from gpuherd.agent.jobs.results import PREVIOUS, Left, Listing, has_versions, only_grows
from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.replies import FileFrame, Stamps
from gpuherd.agent.protocol.store_records import LeftBehind
from gpuherd.agent.system import disk
from gpuherd.core.ssh.link import Frames

from ..progress import Meter

Source = Callable[[Frames, Stamps, Stamps], object]
"""Given a receiver, `have` and `begun`, it produces the frames of the agent's `result_frames.send`."""
CHANGING = "it was being written"
MISSING = "it did not arrive"
_NOT_KEPT = "not kept"
"""In the ledger, of a link that leads nowhere at home."""
_OPEN = "open"
"""In the ledger, of a file that the job had not finished."""
_COARSEST_TIME = 2 * 10**9
"""The nanoseconds to which a disk may round the time of a file, as FAT does."""
_parse = json.JSONDecoder().raw_decode
"""For a line of the ledger. It is quicker than `json.loads`, and a listing of jobs reads tens of thousands."""
_WRITE = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW


def _notes(folder: str | Path) -> str:
    """Paths are text here, which halves the time of a listing that looks into thousands of folders."""
    parent, _, name = str(folder).rpartition("/")
    return f"{parent or '.'}/.fetched/{name}"


def _note(folder: str | Path, name: str) -> bytes:
    return disk.read_small(f"{_notes(folder)}/{name}")


def _lines(folder: str | Path) -> list[str]:
    try:
        return _note(folder, "ledger").decode(errors="replace").splitlines()
    except FileNotFoundError:
        return []


def _part(folder: str | Path, path: str) -> str:
    return f"{folder}/{path}" if only_grows(path) else f"{_notes(folder)}/{manifest.digest(os.fsencode(path))}"


class _Ledger(NamedTuple):
    have: Stamps
    begun: Stamps
    unfinished: set[str]


def _recall(folder: str | Path) -> _Ledger:
    have, begun, unfinished = {}, {}, set()
    for line in _lines(folder):
        try:
            path, (size, modified), whole = _parse(line)[0]
            if not isinstance(path, str):
                continue
            if whole == _OPEN:
                unfinished.add(path)
            elif whole:
                unfinished.discard(path)
            stamp = [int(size), int(modified)]
            if only_grows(path):
                present = os.stat(f"{folder}/{path}").st_size
                have[path] = stamp if whole and present == size else [present, 0]
            elif not whole:
                begun[path] = [*stamp, os.stat(_part(folder, path)).st_size]
            elif whole == _NOT_KEPT or not _is_torn(os.lstat(f"{folder}/{path}"), stamp):
                have[path] = stamp
        except (ValueError, TypeError, OSError, RecursionError):  # The line is torn, or the file is gone.
            continue
    return _Ledger(have, begun, unfinished)


def _is_torn(status: os.stat_result, stamp: list[int]) -> bool:
    """As after a power cut. An edit has a later time, and leaves something in the file."""
    shorter = stat.S_ISREG(status.st_mode) and status.st_size < stamp[0]
    return shorter and (not status.st_size or status.st_mtime_ns == stamp[1])


def received(folder: str | Path) -> Stamps:
    """The stamps of the files that have arrived whole in a node's folder, and are still there."""
    return _recall(folder).have


def as_received(folder: Path, stamps: Stamps) -> tuple[Listing, list[str]]:
    """Of the files with these stamps, those that a node's folder has unedited, and the paths of the others."""
    have, listing, lacking = received(folder), {}, []
    for path, (size, modified) in sorted(stamps.items()):
        if have.get(path) != [size, modified]:
            lacking.append(path)
        elif os.path.lexists(source := f"{folder}/{path}"):  # Or it is a link that leads nowhere at home.
            status = os.lstat(source)
            is_unedited = status.st_size == size and abs(status.st_mtime_ns - modified) < _COARSEST_TIME
            if is_unedited or stat.S_ISLNK(status.st_mode):
                listing[path] = source, status
            else:
                lacking.append(path)
    return listing, lacking


def all_there(folder: str | Path) -> bool | None:
    """Whether all that the sender last listed is in the folder. None if the first release fetched it, with no list."""
    try:
        return _paths_in(_note(folder, "listed")) <= received(folder).keys()
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, zlib.error):
        return False


@functools.lru_cache(maxsize=1)
def _paths_in(listed: bytes) -> frozenset[str]:
    """The runs of a sweep mostly have the same."""
    return frozenset(path for (path,) in manifest.unpack(listed))


def receive(folder: Path, source: Source, meter: Meter, keep_previous: bool = False) -> Left:
    """Returns what the sender has and this folder lacks, with the reasons. One such file holds up no other."""
    notes = Path(_notes(folder))
    with disk.locked(notes / "lock"), (notes / "ledger").open("a") as ledger:
        known = _recall(folder)
        with contextlib.closing(_Receiver(folder, meter, ledger, known, keep_previous)) as receiver:
            source(receiver.take, known.have, known.begun)
    return receiver.left


def left_behind(folder: Path) -> LeftBehind:
    """What `leave` has kept from coming to a node's folder, as of the last fetch."""
    noted = disk.read_json(Path(_notes(folder), "left.json"))
    return LeftBehind(files=noted.get("files", 0), bytes=noted.get("bytes", 0))


def previous_versions(folder: Path) -> dict[str, int]:
    """The size of each file under `previous/`."""
    return {path: status.st_size for path, status in disk.walk(folder / PREVIOUS) if stat.S_ISREG(status.st_mode)}


class _Receiver:
    def __init__(self, folder: Path, meter: Meter, ledger: IO[str], known: _Ledger, keep_previous: bool) -> None:
        self.folder, self.meter, self.ledger, self.keep_previous = folder, meter, ledger, keep_previous
        self._unfinished = known.unfinished
        self.left: Left = {}
        self.home = set(known.have)
        self._folded = {_fold(path): path for path in known.have}
        self._folders = {""}
        self._header: FileFrame = {}
        self._file: IO[bytes] | None = None
        self._break = "\n" * bool(ledger.tell())  # The last line may have been cut short.

    def take(self, message: FileFrame, data: bytes) -> None:
        if "left" in message:
            self._compare(message, data)
        elif "warning" in message:
            self.meter.sink.warn(f"{self.folder.name}: {message['warning']}")
        elif "bytes" in message:
            self.meter.expect(message["bytes"])
        else:
            self.meter.advance(len(data) + message.get("hole", 0))
            try:
                self._store(message, data)
            except OSError as error:
                self._give_up(f"it cannot be written here: {error.strerror}")

    def _store(self, message: FileFrame, data: bytes) -> None:
        if "path" in message:
            self.close()
            self._header = message
            if not self._admit(message["path"]):
                return
            if "target" in message:
                self._link(message["path"], message["target"])
            elif not (message.get("whole") and self._create(message["path"], data)):
                self._begin(message["path"])
        if self._file:
            if "hole" in message or (len(data) >= 1 << 16 and not data[-1] and data == bytes(len(data))):
                self._file.truncate(self._file.seek(len(data) + message.get("hole", 0), os.SEEK_CUR))
            else:
                self._file.write(data)
            if "whole" in message:
                self._end(message["whole"])

    def _admit(self, path: str) -> bool:
        self.home.discard(path)
        if "\0" in path or {"", ".", ".."} & set(path.split("/")):
            self.left[path] = "its name leads outside the results"
            return False
        twin = self._folded.setdefault(_fold(path), path)
        with contextlib.suppress(OSError):
            if twin != path and os.path.samestat(os.lstat(self.folder / twin), os.lstat(self.folder / path)):
                self.left[path] = f"this disk cannot tell its name from {twin}"
                return False
        self._make_folder(path.rpartition("/")[0])
        return True

    def _make_folder(self, path: str) -> None:
        """Nothing is written through a link. A file that has become a folder on the node is set aside."""
        if len(self._folders) == 1:
            self.folder.mkdir(parents=True, exist_ok=True)
        parts = [] if path in self._folders else path.split("/")
        for inner in ("/".join(parts[:count]) for count in range(1, len(parts) + 1)):
            if inner not in self._folders:
                folder = self.folder / inner
                if folder.is_symlink() or folder.is_file():
                    _set_aside(folder)
                folder.mkdir(exist_ok=True)
                self._folders.add(inner)

    def _make_way(self, path: str) -> Path:
        target = self.folder / path
        if target.is_dir() and not target.is_symlink():
            _set_aside(target)
            self._folders = {""}
        return target

    def _create(self, path: str, data: bytes) -> bool:
        """A small file that replaces none takes the short way, since a job can have very many."""
        target, header = f"{self.folder}/{path}", self._header
        try:
            file = os.open(target, _WRITE | os.O_EXCL, 0o600)
        except FileExistsError:
            return False
        try:
            while data:
                data = data[os.write(file, data) :]
            os.fchmod(file, _permissions(header["mode"]))
            os.utime(file, ns=(header["stamp"][1],) * 2)
        except BaseException:
            os.unlink(target)
            raise
        finally:
            os.close(file)
        self._note(True)
        return True

    def _begin(self, path: str) -> None:
        self._make_way(path)
        descriptor = os.open(_part(self.folder, path), _WRITE, 0o600)
        self._file = open(descriptor, "wb")  # noqa: SIM115
        self._file.truncate(self._file.seek(self._header["offset"]))
        self._note(False)
        self.ledger.flush()

    def _link(self, path: str, target: str) -> None:
        link = self._make_way(path)
        inside = Path(os.path.abspath(link.parent / target)).is_relative_to(os.path.abspath(self.folder))
        if inside:
            link.unlink(missing_ok=True)
            link.symlink_to(target)
        else:
            self.meter.sink.warn(f"{link} is a link to {target}, where the job wrote nothing, and is left on the node.")
        self._note(inside or _NOT_KEPT)

    def _end(self, whole: bool) -> None:
        self.close()
        path, stamp = self._header["path"], self._header["stamp"]
        part, target = Path(_part(self.folder, path)), self.folder / path
        if not whole:
            self.left[path] = CHANGING
            if part != target and target.exists():
                self.meter.sink.warn(f"{target} is being written just now, so the copy that you have was kept.")
                part.unlink()
                return
        part.chmod(_permissions(self._header["mode"]) | (stat.S_IWUSR if part == target else 0))
        os.utime(part, ns=(stamp[1], stamp[1]))
        if self.keep_previous and has_versions(path) and path not in self._unfinished and target.is_file():
            self._make_folder(f"{PREVIOUS}/{path}".rpartition("/")[0])
            os.replace(target, self._make_way(f"{PREVIOUS}/{path}"))
        os.replace(part, target)
        if whole:
            self._note(True)
        else:  # With a stamp that no file has, so that it is sent again.
            self.ledger.write(f"{json.dumps([path, [0, 0], _OPEN])}\n")

    def _note(self, whole: bool | str) -> None:
        if whole is True and self._header.get("open"):
            whole = _OPEN
        self.ledger.write(f"{self._break}{json.dumps([self._header['path'], self._header['stamp'], whole])}\n")
        self._break = ""
        if whole:
            self.home.add(self._header["path"])

    def _give_up(self, why: str) -> None:
        """The part goes, so that on a full disk the smaller files still fit."""
        path = self._header["path"]
        self.left[path] = why
        with contextlib.suppress(OSError):
            self.close()
        with contextlib.suppress(OSError):
            if not only_grows(path):
                os.unlink(_part(self.folder, path))

    def _compare(self, last: FileFrame, listed: bytes) -> None:
        missing = {path: MISSING for (path,) in manifest.unpack(listed) if path not in self.home}
        self.left = missing | self.left | last["left"]
        notes = Path(_notes(self.folder))
        if not last.get("partial"):
            (notes / ".listed").write_bytes(listed)
            (notes / ".listed").replace(notes / "listed")
        if "left_behind" in last and (last["left_behind"]["files"] or left_behind(self.folder)["files"]):
            disk.write_json(notes / "left.json", last["left_behind"])

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


def _fold(path: str) -> str:
    """Equal for the names that macOS and Windows take for one."""
    folded = unicodedata.normalize("NFC", path).casefold()
    return path if folded == path else folded  # The same string, not a copy of it.


def _permissions(on_node: int) -> int:
    """As on the node, but that its owner can always read it."""
    return on_node & 0o777 | stat.S_IRUSR


def _set_aside(path: Path) -> None:
    os.replace(path, f"{path}.{time.time_ns()}.old")
