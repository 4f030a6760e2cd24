"""rapids-lab reads an edge list as people really save it, or says what is wrong."""

import bz2
import gzip
import io
import lzma
import zipfile

import networkx as nx
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.workloads.labs_rig import imported

lab = imported("rapids-lab")
CLEAN = "source,target,weight\nZoë,NA,1.5\nNA,007,2\n007,Zoë,1234.5\n"
WEIGHTED = [("Zoë", "NA", 1.5), ("NA", "007", 2), ("007", "Zoë", 1234.5)]
FRAME = pd.DataFrame(WEIGHTED, columns=["source", "target", "weight"])
MATRIX = "%%MatrixMarket matrix coordinate pattern general\n"
NUMBERED = [("1", "2", 1), ("2", "3", 1), ("3", "1", 1)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("edges") / "edges"


def read(path, content, **layout):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    graph = lab.edge_list.read(path, lab.settings.Layout(**layout))
    return [
        (graph.names[source], graph.names[target], weight) for source, target, weight in graph.edges.itertuples(False)
    ]


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return content.getvalue()


def from_networkx():
    graph = nx.DiGraph()
    graph.add_weighted_edges_from(WEIGHTED, colour="dark red", seen=2)
    return "\n".join(nx.generate_edgelist(graph))


SAVED = {
    **{name: CLEAN.encode(name) for name in ("utf-8", "utf-8-sig")},
    **{module.__name__: module.compress(CLEAN.encode()) for module in (gzip, bz2, lzma)},
    "zip": zipped("data/edges.csv", "__MACOSX/._edges.csv", "README.txt"),
    "parquet": FRAME.to_parquet(),
    "pandas index": FRAME.to_csv(),
    "crlf, no final newline": CLEAN.replace("\n", "\r\n").strip(),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", "   "),
    "no header": CLEAN.partition("\n")[2],
    "decomposed accent": CLEAN.replace("ë", "e\u0308", 1),
    "german excel": "sep=;\nVon;Nach;Weight\nZoë;NA;1,5\n;;\nNA;007;2\n007;Zoë;1.234,5\n",
    "spaces and decimal commas": "Zoë NA 1,5\nNA 007 2\n007 Zoë 1234,5\n",
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "titles": f"My graph,,\nExported,2026\n\n{CLEAN}",
    "gephi": "Id,Weight,Target,Source,Label\n0,1.5,NA,Zoë,\n1,2,007,NA,x\n2,1234.5,Zoë,007,\n",
    "joined files": CLEAN.replace("NA,007", "\ufeffsource,target,weight\nNA,007"),
    "networkx": from_networkx(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_to_save_a_graph_reads_the_same(path, form):
    assert read(path, SAVED[form]) == WEIGHTED


@pytest.mark.parametrize(
    "text",
    [
        "# Directed graph, 3 nodes\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n3\t1\n",
        "% asym unweighted\n1 2 \n#9 9\n2\t3\n3 1\n",
        "%%MatrixMarket matrix coordinate pattern general\n% a note\n3 3 3\n1 2\n2 3\n3 1\n",
        "#source target\n1 2\n2 3\n3 1\n",
        "#\tsource\ttarget\n7\t1\t2\n8\t2\t3\n9\t3\t1\n",
        "#Flights from Oslo to Rome\n1 2\n2 3\n3 1\n",
        "from,to\n1,2\n# a note, with a comma\n2,3\n3,1\n",
        "citing,cited\n1,2\n2,3\n3,1\n",
        "Friends\n1,2\n2,3\n3,1\n",
        "src,dst,time\n1,2.0,1700000000\n2,3.0,1700000001\n3,1.0,1700000002\n",
        "1 2 {}\n2 3 {}\n3 1 {}\n",
    ],
)
def test_comments_headers_and_other_columns_are_no_edges(path, text):
    assert read(path, text) == NUMBERED


@pytest.mark.parametrize(
    ("text", "layout", "expected"),
    [
        ("#a,#b\n#b,#c\n", {}, [("#a", "#b", 1), ("#b", "#c", 1)]),
        ("from,to\n#a,b\n", {}, [("#a", "b", 1)]),
        (
            "New York,Los Angeles\nLos Angeles,San Diego",
            {},
            [("New York", "Los Angeles", 1), ("Los Angeles", "San Diego", 1)],
        ),
        ("Boss,Staff\nann,bob\n", {"header": True}, [("ann", "bob", 1)]),
        ("cy,dee\nann,bob\n", {"header": False}, [("cy", "dee", 1), ("ann", "bob", 1)]),
        (
            "day,payer,payee,sum\nMon,a,b,5\n",
            {"source": "Payer", "target": "payee", "weight": "4"},
            [("a", "b", 5)],
        ),
        ("1 2 1700000000\n", {"weight": "none"}, [("1", "2", 1)]),
        ("a knows b\n", {"target": "3"}, [("a", "b", 1)]),
        ("1;2;1.234\n", {"decimal": "comma"}, [("1", "2", 1234)]),
    ],
)
def test_names_stay_whole_and_settings_decide(path, text, layout, expected):
    assert read(path, text, **layout) == expected


def test_a_symmetric_matrix_is_undirected(path):
    path.write_text("%%MatrixMarket matrix coordinate real symmetric\n2 2 1\n2 1 1e-3\n")
    graph = lab.edge_list.read(path, lab.settings.Layout())
    assert graph.arcs().to_numpy().tolist() == [[0, 1, 0.001], [1, 0, 0.001]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no edges"),
        ("source,target\n", "no edges"),
        ("1\n2\n", "two columns"),
        ("Boss,Staff\nann,bob\nbob,cy\n", "Set HEADER to yes or no"),
        ("day,payer,payee,sum\nMon,a,b,5\n", "Set SOURCE and TARGET"),
        ("1;2;1.234\n", "line 1: the weight '1.234' has two readings"),
        ("# note\n1,2,5\n\n2,3,-1\n", "line 4: the weight '-1'"),
        ("1,2,5\n2,3,nan\n", "line 2: the weight 'nan'"),
        ("from,to\na,b\n,c\n", "line 3: .* lacks a source or a target"),
        ("from,to\na,b\nSmith, J,c\n", "line 3: .* Quote a name"),
        ('from,to\na,b\n"c,d\ne,f\n', "line 3 has a stray quote"),
        (zipped("[Content_Types].xml", "xl/workbook.xml"), "workbook"),
        (gzip.compress(CLEAN.encode())[:-12], "ended before"),
        (FRAME.to_parquet()[:-12], "Save it again"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not UTF-8 text"),
        (CLEAN.encode() + "Cat,José,1\n".encode("cp1252"), r"at b'Cat,Jos\\xe9', it is not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8 text"),
        ("1,2\n2,3\n".encode("utf-16-le"), "not UTF-8 text"),
        (f"{MATRIX}3 3 3\n1 2\n2 3\n", "declares 3 entries and holds 2"),
        (f"{MATRIX}2 3 1\n1 3\n", "needs a square matrix"),
        (f"{MATRIX}3 3 1\n0 2\n", "outside rows 1 to 3"),
        (f"{MATRIX}{10**12} {10**12} 1\n1 2\n", "the limit is 100,000,000"),
        ("#tag,1\n1,2\n" * 11, "11 lines, from line 1 on, may be edges or comments"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_doubtful_file_is_refused_with_its_line_and_remedy(path, content, message):
    with pytest.raises(SystemExit, match=message):
        read(path, content)


def test_a_column_that_is_absent_is_refused_with_those_that_are_there(path):
    with pytest.raises(SystemExit, match=r"no column 'cost'.*'weight'"):
        read(path, CLEAN, weight="cost")


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("1,2\n2,3\n3,NaN\n", "but not ['NaN']"),
        ("from,to\nAnn,Bob\nbob,Ann\n", "'Bob' and 'bob' count as two"),
    ],
)
def test_a_name_that_looks_like_a_slip_gets_a_warning(path, capsys, text, warning):
    read(path, text)
    assert warning in capsys.readouterr().out


NAMES = st.text("aé語 ,;|\t\"'#%{}1", min_size=1, max_size=6).filter(
    lambda name: name == name.strip() and not lab.table.COMMENT.match(name + ",")
)


@given(st.lists(st.tuples(NAMES, NAMES, st.floats(0, 1e30)), min_size=1, max_size=8), st.sampled_from(",\t"))
def test_whatever_pandas_writes_is_read_back(path, edges, separator):
    assert read(path, pd.DataFrame(edges, columns=FRAME.columns).to_csv(sep=separator, index=False)) == edges


@given(st.binary(max_size=30) | st.text('ab1., ;\t\n"#{}', max_size=30))
def test_any_file_gives_edges_or_a_message(path, content):
    try:
        assert read(path, content)
    except SystemExit as refusal:
        assert str(refusal).startswith("Cannot read the edge list edges: ")
