"""The curve that a running job of a `--stop-early` sweep keeps for its judge."""

from gpuherd.agent.jobs.job_folder import JobFolder
from gpuherd.agent.system import disk
from gpuherd.agent.telemetry.sweep_curve import FILE_NAME, CurveWriter

ABOUT = {"id": "one", "workload": "w", "nodes": ["node0"], "submitted": 0, "cluster": "c"}


def test_a_script_that_reports_more_often_than_it_shows_progress_keeps_its_length(tmp_path):
    job = JobFolder(tmp_path, "one")
    job.folder.mkdir(parents=True)
    about = {**ABOUT, "metrics": {"val_loss": r"val_loss (\S+)"}}
    disk.write_json(job.folder / "request.json", {"about": about, "rank": 0, "checkout": "w", "code": ""})
    writer, lengths = CurveWriter(job, {"metric": "val_loss", "lower_is_better": True}), []
    for report in range(1, 13):
        with (job.folder / "log.txt").open("a") as log:
            log.write(f"step {100 * report}/2400\n" * (report in (3, 10)) + f"val_loss {1 / report}\n")
        writer.tend(now=True)
        lengths.append(disk.read_json(job.folder / FILE_NAME)["length"])
    assert lengths == [None] * 2 + [24] * 10
