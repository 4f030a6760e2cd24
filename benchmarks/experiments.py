"""What a second cluster sends of an unchanged 2 GB input, and `fab logs --tail` on a 1 GB log, on local nodes."""

import os
import time

from bench_rig import bench, medians, report

import gpuherd
from gpuherd.core.ssh.link import Link

SIZE = 2 << 30


def main() -> None:
    with bench() as (project, _):
        os.environ.update(project.env)
        with (project.root / "data").open("wb") as file:
            file.writelines(os.urandom(1 << 24) for _ in range(SIZE >> 24))
        folder, sent = project.workload("w", 'run: wc -c "$DATA"'), []
        put = Link.put
        Link.put = lambda link, message, data=b"": (
            sent.append(len(data) + len(str(message))),
            put(link, message, data),
        )[1]  # type: ignore
        for name in ("first cluster", "second cluster"):
            project.destroy(status=None)
            project.up(backend="local")
            sent.clear()
            began = time.perf_counter()
            with gpuherd.connect(project.folder) as cluster:
                job = cluster.deploy(folder, input={"DATA": project.root / "data"})
                assert job.wait() == 0 and job.logs().startswith(str(SIZE))
            report(
                name, sent_bytes=sum(sent), percent=f"{100 * sum(sent) / SIZE:.3g}", seconds=time.perf_counter() - began
            )

        with gpuherd.connect(project.folder) as cluster:
            jobs = [cluster.deploy(folder, command=f"seq {lines}") for lines in (100, 112_000_000)]
            assert [job.wait() for job in jobs] == [0, 0]
        project.fab("stop")  # So that the mirror is done, and takes no core.
        project.fab("start")
        small, large = (lambda job=job: project.fab("logs", "--job", job.id, "--tail", "20") for job in jobs)
        times = medians(5, hundred_lines=small, one_gigabyte=large)
        report("fab logs --tail 20", **times, ratio=times["one_gigabyte"] / times["hundred_lines"])


if __name__ == "__main__":
    main()
