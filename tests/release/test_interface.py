"""Whatever a release let people type or import is still there."""

import json
from pathlib import Path

import pytest

from tests.release.interface import incompatibilities, parameters
from tests.rig import REPO


def test_each_description_is_of_the_code_that_it_is_meant_to_be(release, names, released, today):
    assert Path(released["source"]).is_relative_to(release.site)
    assert not Path(today["source"]).resolve().is_relative_to(release.tree)
    listed = {f"{module}:{name}" for module, public in names.items() for name in public}
    assert "gpuherd.infra.dynamic:Provider" in listed and listed <= released["library"].keys()


def test_modules_and_their_public_names_remain(released, today):
    gone = sorted(released["library"].keys() - today["library"].keys())
    assert not gone, "\n".join(gone)


def test_functions_classes_and_methods_take_the_released_parameters(released, today):
    broken = []
    for name, old in released["library"].items():
        new = today["library"].get(name, old)
        if old and new and old[0][0] == "self":  # Nobody passes it by name, and a method can become a function.
            old, new = old[1:], new[1:]
        if old is not None:
            faults = ["is no longer a function or class"] if new is None else incompatibilities(old, new)
            broken += [f"{name}: {fault}" for fault in faults]
    assert not broken, "\n".join(broken)


def test_tasks_and_their_flags_remain(released, today):
    assert "deploy" in released["tasks"] and released["tasks"].keys() <= today["tasks"].keys()
    for name, task in released["tasks"].items():
        now = today["tasks"][name]
        assert now["positional"] == task["positional"], name
        for flag, was in task["flags"].items():
            assert flag in now["flags"], f"fab {name} --{flag}"
            assert now["flags"][flag]["takes_value"] == was["takes_value"], f"fab {name} --{flag}"
            assert now["flags"][flag]["repeats"] >= was["repeats"], f"fab {name} --{flag}"


def test_config_keys_and_presets_remain(released, today):
    assert "instanceType" in released["config"] and set(released["config"]) <= set(today["config"])
    assert set(released["presets"]) <= set(today["presets"])


def test_bundled_workloads_their_variables_and_the_keys_of_workload_yaml_remain(release, released, today):
    for name, variables in released["workloads"].items():
        assert set(variables) <= set(today["workloads"][name]), name
    old, new = (json.loads((tree / "docs/workload.schema.json").read_text()) for tree in (release.tree, REPO))
    assert old["properties"].keys() <= new["properties"].keys()


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, d=3, c=2, *more, e=4, **others: 0, []),
        (lambda a, *, c=2: 0, ["b has gone"]),
        (lambda a, d=3, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["b is passed in another way"]),
        (lambda a, b, *, c=2: 0, ["b has lost its default"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and has no default"]),
    ],
)
def test_which_changes_to_parameters_break_a_caller(new, faults):
    assert list(incompatibilities(parameters(lambda a, b=1, *, c=2: 0), parameters(new))) == faults
