"""workload.yaml as people write it."""

import codecs
import json

import jsonschema
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuherd.agent.protocol.errors import HerdError
from gpuherd.provision.workload import definition
from tests.rig import REPO

CLEAN = """description: Übung
run: |
  python train.py --lr "$LR"
  echo done
environment: {rapids: 22.10}
vars: {LR: 3e-4, LANG_: no, PY: 3.10, AT: 1:30, ZIP: 007, EMPTY: }
inputs: {DATA: ../corpus, WEB: "https://example.org/a"}
secrets: [HF_TOKEN]
nodes: 2
gpus: [0, 2]
timeout: 1h30m
retries: 1
"""
SCHEMA = json.loads((REPO / "docs/workload.schema.json").read_text())


@pytest.fixture
def load(tmp_path):
    def load(content, *words, **options):
        (tmp_path / "w").mkdir(exist_ok=True)
        (tmp_path / "w/workload.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return definition.load(str(tmp_path / "w"), *words, **options)

    return load


def test_every_field_is_typed_from_the_text_as_written(load, tmp_path):
    assert load(CLEAN) == definition.Workload(
        name="w",
        folder=tmp_path / "w",
        run='python train.py --lr "$LR"\necho done\n',
        description="Übung",
        environment={"rapids": "22.10"},
        vars={"LR": "3e-4", "LANG_": "no", "PY": "3.10", "AT": "1:30", "ZIP": "007", "EMPTY": ""},
        inputs={"DATA": str(tmp_path / "corpus"), "WEB": "https://example.org/a"},
        secrets=("HF_TOKEN",),
        nodes=2,
        gpus=[0, 2],
        timeout=5400,
        retries=1,
    )


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r"),
        "# mine\n---\n" + CLEAN.replace("nodes: 2", "Nodes:\t2\t# two").rstrip() + "\n---\n",
        CLEAN.replace("vars: {LR: 3e-4,", "x-shared: &shared {LR: 3e-4, PY: 2}\nvars: {<<: *shared,"),
        CLEAN.replace("[HF_TOKEN]", "HF_TOKEN").replace("rapids", "RAPIDS") + "version: 1",
    ],
    ids=["bom", "utf-16 crlf", "utf-16 without bom", "utf-32", "cr", "tabs and case", "anchors", "shorthand"],
)
def test_however_it_was_saved_it_reads_like_the_clean_file(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("run: a\ntimout: 1h", "line 2: unknown key 'timout'.\nDid you mean timeout?"),
        ("run: a\nnodes: 1\nrun: b", "line 3: run was already given on line 1"),
        ("run: a\nRUN: b", "line 2: RUN is given twice"),
        ("run: a\nvars:\n  A: 1\n  A: 2", "line 4: A was already given"),
        ("run: a\nvars:\n  A: 1\n  my-name: 2", "line 4: vars: 'my-name' is not a variable name"),
        ("run: a\nvars:\n  OUTPUT_DIR: x", "line 3: vars: OUTPUT_DIR is set by gpuherd"),
        ("run: a\nvars:\n  A: [1, 2]", "line 3: vars: expected text"),
        ("run: a\nvars:\n\tA: 1", "line 3: .*\nThere is a tab"),
        ("run: a\ntimeout: 1:30", "line 2: timeout: '1:30' is not a duration"),
        ("run: a\nnodes: 0", "line 2: nodes: '0' is not a whole number from 1 up"),
        ("run: a\ngpus: 0,1", r"line 2: .*\n.*gpus: \[0, 2\]"),
        ("run: a\nenvironment: {doker: x}", "line 2: .*Did you mean docker"),
        ("run: a\nsecrets: {TOKEN: abc}", "line 2: secrets: list only names"),
        ("run: a\nversion: 2", "line 2: .*\nUpgrade gpuherd"),
        ("run: train \\\n  --lr 3", r"line 1: YAML joins the lines.*\n.*run: \|"),
        ("run: echo a: b", "line 1: .*\n.*quote"),
        ("run: ! grep x y", "line 1: .*\nPut the value in quotes"),
        ("run: a\n---\nrun: b", "line 3: a second document"),
        ("run: caf\xe9".encode("cp1252"), "line 1: this is not UTF-8"),
        ("run: a\n\x07", "line 2: there is a control character"),
        ("python train.py", "expected lines of the form"),
        ("", "has no `run`|expected lines"),
        ("run: " + "[" * 30 + "]" * 30, "nested more than 20 deep"),
        ("run: " + "[" * 100_000, "nest"),
        ("#" * 6_000_000, "larger than 5.0 MB"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "expands to more"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_mistake_is_named_with_its_file_and_line(load, text, expected):
    with pytest.raises(HerdError, match=f"workload.yaml.*({expected})"):
        load(text)


def test_lines_that_yaml_joins_get_a_warning(load, caplog):
    load("run: echo one\nvars:\n  A: 1\n")
    assert caplog.text == ""
    assert load("run:\n  echo one\n  echo two").run in caplog.text


def test_the_command_line_wins_and_its_paths_start_from_the_current_folder(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded = load(CLEAN, ["WEB=sample"], ["LR=rates.txt"])
    assert loaded.inputs == {"DATA": str(tmp_path / "corpus"), "LR": str(tmp_path / "rates.txt")}
    assert (loaded.vars["WEB"], "LR" in loaded.vars) == ("sample", False)
    with pytest.raises(HerdError, match="HF_TOKEN is a secret"):
        load(CLEAN, ["HF_TOKEN=abc"])


def test_an_input_that_nothing_names_is_refused(load):
    listed = "run: python lab.py\nvars: {EDGES: karate}\n"
    assert "DATA" in load("run: python lab.py\n", [], ["DATA=/follows.csv"]).inputs
    for name, hint in (("DATA", "Choose from: EDGES"), ("EGDES", "Did you mean EDGES")):
        with pytest.raises(HerdError, match=f"has no input {name}.\\s+{hint}"):
            load(listed, [], [f"{name}=/follows.csv"])
    folder = load(listed).folder
    assert "ANY" in load(listed, [], [f"ANY={folder}/ignored"]).inputs, "the script finds it by its path"
    (folder / "lab.py").write_text("os.environ['DATA']")
    assert "DATA" in load(listed, [], ["DATA=/follows.csv"]).inputs


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])))
def test_any_text_survives_yaml_and_the_command_line(load, text):
    loaded = load(yaml.safe_dump({"run": "x", "vars": {"A": text, "B": ""}}), [f"B={text}"])
    assert loaded.vars == {"A": text, "B": text}


def test_the_published_schema_agrees_with_the_reader(load):
    assert SCHEMA["properties"].keys() == definition._READERS.keys()
    for folder in definition.bundled().values():
        jsonschema.validate(yaml.safe_load((folder / "workload.yaml").read_text()), SCHEMA)
    jsonschema.validate(yaml.safe_load(CLEAN), SCHEMA)
    for wrong in ("timout: 1h", "timeout: 30", "nodes: 0", "gpus: [1, 1]", "vars: {a-b: 1}", "environment: {x: y}"):
        with pytest.raises(HerdError):
            load(f"run: a\n{wrong}")
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(f"run: a\n{wrong}"), SCHEMA)
