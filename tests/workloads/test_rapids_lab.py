"""rapids-lab on a real Dask cluster with pandas and NetworkX. Nothing here runs RAPIDS."""

import csv

import dask
import networkx as nx
import pandas as pd
import psutil
import pytest
from distributed import Security, rpc

from tests.workloads.labs_rig import imported, run_job

lab = imported("rapids-lab")
SHARED = {"JOB_SECRET": "the same on every node"}
# A repeated edge, a returned one, a loop, a dead end, a weight of zero, and names that spreadsheets mangle.
EDGES = "From;To;Weight\nZoë;007;1,5\nZoë;007;0,5\n007;Zoë;1\n007;=1+1;3\nNA;NA;1\nNA;Zoë;1\n-4;NA;0"
MERGED = [
    ("Zoë", "007", 2),
    ("007", "Zoë", 1),
    ("007", "=1+1", 3),
    ("NA", "NA", 1),
    ("NA", "Zoë", 1),
    ("-4", "NA", 0),
]


def test_two_nodes_share_a_file_that_only_the_first_has(tmp_path):
    (path := tmp_path / "my edges.csv").write_text(EDGES, "utf-8-sig", newline="\r\n")
    first, second = run_job("rapids-lab", tmp_path, {"EDGES": path}, {"EDGES": "absent"}, DAMPING=0.5, **SHARED)

    assert first.metrics["rows_by_node"] == {"node0": 3, "node1": 4}
    assert first.metrics["differs_from_reference"] == []
    for node in first, second:
        assert node.metrics["engine"] == {"dataframes": "pandas", "graphs": "networkx"}
        assert "Using pandas and networkx" in node.log and "ERROR" not in node.log

    table = pd.read_parquet(first.output / "vertices.parquet").set_index("vertex")
    graph = nx.DiGraph()
    graph.add_weighted_edges_from(MERGED)
    assert table["pagerank"].to_dict() == pytest.approx(nx.pagerank(graph, 0.5, tol=1e-12))
    assert table["pagerank"].is_monotonic_decreasing
    assert table["in_degree"].to_dict() == dict(graph.in_degree)
    assert table["out_weight"].to_dict() == dict(graph.out_degree(weight="weight"))
    assert table["mutual"].to_dict() == {"Zoë": 1, "007": 1, "=1+1": 0, "NA": 1, "-4": 0}
    rows = csv.DictReader((first.output / "vertices.csv").read_text("utf-8-sig").splitlines())
    assert {row["vertex"] for row in rows} == {"Zoë", "007", "'=1+1", "NA", "-4"}


@pytest.mark.heavy
def test_the_default_run_finds_the_hero_of_les_miserables(tmp_path):
    (node,) = run_job("rapids-lab", tmp_path)
    assert (node.metrics["top"][0]["vertex"], node.metrics["top"][0]["out_degree"]) == ("Valjean", 36)
    assert "Knuth" in node.log


@pytest.mark.heavy
@pytest.mark.parametrize("edges", [1, 50_000])
def test_three_nodes_equal_the_reference(tmp_path, edges):
    first, *_ = run_job("rapids-lab", tmp_path, {}, {}, {}, EDGES=f"random:{edges}", **SHARED)
    assert sum(first.metrics["rows_by_node"].values()) == edges
    assert first.metrics["differs_from_reference"] == []


@pytest.mark.heavy
def test_a_bad_file_fails_the_first_node_and_releases_the_other(tmp_path):
    (path := tmp_path / "edges.csv").write_text("1,2\n3\n4,5\n")
    first, _ = run_job("rapids-lab", tmp_path, {}, {}, statuses=[1, 0], EDGES=path, **SHARED)
    assert "line 2" in first.log


async def identity(address, security):
    async with rpc(address, connection_args=security.get_connection_args("client"), timeout=30) as server:
        return await server.identity()


