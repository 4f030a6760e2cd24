"""Whatever a release let people type is still there."""

import json
from pathlib import Path

from tests.rig import REPO


def test_each_description_is_of_the_code_that_it_is_meant_to_be(release, released, today):
    assert Path(released["source"]).is_relative_to(release.site)
    assert not Path(today["source"]).resolve().is_relative_to(release.tree)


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
