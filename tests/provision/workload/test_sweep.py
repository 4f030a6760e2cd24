"""`--sweep`, `--nodes` and `--gpus`, and the keys that say what a concurrent job needs."""

import itertools
import math
from collections import Counter

import pytest

from gpuherd.agent.protocol.early_stopping import curve_of, is_behind
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.api.sweep import stop_rule
from gpuherd.provision.workload import sweep
from gpuherd.provision.workload.definition import load, with_resources


@pytest.fixture
def workload(tmp_path):
    def loaded(more=""):
        (tmp_path / "workload.yaml").write_text(f"run: ./train\nvars: {{LR: 1, SEED: 0}}\ninputs: {{DATA: .}}\n{more}")
        return load(str(tmp_path))

    return loaded


def test_a_grid_keeps_its_values_as_text(workload):
    swept = sweep.with_sweep(workload(), ["LR=1e-4,0.10", r"SEED=a\,b,,no"], [], None)
    assert [tuple(run.values()) for run in sweep.runs(swept)] == [
        (rate, seed) for rate in ("1e-4", "0.10") for seed in ("a,b", "", "no")
    ]


@pytest.mark.parametrize(("rates", "seeds"), [(4, 4), (3, 1), (1, 5), (6, 4), (2, 9), (100, 100)])
def test_to_stop_early_every_run_is_made_once_and_the_first_ones_differ_in_all(workload, rates, seeds):
    grid = {"LR": [*map(str, range(rates))], "SEED": [*map(str, range(seeds))]}
    runs = [tuple(run.values()) for run in sweep.runs(sweep.with_sweep(workload(), grid, [], stop_rule("loss")))]
    assert sorted(runs) == sorted(itertools.product(*grid.values()))
    assert [len(set(values)) for values in zip(*runs[:rates], strict=True)] == [rates, min(rates, seeds)]


@pytest.mark.parametrize("floors", [range(1, 17), range(16, 0, -1)], ids=["best first", "best last"])
def test_stopping_early_halves_the_work_whichever_end_of_the_grid_is_best(workload, floors):
    curves, finished = [], []
    for run in sweep.runs(sweep.with_sweep(workload(), {"LR": floors}, [], stop_rule("loss"))):
        values = [int(run["LR"]) + 3 / step for step in range(1, 41)]
        cuts = (curve_of(values[:reports], True, 40) for reports in range(1, 41))
        curves.append(next(cut for cut in cuts if cut["reports"] == 40 or is_behind(cut, curves)))
        finished += [run["LR"]] * (curves[-1]["reports"] == 40)
    assert "1" in finished
    assert sum(curve["reports"] for curve in curves) <= 16 * 40 / 2


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("[64,64],[128,128]", ["[64,64]", "[128,128]"]),
        ("{a:(1,2),b:3},x", ["{a:(1,2),b:3}", "x"]),
        (r"[1\,2],:),(", ["[1,2]", ":)", "("]),
        ("range(1,4)", ["1", "2", "3"]),
        (" range( 0, 0.35, 0.1 )", ["0.0", "0.1", "0.2", "0.3"]),
        ("range(1e2,0,-50)", ["100", "50"]),
    ],
)
def test_brackets_hold_a_value_together_and_a_range_is_a_list(workload, text, values):
    assert sweep.with_sweep(workload(), [f"LR={text}"], [], None).sweep == {"LR": values}


def drawn(workload, words, samples, seed=""):
    return sweep.with_sweep(workload(), words, [], None, samples, seed)