@pytest.mark.heavy
def test_a_single_node_listens_on_loopback_alone_and_only_to_its_own_job(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    this = psutil.Process()
    before = set(this.net_connections())
    with lab.cluster.lead(lab.engine.Cpu()) as client:
        with dask.config.set(lab.credentials.dask_settings("another job's secret")):
            # It trusts the job's certificate, so only the job's side can refuse.
            stranger = Security(tls_ca_file=client.security.tls_ca_file)
        for address in client.scheduler.address, *lab.cluster.worker_names(client):
            assert client.sync(identity, address, client.security)["type"] in ("Scheduler", "Worker")
            with pytest.raises(OSError):
                client.sync(identity, address, stranger)
        workers = [child for child in this.children() if "dask" in child.cmdline()]
        opened = {each for process in (this, *workers) for each in process.net_connections()} - before
    assert {each.laddr.ip for each in opened if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert len(workers) == 1 and not workers[0].is_running()


@pytest.mark.parametrize("name", ["karate", "les-miserables"])
def test_the_reference_treats_undirected_edges_as_networkx_does(name):
    graph, original = lab.graph.bundled(name), lab.graph.BUNDLED[name][0]()
    table = lab.reference.compute(graph.arcs(), len(graph.names), 0.85).set_axis(graph.names)
    expected = nx.pagerank(nx.relabel_nodes(original, str), tol=1e-12, max_iter=1000)
    assert table["pagerank"].to_dict() == pytest.approx(expected)
    assert table["mutual"].to_dict() == {str(vertex): degree for vertex, degree in original.degree}


def test_a_matrix_keeps_its_lone_vertices_and_ranks_them_as_networkx_does(tmp_path):
    (path := tmp_path / "m.mtx").write_text("%%MatrixMarket matrix coordinate real general\n6 6 3\n5 1 2\n1 3 1\n5 3 1")
    graph, whole = lab.edge_list.read(path, lab.settings.Layout()), nx.empty_graph("123456", nx.DiGraph)
    whole.add_weighted_edges_from([("5", "1", 2), ("1", "3", 1), ("5", "3", 1)])
    out_weight = graph.edges.groupby("source")["weight"].sum().reindex(range(len(graph.names)), fill_value=0)
    scores = lab.analysis.with_lone_vertices(lab.engine.Cpu().pagerank(graph.edges, 0.85), out_weight, 0.85)
    assert scores.set_axis(graph.names).to_dict() == pytest.approx(nx.pagerank(whole, tol=1e-12))


def test_several_nodes_do_not_start_without_a_secret(monkeypatch):
    monkeypatch.delenv("JOB_SECRET", raising=False)
    with pytest.raises(SystemExit, match="the same JOB_SECRET"):
        lab.credentials.job_secret(nodes=2)


def test_an_undirected_loop_counts_once():
    graph = lab.graph.Graph.of([("a", "a", 1), ("a", "b", 2)], directed=False, origin="")
    assert graph.arcs().to_numpy().tolist() == [[0, 0, 1], [0, 1, 2], [1, 0, 2]]


@pytest.mark.parametrize(("column", "change"), [("pagerank", 1e-5), ("pagerank", float("nan")), ("mutual", 1)])
def test_one_wrong_value_differs_from_the_reference(column, change):
    expected = lab.reference.compute(lab.graph.bundled("karate").arcs(), 34, 0.85)
    actual = expected.copy()
    actual.loc[7, column] += change
    assert lab.reference.differing_columns(actual, expected) == [column]


def test_a_gpu_is_never_left_idle_without_a_word(monkeypatch):
    monkeypatch.setenv("GPUS_PER_NODE", "4")
    monkeypatch.setattr(lab.engine, "find_spec", lambda name: name != "cugraph")
    with pytest.raises(SystemExit, match="has a GPU but lacks cugraph"):
        lab.engine.choose_engine("")
    assert lab.engine.choose_engine("cpu").dataframes == "pandas"
    monkeypatch.setattr(lab.engine, "find_spec", lambda name: True)
    assert (lab.engine.choose_engine("").dataframes, lab.engine.choose_engine("").workers) == ("cudf", 4)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("DAMPING", "85", "DAMPING is '85'"),
        ("DAMPING", "nan", "DAMPING is 'nan'"),
        ("DIRECTED", "maybe", "auto, yes or no"),
        ("ENGINE", "gpu", "this node has no GPU"),
    ],
)
def test_a_bad_setting_names_its_remedy(monkeypatch, name, value, message):
    monkeypatch.setenv("GPUS_PER_NODE", "0")
    monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=message):
        lab.lab.main()


def test_a_path_that_was_set_and_not_sent_says_how_to_send_it(monkeypatch):
    monkeypatch.setenv("EDGES", "edges-on-my-laptop.csv")
    with pytest.raises(SystemExit, match="--input EDGES="):
        lab.lab.load(lab.settings.read_settings())
