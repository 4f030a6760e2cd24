"""The manual keeps step with the code."""

import re
import subprocess
import sys

import pytest

from gpuherd.provision import tasks
from gpuherd.provision.project import CONFIG_KEYS
from gpuherd.provision.workload import definition
from tests.rig import REPO

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/*.md"))]

MOST_WORDS = 22_000


def anchors(page):
    """The names under which a page's headings can be linked to."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_manual_is_short_enough_to_read():
    written = [page for page in PAGES if page.name != "reference.md"]
    assert sum(len(page.read_text().split()) for page in written) <= MOST_WORDS


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([^)#]+)", (REPO / "README.md").read_text()))
    assert {page.name for page in REPO.glob("docs/*.md")} - linked == set()


@pytest.mark.parametrize("page", [*PAGES, REPO / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_is_what_the_code_gives():
    script = "import reference; print(reference.render(), end='')"
    made = subprocess.run(
        [sys.executable, "-c", script], cwd=REPO / "scripts", capture_output=True, text=True, check=True
    )
    assert (REPO / "docs/reference.md").read_text() == made.stdout, "Run scripts/reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tasks_options_and_keys_exist(page):
    text = page.read_text()
    assert set(re.findall(r"pulumi config set ([a-z][A-Za-z]+) ", text)) <= CONFIG_KEYS.keys()
    for name, rest in re.findall(r"(?:`|^[ $]*|; do |&& )fab ([a-z][a-z-]+)([^`#;&'\n]*)", text, re.MULTILINE):
        options = {argument.names[0] for argument in getattr(tasks, name.replace("-", "_")).get_arguments(True)}
        assert set(re.findall(r" --([a-z-]+)", rest.partition(" -- ")[0])) <= options | {"help"}, f"fab {name}{rest}"


def test_the_example_workload_loads_and_shows_every_key(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", (REPO / "docs/workloads.md").read_text(), re.DOTALL)
    (tmp_path / "workload.yaml").write_text(example)
    assert definition.load(str(tmp_path)).timeout == 12 * 3600
    assert set(re.findall(r"^(\w+):", example, re.MULTILINE)) == definition._READERS.keys() - {"version"}
