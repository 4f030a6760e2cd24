"""JupyterLab and TensorBoard, through real tunnels, in a real browser."""

import signal
import subprocess
import urllib.error
import urllib.request

import pytest

from tests.browser import browser_page
from tests.neighbour import listening
from tests.rig import UV_CACHE, mentioning, until

pytestmark = pytest.mark.heavy
NOTEBOOK = """{"nbformat": 4, "nbformat_minor": 4, "cells": [],
"metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}}}"""
EVENTS = """
import os
from tensorboard.summary import Writer
writer = Writer(os.environ["OUTPUT_DIR"])
for step in range(5):
    writer.add_scalar("planted_curve", step, step)
writer.close()
"""


def open_tunnel(project, *words):
    client = project.spawn("fab", *words, stderr=subprocess.PIPE)
    address = client.stdout.readline().strip()
    assert address.startswith("http://127.0.0.1:"), client.stderr.read()
    return client, address


def status_of(address):
    try:
        return urllib.request.urlopen(address, timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def run_cell(page, code, expected):
    page.locator(".jp-Notebook .jp-Cell .cm-content").last.click()
    page.keyboard.press("End")  # After a reload the last cell that is drawn may have code in it.
    page.keyboard.insert_text(code)
    page.keyboard.press("Shift+Enter")
    page.locator(".jp-OutputArea-output", has_text=expected).wait_for()


def test_a_notebook_runs_in_the_workloads_environment_outlives_the_link_and_comes_home(lab, hosts):
    host = hosts.sshd("lab", variables={"UV_CACHE_DIR": UV_CACHE})
    relay = hosts.relay(host)
    project = lab(host.entry("lab", port=relay.port))
    files = {"requirements.txt": "six==1.15.0", "a.ipynb": NOTEBOOK, ".env": "A=b"}
    folder = project.workload("study", "vars: {WORD: hello}", files)
    client, address = open_tunnel(project, "jupyter", "--workload", folder)
    base, _, token = address.partition("/lab?token=")
    assert status_of(f"{base}/api/contents") == 403
    assert not any(token in line for line in mentioning(token).values())

    with browser_page() as page:
        page.goto(address)
        page.locator(".jp-DirListing-item", has_text="requirements.txt").wait_for()
        page.goto(f"{base}/lab/tree/study/a.ipynb?token={token}")
        page.get_by_text("| Idle").wait_for()
        run_cell(page, "import os, six; kept = 6 * 7; print(os.environ['WORD'], six.__version__)", "hello 1.15.0")
        assert any(host.home.glob(".gpuherd/*/*/tools/*/runtime/kernel-*-ipc-*")), "the kernel has private sockets"
        page.keyboard.press("Control+s")
        until(lambda: any("kept" in path.read_text() for path in host.home.glob(".gpuherd/*/*/workspace/*/a.ipynb")))
        until(lambda: "kept" in (folder / "a.ipynb").read_text())
        relay.cut()
        assert any("tunnel is back" in line for line in client.stderr)
        page.reload()
        page.get_by_text("| Idle").wait_for()
        run_cell(page, "\nprint('still', kept)", "still 42")
        (folder / "added.py").write_text("WORDS = 'from home'")
        until(lambda: any(host.home.glob(".gpuherd/*/*/workspace/study/added.py")))
        run_cell(page, "\nimport added; print(added.WORDS)", "from home")

    client.send_signal(signal.SIGINT)
    assert "Notebooks: runs/" in client.communicate()[1]
    (notebook,) = project.folder.glob("runs/workspace-*/node0/workspace/study/a.ipynb")
    assert "hello 1.15.0" in notebook.read_text()
    assert any(host.home.glob(".gpuherd/*/*/workspace/study/.env")) and not notebook.with_name(".env").exists()
    project.fab("jupyter", "--stop")
    assert mentioning(token) == {}


def test_jupyter_with_no_workload_sees_the_nodes_own_packages(cluster):
    client, address = open_tunnel(cluster, "jupyter", "--node", "node1")
    try:
        with browser_page() as page:
            page.goto(address)
            page.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
            page.get_by_text("| Idle").wait_for()
            run_cell(page, "import moto; print('found', moto.__name__)", "found moto")
    finally:
        client.kill()
        cluster.fab("jupyter", "--stop")
    until(lambda: status_of(address) is None)


def test_tensorboard_shows_a_jobs_curve(project):
    project.up(backend="local")
    project.fab("deploy", project.workload("w", "run: python events.py", {"events.py": EVENTS}))
    client, address = open_tunnel(project, "tensorboard")
    try:
        until(lambda: b"planted_curve" in urllib.request.urlopen(f"{address}data/plugin/scalars/tags").read())
        base, token, _ = address.rsplit("/", 2)
        assert status_of(f"{base}/data/plugin/scalars/tags") == 404
        assert not any(token in line for line in mentioning(token).values())
        assert len(listening(mentioning(token))) == 1, "there is no data server beside it"
        with browser_page() as page:
            page.goto(address)
            page.get_by_text("planted_curve").first.wait_for()
            assert page.get_by_text(project.last_run().name).first.is_visible()
    finally:
        client.kill()
