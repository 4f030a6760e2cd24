"""`connect`, and the cluster that it returns."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from gpuherd.agent.protocol.advice import fab
from gpuherd.agent.protocol.errors import JobError, UsageError
from gpuherd.core.errors import explained

from ..cluster.stack import NoStack, Stack
from ..jobs import find, submit
from ..jobs.secret_values import with_secrets
from ..progress import QUIET, Sink
from ..results import download
from ..workload.definition import for_one_run, load, with_resources
from ..workload.sweep import Grid, with_sweep
from .job import Job, Values, as_arguments, as_changes, as_duration, as_words
from .sessions import Sessions
from .sweep import Sweep, stop_rule

if TYPE_CHECKING:
    import fabric


def connect(project: str | os.PathLike[str] = ".", stack: str | None = None, sink: Sink = QUIET) -> "Cluster":
    """The cluster of a stack, by default the one selected now. It acts as `fab` would in the folder `project`."""
    with explained(stack or ""):
        found = Stack(stack or "", Path(project).expanduser().resolve(), sink)
        with suppress(NoStack):  # A removed stack's results can still be fetched.
            found = replace(found, given=found.name)
        cluster = Cluster(found)
        with cluster.sessions.borrow(or_destroyed=True):
            return cluster


class Cluster:
    """A stack's nodes and jobs. Any number of threads may share one. Close it, or use it in a `with`."""

    def __init__(self, stack: Stack, config: "fabric.Config | None" = None, picked: str = "") -> None:
        """`config` is for Fabric connections, and `picked` is the node that `fab -H` has chosen for them."""
        self.stack, self.sessions, self._config = stack, Sessions(stack), config
        self._connections, self._picked = ExitStack(), picked

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close every connection. Jobs go on."""
        self.sessions.close()
        self._connections.close()

    @overload
    def deploy(
        self,
        workload: str | os.PathLike[str],
        set: Values = (),
        input: Values = (),
        command: str = "",
        env: Values = (),
        timeout: str | float = "",
        name: str = "",
        *,
        nodes: int | str = "",
        gpus: float | str = "",
        args: Sequence[object] = (),
        secrets: Iterable[str] = (),
        wait_next: bool = False,
    ) -> Job: ...

    @overload
    def deploy(
        self,
        workload: str | os.PathLike[str],
        set: Values = (),
        input: Values = (),
        command: str = "",
        env: Values = (),
        timeout: str | float = "",
        name: str = "",
        *,
        nodes: int | str = "",
        gpus: float | str = "",
        args: Sequence[object] = (),
        sweep: Grid,
        samples: int | str = "",
        sample_seed: int | str = "",
        stop_early: str = "",
        secrets: Iterable[str] = (),
        wait_next: bool = False,
    ) -> Sweep: ...

    def deploy(
        self,
        workload: str | os.PathLike[str],
        set: Values = (),
        input: Values = (),
        command: str = "",
        env: Values = (),
        timeout: str | float = "",
        name: str = "",
        *,
        nodes: int | str = "",
        gpus: float | str = "",
        args: Sequence[object] = (),
        sweep: Grid = (),
        samples: int | str = "",
        sample_seed: int | str = "",
        stop_early: str = "",
        secrets: Iterable[str] = (),
        wait_next: bool = False,
    ) -> Job | Sweep:
        """Queue a job as `fab deploy` does, and return at once. With `sweep`, one for each combination of values.

        `wait_next` says that `wait(logs=True, fetch_next=True)` follows at once, which then costs no round trip.
        """
        with explained(self.stack.given):
            set, input, env = as_words(set), as_words(input), as_words(env)
            if twice := {word.partition("=")[0] for word in set} & {word.partition("=")[0] for word in env}:
                raise UsageError(f"{min(twice)} is given by both --set and --env.", "Keep one of the two.")
            if not isinstance(command, str):
                raise UsageError("`command` is a bash script, in one string.", "For a list of words, use shlex.join.")
            loaded = load(
                os.fspath(workload),
                set,
                input,
                command,
                args=as_arguments(args),
                base=self.stack.base,
                sink=self.stack.sink,
            )
            loaded = with_resources(for_one_run(loaded, env, as_duration(timeout), str(name)), str(nodes), str(gpus))
            loaded = with_sweep(loaded, sweep, [*set, *env], stop_rule(stop_early), samples, sample_seed)
            loaded = with_secrets(loaded, secrets, [*set, *env])
        with self.sessions.borrow() as cluster:
            queued = submit.submit_all(cluster, loaded, wait_next)
            if "sweep" not in queued[0]:  # A batch script's header can ask for one too.
                return Job.announced(self.sessions, cluster, queued[0])
            submit.announce(cluster, queued[0], len(queued))
            return Sweep(self.sessions, (Job(self.sessions, each) for each in queued))

    def resume(
        self,
        name: str = "",
        set: Values = (),
        code: str | os.PathLike[str] = "",
        timeout: str | float = "",
        *,
        env: Values = (),
        args: Sequence[object] = (),
    ) -> Sweep:
        """Resume one's jobs of that name that did not succeed; with no name, those that a stop or fault interrupted.

        Jobs that wait for their secrets get them. Returns all that are under way again.
        """
        from ..jobs.resume import resume_all

        with self.sessions.borrow() as cluster:
            try:
                find.named(find.records(cluster), name)  # A wrong name starts no node.
            except JobError as error:
                moving = f"To move one here from another stack: {fab('resume', job=name)}"
                raise JobError(error.cause, f"{error.remedy}\n{moving}") from None
            cluster.wake(cluster.names)
            states = ("failed", "cancelled", "interrupted", "queued") if name else ("interrupted", "queued")
            chosen = [job for job in find.named(find.records(cluster), name) if job["state"] in states]
            chosen = [job for job in chosen if find.is_own(job) and (name or job.get("cause") != "held")]
            queued = resume_all(cluster, chosen, as_changes(set, code, timeout, env, args))
            if queued:
                submit.announce(cluster, queued[0], len(queued))
            return Sweep(self.sessions, (Job(self.sessions, each) for each in queued))

    def resume_job(
        self,
        job: Job | str = "",
        set: Values = (),
        code: str | os.PathLike[str] = "",
        timeout: str | float = "",
        *,
        env: Values = (),
        args: Sequence[object] = (),
    ) -> Job:
        """As `Job.resume`, on this cluster. A job of another of the project's stacks moves here with what it saved."""
        from ..jobs.resume import resume

        word = job.id if isinstance(job, Job) else job
        with self.sessions.borrow() as cluster:
            queued = resume(cluster, find.records(cluster), word, as_changes(set, code, timeout, env, args))
            return Job.announced(self.sessions, cluster, queued)

    def jobs(self, name: str = "") -> Sweep:
        """The stack's jobs, or those of that name, oldest first, also after `destroy`."""
        with self.sessions.borrow(or_destroyed=True) as cluster:
            return Sweep(self.sessions, (Job(self.sessions, each) for each in find.named(find.records(cluster), name)))

    def rerun(
        self,
        job: Job | str | os.PathLike[str] = "",
        set: Values = (),
        input: Values = (),
        *,
        args: Sequence[object] = (),
    ) -> Job:
        """Queue a new job with an earlier one's code, values, inputs and package versions.

        `job` can also be a folder from `fab fetch --code`. `input` says where inputs lie now.
        """
        from ..jobs.rerun import rerun
        from ..report.folders import read_job

        word = job.id if isinstance(job, Job) else os.fspath(job)
        folder = self.stack.base / Path(word).expanduser()
        if not word or not (folder / "code.json").is_file():
            try:
                folder = self.job(word).fetch(code=True)
            except JobError:
                if not word or not (folder / "job.json").is_file():
                    raise
        with self.sessions.borrow() as cluster:
            queued = rerun(cluster, folder, read_job(folder), as_words(set), as_words(input), as_arguments(args))
            return Job.announced(self.sessions, cluster, queued)

    def job(self, id: str = "") -> Job:
        """The job with that id, or that end of one. By default the running job, else the latest."""
        with self.sessions.borrow(or_destroyed=True) as cluster:
            return Job(self.sessions, find.pick(find.records(cluster), id))

    def cancel(self, jobs: Job | str | Sequence[Job | str]) -> None:
        """Cancel several jobs at once, so that none of them moves up the queue and starts."""
        given = [jobs] if isinstance(jobs, Job | str) else jobs
        ids = [(job if isinstance(job, Job) else self.job(job)).id for job in given]
        with self.sessions.borrow(or_destroyed=True) as cluster:
            find.cancel(cluster, ids)

    def fetch_notebooks(self) -> list[Path]:
        """Bring the workspaces of `fab jupyter` to `runs/`."""
        with self.sessions.borrow(or_destroyed=True) as cluster:
            return download.fetch_workspace(cluster)

    @property
    def nodes(self) -> list[str]:
        with self.sessions.borrow() as cluster:
            return cluster.names

    def connection(self, node: str = "", **options: Any) -> "fabric.Connection":
        """A Fabric connection that accepts only the node's own host key. `options` are those of `fabric.Connection`."""
        from gpuherd.core.ssh.connection import NodeConnection

        with self.sessions.borrow() as cluster:
            link = cluster.link(cluster.known(node or self._picked or "node0"))
        made = NodeConnection(link.name, link.route, **{"config": self._config, **options})
        self._connections.callback(made.close)
        return made

    def group(self, *nodes: str, **options: Any) -> "fabric.Group":
        """A Fabric group of these nodes, by default all, which works on them side by side."""
        from fabric import ThreadingGroup

        return ThreadingGroup.from_connections(
            [self.connection(node, **options) for node in nodes or self._picked.split() or self.nodes]
        )
