"""While JupyterLab is attached, send the edits at home to the node, and bring its notebooks home."""

import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from gpuherd.agent.jobs.workspace import NOTEBOOK, EditedNotebook, SyncReport, conflict_name, content_of, swap
from gpuherd.agent.protocol import manifest
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.agent.selection import Selection
from gpuherd.core.errors import explained

from ..cluster.nodes import Nodes
from ..jobs.upload import send_tree
from ..progress import Meter
from ..results import download
from ..results.runs_folder import private_folder
from ..workload.definition import Workload, bundled, checkout_name
from ..workload.package import scan_workload
from ..workload.scan import Tree

_SHORTEST_PAUSE, _PAUSE_AFTER_TROUBLE = 1.0, 5.0
_NODE_REST, _HOME_REST = 50, 10
"""A pause is so many times as long as a round's work. On the node it must not look like load, or no node would idle."""


class Sync:
    """One workload's folder here, and its copy among a node's notebooks."""

    def __init__(self, cluster: Nodes, node: str, workload: Workload) -> None:
        self.cluster = Nodes(cluster.stack, cluster.inventory)  # With connections of its own, for its own thread.
        self.node, self.workload, self.sink = node, workload, cluster.sink
        self._in_runs = cluster.stack.runs / f"workspace-{cluster.inventory.cluster}"
        self._fetched = self._in_runs / node / "workspace" / workload.name
        self._is_writable = workload.folder.resolve() not in [folder.resolve() for folder in bundled().values()]
        self._sent = ""
        """The digest of the manifest that the node has."""
        self._returned: dict[str, str] = {}
        """The notebooks that have come home, of which the node has yet to hear."""
        self._placed: dict[str, str] = {}
        """The content that each notebook was last given here."""
        self._created: set[str] = set()
        self._pause = _SHORTEST_PAUSE

    def once(self) -> None:
        """Bring both sides into step."""
        try:
            with explained():
                report = self._send()
                if self._is_writable and (report["notebooks"] or report["gone"]):
                    self._bring_home(report)
                if self._returned:
                    self._send()
        except HerdError:
            self._sent = ""
            self.cluster.refresh()
            raise

    @contextmanager
    def running(self) -> Iterator[None]:
        """Stay in step meanwhile, and catch up once more at the end."""
        ended = threading.Event()

        def keep_up() -> None:
            failures = 0
            while not ended.wait(self._pause):
                try:
                    self.once()
                    failures = 0
                except HerdError as error:
                    failures, self._pause = failures + 1, _PAUSE_AFTER_TROUBLE
                    if failures == 2:  # The first may be a file that was saved while it was read.
                        self.sink.warn(f"Edits are not being copied just now, and none is lost. {error.cause}")

        thread = threading.Thread(target=keep_up, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self.cluster.refresh()  # Ctrl-C may have ended the connection.
            self.at_the_end()

    def at_the_end(self) -> None:
        """The last round. If it fails, the next attachment makes up for it."""
        try:
            self.once()
        except HerdError as error:
            self.sink.warn(f"The last edits were not copied. They will be when you attach again. {error.cause}")
        self.cluster.refresh()

    def _send(self) -> SyncReport:
        began = time.monotonic()
        tree, link = _without_git(scan_workload(self.workload)), self.cluster.link(self.node)
        scanning = time.monotonic() - began
        if tree.entries.digest != self._sent:
            send_tree(link, tree, Meter("Sent", self.sink))
        service = f"jupyter-{checkout_name(self.workload)}"
        report = link.agent().sync_workspace(service, self.workload.name, tree.entries.digest, self._returned)
        # A round that had files to place, or to hash for the first time, says nothing of the next.
        on_node = report["cpu_seconds"] if tree.entries.digest == self._sent else 0
        self._pause = max(_SHORTEST_PAUSE, min(60, _HOME_REST * scanning), _NODE_REST * on_node)
        self._sent, self._returned = tree.entries.digest, {}
        self._tell(report)
        return report

    def _tell(self, report: SyncReport) -> None:
        for path, name in report["set_aside"].items():
            self.sink.warn(f"{path} was edited both here and on {self.node}. The version there is now {name}.")
        for path in report["kept"]:
            self.cluster.say_once(
                f"{path} was edited on {self.node}. When you leave, it comes to {self._fetched / path}"
            )
        for path, why in report["failed"].items():
            self.cluster.warn_once(f"{path} cannot be copied to {self.node}: {why}.")

    def _bring_home(self, report: SyncReport) -> None:
        report["notebooks"] = {
            path: notebook for path, notebook in report["notebooks"].items() if _is_a_notebook_of_the_folder(path)
        }
        if any(content_of(self._fetched / path) != each["content"] for path, each in report["notebooks"].items()):
            private_folder(self.cluster.stack.runs, self._in_runs.name)
            source = download.over(self.cluster.link(self.node), "", Selection(only=[f"*{NOTEBOOK}"]))
            download.receive(self._in_runs / self.node, source, Meter("Fetched", self.sink))
        for path, notebook in report["notebooks"].items():
            try:
                if _is_whole(self._fetched / path, notebook["content"]):
                    self._place(path, notebook)
            except OSError as error:
                self.cluster.warn_once(f"{path} cannot be written here: {error.strerror}. It is in {self._fetched}")
        for path in self._created.intersection(report["gone"]):  # Such as Untitled.ipynb, once it has a name.
            self._created.remove(path)
            if content_of(self.workload.folder / path) == self._placed[path]:
                (self.workload.folder / path).unlink()

    def _place(self, path: str, notebook: EditedNotebook) -> None:
        """Every version is kept, unless the node's own next one replaces it.

        Either editor may save an old copy that it has open over the other's work, which looks like any edit.
        """
        target, content = (self.workload.folder / path).resolve(), notebook["content"]
        if content_of(target) != content:
            shutil.copyfile(self._fetched / path, self._version(path, content))
            target.parent.mkdir(parents=True, exist_ok=True)
            draft, aside = target.with_name(f".{target.name}.{os.getpid()}"), conflict_name(target)
            try:
                shutil.copyfile(self._fetched / path, draft)
                with suppress(FileNotFoundError):
                    shutil.copymode(target, draft)
                before = swap(target, draft, aside)
            finally:
                draft.unlink(missing_ok=True)
            if before is None:
                self._created.add(path)
            elif before != notebook["agreed"]:
                self.sink.warn(f"{path} was edited both here and on {self.node}. The version here is now {aside.name}.")
            elif before == self._placed.get(path):
                aside.unlink()
                self._version(path, before).unlink(missing_ok=True)
            else:
                shutil.move(aside, self._version(path, before))
            self.cluster.say_once(f"Notebook: {os.path.relpath(target)}")
            self._placed[path] = content
        self._returned[path] = content

    def _version(self, path: str, content: str) -> Path:
        file = self._in_runs / "versions" / self.workload.name / path
        file.parent.mkdir(parents=True, exist_ok=True)
        return file.with_suffix(f".{content[:8]}{NOTEBOOK}")


def _without_git(tree: Tree) -> Tree:
    """The `.git` on a node has no files in it, so nobody should be led to commit there."""
    entries = (entry for entry in tree.entries if ".git" not in entry.path.split("/"))
    return replace(tree, entries=manifest.Manifest(manifest.pack(entries)))


def _is_a_notebook_of_the_folder(path: str) -> bool:
    """Whatever a node says, nothing else is written among the user's code."""
    return path.endswith(NOTEBOOK) and not {"", ".", "..", ".git"}.intersection(path.split("/"))


def _is_whole(file: Path, content: str) -> bool:
    """JupyterLab writes in place. A notebook that was read meanwhile comes with the next round."""
    with suppress(FileNotFoundError, ValueError):
        return content_of(file) == content and isinstance(json.loads(file.read_bytes()), dict)
    return False
