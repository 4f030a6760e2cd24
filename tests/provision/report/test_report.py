"""`fab report` with nothing but runs/, and its page in a browser."""

import json
import subprocess
import sys

import pytest

from gpuherd.provision.report import page, scaling, summary
from gpuherd.provision.report.analysis import analyse
from gpuherd.provision.report.run import load
from tests.browser import browser_page
from tests.made_up_runs import BEGAN, MadeUpRun

HOSTILE = """</title></svg></pre><script>document.title='run'</script><img src=x onerror="x()">{{7*7}}[red]&amp;"""


def trained(folder, nodes=1, rate=1000, name="NVIDIA H100", **job):
    run = MadeUpRun(folder, nodes, hourly_usd=3.6 * nodes, **job)
    for node in range(nodes):
        run.gpu(node=node, name=name).host(node).timings(node, comm=0.03 * (nodes - 1))
    run.curve("loss/train", lambda t: 5 - 3 * t).curve("loss/eval", lambda t: 5 - 2 * t, points=10)
    return run.curve("bleu/eval", lambda t: 30 * t, points=10).curve("lr", 1e-3).curve("rate/tokens_per_s", rate)


def analysed(run):
    return analyse(load(run.folder))


def test_it_needs_no_stack_and_compares_runs(project):
    trained(project.folder / "runs/one", state="running")
    trained(project.folder / "runs/two", nodes=2, rate=1600, submitted=BEGAN + 1)
    done = project.fab("report")
    assert done.stderr == ""
    assert "two: made-up on 2 nodes, 2 x NVIDIA H100, succeeded" in done.stdout
    assert "Bottleneck  gpu. The GPUs were well used: 98% busy" in done.stdout
    assert "$1.32: 11m00s at $7.20 an hour" in done.stdout
    assert (project.folder / "runs/two/report.html").exists()

    done = project.fab("report", "--job", "one", "--job", "runs/two/", "--json")
    assert "The report shows what has been fetched so far." in done.stderr
    found = json.loads(done.stdout)
    assert [(job["bottleneck"], job["training"]) for job in found["jobs"]] == [("gpu", "improving")] * 2
    one, two = found["comparison"]
    assert (two["speedup"], two["scaling_efficiency"]) == (1.6, 0.8)
    assert two["same_work_usd"] == pytest.approx(one["same_work_usd"] / 0.8)


def test_an_unknown_or_damaged_job_is_explained(project):
    run = trained(project.folder / "runs/one")
    assert "There is no job 'nine'" in project.refused("fab", "report", "--job", "nine")
    (run.folder / "job.json").write_text('{"version": 1, "id"')
    assert "job.json is damaged" in project.refused("fab", "report", "--job", run.folder)


def test_unlike_runs_get_no_made_up_efficiency(tmp_path):
    first = analysed(trained(tmp_path / "a"))
    other_card = scaling.compare([first, analysed(trained(tmp_path / "b", name="T4", rate=100))])[1][1]
    assert (other_card["speedup"], str(other_card["scaling_efficiency"])) == (pytest.approx(0.1), "nan")
    no_rate = analysed(MadeUpRun(tmp_path / "c", command="other"))
    basis, _, cells = summary.comparison_table([first, no_rate])
    assert basis.startswith("The runs share no measure of work")
    assert cells[1][5:9] == ["n/a", "n/a", "$0.66", "n/a"]


def test_efficiency_is_from_the_smaller_run_to_the_larger_and_other_changes_are_named(tmp_path):
    two = analysed(trained(tmp_path / "a", nodes=2, rate=1600, vars={"SIZE": "tiny", "STEPS": "1"}))
    one = analysed(trained(tmp_path / "b", vars={"SIZE": "tiny", "STEPS": "2"}))
    other = analysed(trained(tmp_path / "c", nodes=2, vars={"SIZE": "base"}))
    assert "differ" not in scaling.compare([two, one])[0]
    basis, rows = scaling.compare([two, one, other])
    assert [f"{row['scaling_efficiency']:.2f}" for row in rows] == ["1.00", "0.80", "nan"]
    assert "They also differ in SIZE, so" in basis


