"""`runs/` stays out of git and out of the code that is deployed, and `runs/latest` leads to the newest job."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from gpuherd.provision.results.runs_folder import link_if_newest, private_folder
from gpuherd.provision.workload.scan import scan_code

OLD, NEW = "20270101-120000-ffff", "20270101-120000-0000"


def fetched(runs, job, submitted=0):
    (private_folder(runs, job) / "job.json").write_text(json.dumps({"submitted": submitted}))
    link_if_newest(runs, job)
    return os.readlink(runs / "latest") if (runs / "latest").is_symlink() else None


def test_the_link_leads_to_the_job_that_was_submitted_last_in_whatever_order_they_are_fetched(tmp_path):
    assert [fetched(tmp_path, OLD, 1), fetched(tmp_path, NEW, 1.5), fetched(tmp_path, OLD, 1)] == [OLD, NEW, NEW]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda run: fetched(tmp_path, f"{OLD}-{run}", 2), range(30, 0, -1)))
    assert os.readlink(tmp_path / "latest") == f"{OLD}-30"


def test_a_link_to_a_deleted_job_is_replaced_and_the_user_s_own_is_not(tmp_path):
    (tmp_path / "latest").symlink_to(NEW)
    assert fetched(tmp_path, OLD, 1) == OLD
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to("baseline")
    assert fetched(tmp_path, NEW, 2) == "baseline"
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").mkdir()
    assert fetched(tmp_path, NEW, 2) is None


def test_git_and_a_deploy_see_only_the_user_s_own_files_there(tmp_path):
    (folder := tmp_path / "project").mkdir()

    def untracked():
        return subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=folder, text=True)

    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    (folder / "train.py").touch()
    before = scan_code(folder).entries.digest
    fetched(folder / "runs", f"{NEW}-12")
    (private_folder(folder / "runs", "workspace-dev-1a2b") / "notes.ipynb").touch()
    (folder / "runs/compare.html").touch()
    assert untracked() == "train.py\n"
    assert scan_code(folder).entries.digest == before
    (folder / "runs/sweep.sh").write_text("true")
    assert untracked() == "runs/sweep.sh\ntrain.py\n"
    assert [entry.path for entry in scan_code(folder).entries] == ["runs", "runs/sweep.sh", "train.py"]