@pytest.mark.parametrize("seed", range(5))
def test_samples_cover_each_range_evenly(workload, seed):
    words = ["LR=loguniform(1e-6,1e-2)", "a.beta=uniform(0.999,0.9999)", "SEED=x,y,z", "a.size=range(0,12000000000)"]
    found = drawn(workload, words, 12, seed).sweep
    assert sorted(math.floor(3 * (math.log10(float(each)) + 6) + 1e-9) for each in found["LR"]) == [*range(12)]
    assert sorted(int((float(each) - 0.999) / 0.0009 * 12 + 1e-6) for each in found["a.beta"]) == [*range(12)]
    assert sorted(int(each) // 10**9 for each in found["a.size"]) == [*range(12)]
    assert Counter(found["SEED"]) == {"x": 4, "y": 4, "z": 4}
    assert max(map(len, found["LR"])) <= 10


def test_the_recorded_seed_draws_the_same_values_again(workload):
    first = drawn(workload, ["LR=uniform(0,1)"], 9)
    assert drawn(workload, ["LR=uniform(0,1)"], 9, first.sample_seed).sweep == first.sweep
    assert drawn(workload, ["LR=uniform(0,1)"], 9, first.sample_seed + 1).sweep != first.sweep


@pytest.mark.parametrize(("samples", "count"), [(5, 5), (6, 6), (50, 6)])
def test_samples_of_a_grid_are_all_different(workload, samples, count):
    runs = sweep.runs(drawn(workload, ["LR=1,2", "SEED=a,b,c"], samples, seed=0))
    assert len(runs) == len({tuple(run.values()) for run in runs}) == count


@pytest.mark.parametrize(
    ("word", "samples", "said"),
    [
        ("LR=uniform(0,1)", "", "--samples 20"),
        ("LR=uniform(1,0)", 4, "lower number comes first"),
        ("LR=loguniform(-5,-2)", 4, "not their exponents"),
        ("LR=log_uniform(1,2)", 4, "there is no log_uniform"),
        ("LR=uniform(0,nan)", 4, "two numbers"),
        ("LR=range(3,1)", "", "no values"),
        ("LR=range(1,3),7", "", "stands alone"),
        ("LR=range(0,1e20)", "", "over 10,000 jobs"),
        ("LR=[1,2],[3,4", "", "not closed"),
        ("LR=1,2", 0, "from 1 up"),
        ("LR=uniform(0,1)", 10**9, "over 10,000 jobs"),
    ],
)
def test_a_random_search_that_cannot_be_meant_is_refused(workload, word, samples, said):
    with pytest.raises(HerdError, match=said):
        drawn(workload, [word], samples)


def test_values_from_python_arrive_as_they_were(workload):
    values = ["a,b", "ends in \\", "\\,", "C:\\data", 0.5]
    swept = sweep.with_sweep(workload(), {"LR": values}, [], None)
    assert swept.sweep == {"LR": [*map(str, values)]}


@pytest.mark.parametrize(
    ("words", "fixed", "metric", "said"),
    [
        (["RL=1,2"], [], "", "no variable RL.*LR"),
        (["LR"], [], "", "no values"),
        (["LR=1", "LR=2"], [], "", "given twice"),
        (["LR=1,2"], ["LR=3"], "", "given twice"),
        (["DATA=a,b"], [], "", "is an input"),
        (["LR=" + "1," * 100 + "1", "SEED=" + "1," * 99 + "1"], [], "", "over 10,000 jobs"),
        ({"LR": range(10**12)}, [], "", "over 10,000 jobs"),
        ({"LR": 3}, [], "", "no values"),
        (["LR=1,2"], [], "loss", "3 or more"),
        (["LR=1,2,3"], [], "wobble", "wobble:min"),
    ],
)
def test_a_sweep_that_cannot_be_meant_is_refused(workload, words, fixed, metric, said):
    with pytest.raises(HerdError, match=f"(?s){said}"):
        sweep.with_sweep(workload(), words, fixed, stop_rule(metric))


@pytest.mark.parametrize(
    ("more", "nodes", "gpus", "needs"),
    [
        ("concurrent: true", "", "", (1, "one", 1, 0)),
        ("gpus: .25\ncpus: 0.5\nmemory: 2 GB", "", "", (1, 0.25, 0.5, 2 * 10**9)),
        ("concurrent: yes\nnodes: all", "", "", (3, "all", 1, 0)),
        ("gpus: all", "1", "", (1, "all", 1, 0)),
        ("gpus: 2", "2", "0.5", (2, 0.5, 1, 0)),
    ],
)
def test_a_concurrent_job_takes_one_node_and_one_gpu_unless_it_says_more(workload, more, nodes, gpus, needs):
    loaded = with_resources(workload(more), nodes, gpus)
    assert loaded.concurrent
    assert tuple(sweep.needs(loaded, 3).values()) == needs


def test_whole_gpus_alone_do_not_make_a_job_concurrent(workload):
    assert not workload("gpus: 1\nnodes: 1\ncpus: 4").concurrent


@pytest.mark.parametrize(
    "more",
    [
        "gpus: 1.5",
        "gpus: 0.001",
        "gpus: 0,25",
        "gpus: 0.5\nconcurrent: false",
        "cpus: -1",
        "memory: 16",
        "memory: lots",
    ],
)
def test_needs_that_cannot_be_read_are_refused_with_their_line(workload, more):
    with pytest.raises(HerdError, match=r"workload.yaml(, line |:)[45]"):
        workload(more)