def test_twice_the_nodes_are_estimated_from_the_exchange(tmp_path):
    assert scaling.outlook(analysed(trained(tmp_path / "a", nodes=2))).startswith(
        "At best 1.9 times the throughput on 4"
    )


@pytest.mark.parametrize(
    "job",
    [{}, {"attempts": [], "state": "queued"}, {"attempts": [{"began": BEGAN, "started": None, "ended": BEGAN}]}],
    ids=["ran", "queued", "failed in set-up"],
)
@pytest.mark.parametrize("value", [0, -1, 1e38, 1e-44, float("nan"), float("inf")])
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_any_values_give_a_page_and_strict_json(tmp_path, job, value):
    run = MadeUpRun(tmp_path / "job", nodes=2, **job).timings(0, value, value, value).timings(1, value, value, value)
    for tag in ("loss/train", "loss/eval", "lr", "rate/tokens_per_s"):
        run.curve(tag, value, points=300)
    found = analysed(run.gpu(memory_total_mib=0, power_limit_w=0).host(cores=None, job_cores=0, link_gbps=0))
    written = page.write(found, [found, found], run.folder)
    json.dumps(summary.comparison_json([found, found], [written] * 2), allow_nan=False)
    assert not [
        line for line in written.read_text().splitlines() if "<path" in line and ("nan" in line or "inf" in line)
    ]


def test_the_verdict_on_a_trivial_job_loads_nothing_heavy(tmp_path):
    run = MadeUpRun(tmp_path / "job", seconds=1, setup=0, hourly_usd=36)
    script = (
        "import pathlib, sys; from gpuherd.provision.report import folders, verdict; job = pathlib.Path(sys.argv[1]);"
        "print(verdict.line(job, folders.read_job(job)), {'numpy', 'jinja2', 'rich'} & set(sys.modules))"
    )
    said = subprocess.check_output([sys.executable, "-c", script, run.folder], text=True)
    assert said == " set()\n"


@pytest.mark.heavy
def test_the_page_opens_offline_with_the_answers_first_and_text_as_text(tmp_path):
    texts = {"workload": HOSTILE, "command": HOSTILE, "vars": {"A": HOSTILE}, "reason": f"Set `{HOSTILE}`."}
    texts["git"] = {"commit": "0123456789abcdef", "branch": HOSTILE, "dirty": True}
    run = trained(tmp_path / "job", nodes=2, name=HOSTILE, **texts).curve(HOSTILE, 1)
    found = analysed(run)
    address = page.write(found, [found, analysed(trained(tmp_path / "other"))], run.folder).as_uri()
    with browser_page(viewport={"width": 1280, "height": 800}, offline=True) as tab:
        requests, complaints = [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        tab.goto(address)
        assert (requests, complaints) == ([address], [])
        assert tab.locator(".verdict").all_inner_texts() == ["gpu", "improving"]
        assert tab.locator("#training").bounding_box()["y"] < 400 < tab.locator("figure").first.bounding_box()["y"]
        titles = tab.locator("figcaption").all_inner_texts()
        wanted = {"Loss", "BLEU", "Learning rate", "Step time, s", "Utilisation, %", "Network, Gbit/s", "Cost, $"}
        assert wanted | {HOSTILE} <= set(titles)
        assert all(width > 300 for width in tab.locator("path").evaluate_all("all => all.map(p => p.getBBox().width)"))
        assert tab.locator("#commit").inner_text() == f"commit 0123456789 on {HOSTILE}, with uncommitted changes"
        assert tab.locator("code").first.inner_text() == HOSTILE and "`" not in tab.locator("body").inner_text()
        assert tab.locator("figure:has(svg[aria-label=Loss])").bounding_box()["width"] > 1100
        assert tab.locator("script, img").count() == 0
        assert tab.locator("h1").inner_text() == tab.locator("pre").inner_text() == HOSTILE
        assert tab.locator("#gpus td").all_inner_texts().count(HOSTILE) == 2
        tab.locator("#bottleneck summary").click()
        assert "gpu utilisation percent\t98" in tab.locator("#bottleneck").inner_text()
        tab.set_viewport_size({"width": 390, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390
