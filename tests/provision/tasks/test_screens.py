"""Tables and sentences on a screen of some width, and what `fab jobs` shows."""

import random

import pytest

from gpuherd.agent.protocol.errors import JobError
from gpuherd.core.inventory import COMPONENT_TYPE, inventory_output
from gpuherd.provision.jobs import find
from gpuherd.provision.tasks.views.tables import layout
from gpuherd.provision.tasks.views.wrapping import wrapped

HEADINGS = ["Job", "Workload", "State", "Exit", "Cost", "Values"]
ROWS = [
    ["20270102-091343-2031-1", "train-nmt", "succeeded", None, "$1.50", "LR=0.0003 DROPOUT=0.1 SIZE=base SEED=1"],
    ["20270102-091343-2031-2", "train-nmt", "failed", None, "$12.00", "LR=0.001 DROPOUT=0.3 SIZE=base SEED=2"],
]


def table(width):
    return layout(HEADINGS, ROWS, width, drop=["Cost", "Workload"], fold=["Values"])


def test_a_pipe_gets_one_line_a_row_and_every_column_that_holds_anything():
    assert table(None) == [
        "Job                     Workload   State        Cost  Values",
        "20270102-091343-2031-1  train-nmt  succeeded   $1.50  LR=0.0003 DROPOUT=0.1 SIZE=base SEED=1",
        "20270102-091343-2031-2  train-nmt  failed     $12.00  LR=0.001 DROPOUT=0.3 SIZE=base SEED=2",
    ]


def test_a_narrow_screen_loses_first_the_column_that_is_the_same_in_every_row():
    assert table(70)[:3] == [
        "Job                     State        Cost  Values",
        "20270102-091343-2031-1  succeeded   $1.50  LR=0.0003 DROPOUT=0.1",
        "                                           SIZE=base SEED=1",
    ]


def test_no_width_breaks_a_word():
    whole = set(" ".join(table(None)).split())
    for width in range(1, 130):
        lines = table(width)
        assert {ROWS[0][0], "succeeded", "DROPOUT=0.3"} <= set(" ".join(lines).split()) <= whole
        assert max(map(len, lines)) <= max(width, 59)


def test_wide_letters_are_aligned_and_control_characters_do_not_reach_the_terminal():
    lines = layout(["One", "Two"], [["日本", "[b]"], ["x", "two\nlines\x1b"]], 80)
    assert lines == ["One   Two", "日本  [b]", "x     two lines?"]


@pytest.mark.parametrize(
    "whole",
    [
        "fab resume --job 20270102-091343-2031 --set 'NOTE=a b' --stack dev",
        "pulumi config set budget 40 && pulumi up",
        "pip install torch --index-url URL",
        "--pattern 'val_loss=val loss ([0-9.]+)'",
    ],
)
def test_what_is_to_be_pasted_stays_on_one_line(whole):
    text = f"Warning: the job's node didn't answer in time, and nothing is lost. To go on from there: {whole}"
    for width in range(20, 130):
        lines = wrapped(text, width).split("\n")
        assert " ".join(lines) == text and lines[-1].endswith(whole)
        assert all(len(line) <= width or line == whole for line in lines)


def test_wrapping_changes_only_white_space_and_keeps_an_indent():
    assert wrapped("Try   one two three.", 14, hang=6) == "Try   one two\n      three."
    assert wrapped("Job 1: train-nmt on 1 node, failed", 20) == "Job 1: train-nmt on\n1 node, failed"
    draw = random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices([*"ab  '\"`:.\n", ": ", " fab up"], k=60))
        assert wrapped(text, draw.randint(1, 40)).split() == text.split()


def test_a_small_number_is_that_run_of_the_latest_sweep():
    def sweep(stem, numbers):
        return [{"id": f"{stem}-{each}", "sweep": f"{stem}-{numbers[0]}", "state": "succeeded"} for each in numbers]

    known = [*sweep("20270101-000000-aaaa", [f"{n:02}" for n in range(1, 13)]), *sweep("20270102-000000-bbbb", "123")]
    known.append({"id": "20270103-000000-ccc2", "state": "succeeded"})
    picked = [find.pick(known, word)["id"][-7:] for word in ("2", "4", "12", "aaaa-02", "ccc2")]
    assert picked == ["-bbbb-2", "aaaa-04", "aaaa-12", "aaaa-02", "00-ccc2"]
    with pytest.raises(JobError, match="There is no job '13'"):
        find.pick(known, "13")


def test_an_inventory_that_the_program_exports_goes_before_that_of_its_first_cluster():
    first, second = ({"type": COMPONENT_TYPE, "outputs": {"inventory": {"cluster": name}}} for name in "ab")
    root = {"type": "pulumi:pulumi:Stack"}
    assert inventory_output([root, first, second]) == {"cluster": "a"}
    assert inventory_output([{**root, "outputs": second["outputs"]}, first, second]) == {"cluster": "b"}
    assert inventory_output([root, {"type": COMPONENT_TYPE}]) is None


@pytest.mark.heavy
def test_jobs_shows_the_metric_of_fetched_and_unfetched_jobs_and_filters_by_state(cluster):
    script = """nodes: 1\nrun: |\n  echo "{\\"val_loss\\": $X}" > "$OUTPUT_DIR/metrics.json"; [ $X != 9 ]"""
    folder, name = cluster.workload("scored", script), ("--name", "scored")
    cluster.fab("deploy", folder, "--set", "X=0.123456", *name)
    away = cluster.detach(folder, "--set", "X=9", *name)
    cluster.fab("logs", "--follow", "--job", away)
    headings, first, second = cluster.fab("jobs", *name).stdout.splitlines()
    assert "val_loss" in headings and " 0.1235  yes " in first and " 9  no " in second
    assert not (cluster.folder / "runs" / away).exists()
    _, only = cluster.fab("jobs", *name, "--state", "failed,queued").stdout.splitlines()
    assert only.startswith(away) and only.endswith("X=9")
    assert "Did you mean failed?" in cluster.refused("fab", "jobs", "--state", "faild")
    cluster.fab("fetch", "--job", away)
