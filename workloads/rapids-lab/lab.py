"""Describe and rank the vertices of a graph over a Dask cluster, and check the result against a reference."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import analysis
import cluster
import edge_list
import pandas as pd
import reference
from distributed import wait
from engine import Engine, choose_engine
from graph import BUNDLED, Graph, bundled, generated
from settings import Settings, read_settings

OUTPUT = Path(os.environ.get("OUTPUT_DIR") or "outputs")


def load(settings: Settings) -> Graph:
    if settings.edges in BUNDLED:
        graph = bundled(settings.edges)
    elif count := re.fullmatch(r"random:([1-9]\d{0,8})", settings.edges):
        graph = generated(int(count[1]))
    elif os.path.isfile(settings.edges):
        graph = edge_list.read(Path(settings.edges), settings.layout)
    else:
        raise SystemExit(
            f"EDGES is {settings.edges!r}, which is no file on the node. "
            f"Send one with --input EDGES=edges.csv, or choose {', '.join(BUNDLED)} or random:1000000."
        )
    return graph if settings.layout.directed is None else replace(graph, directed=settings.layout.directed)


def save(table: pd.DataFrame) -> None:
    table.to_parquet(OUTPUT / "vertices.parquet", index=False)
    # A spreadsheet would run a name such as =1+1 as a formula, so the CSV marks it as text.
    names = table["vertex"].str.replace(r"^(?!-\d+$)(?=[=+\-@\t\r])", "'", regex=True)
    table.assign(vertex=names).to_csv(OUTPUT / "vertices.csv", index=False, encoding="utf-8-sig")


def run(settings: Settings, engine: Engine) -> dict[str, Any]:
    seconds: dict[str, float] = {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - start
        print(f"  {name}: {seconds[name]:.2f} s", flush=True)

    with cluster.lead(engine) as client:
        with stage("read"):
            graph = load(settings)
            arcs, vertices = graph.arcs(), len(graph.names)
        kind = "directed" if graph.directed else "undirected"
        print(f"{vertices:,} vertices and {len(graph.edges):,} {kind} edges: {graph.origin}", flush=True)
        with stage("dataframe"):
            frame, rows_by_node = cluster.spread(client, arcs)
            links = analysis.merge_repeats(frame.to_backend(engine.dataframes)).persist()
            wait(links)
            table = analysis.describe_vertices(links, vertices, engine)
        with stage("pagerank"):
            gathered = links.compute().reset_index(drop=True)
            scores = engine.pagerank(gathered, settings.damping)
            table.insert(0, "pagerank", analysis.with_lone_vertices(scores, table["out_weight"], settings.damping))
    with stage("reference"):
        differing = reference.differing_columns(table, reference.compute(arcs, vertices, settings.damping))

    table.insert(0, "vertex", graph.names)
    table = table.sort_values(["pagerank", "vertex"], ascending=[False, True])
    save(table)
    print(table.head(10).to_string(index=False, max_colwidth=40))
    return {
        "graph": {
            "origin": graph.origin,
            "vertices": vertices,
            "edges": len(graph.edges),
            "directed": graph.directed,
        },
        "rows_by_node": rows_by_node,
        "seconds": seconds,
        "top": table.head(10).to_dict("records"),
        "differs_from_reference": differing,
    }


def main() -> None:
    settings = read_settings()
    engine = choose_engine(settings.engine)
    print(f"Using {engine.dataframes} and {engine.graphs} on the {engine.name.upper()}.", flush=True)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    metrics: dict[str, Any] = {
        "version": 1,
        "engine": {"dataframes": engine.dataframes, "graphs": engine.graphs},
        "nodes": cluster.NODES,
    }
    if cluster.RANK == 0:
        metrics |= run(settings, engine)
    else:
        print("Working for node0, which has the results.", flush=True)
        cluster.serve(engine)
    (OUTPUT / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    if differing := metrics.get("differs_from_reference"):
        raise SystemExit(f"These columns differ from the reference: {', '.join(differing)}. Try ENGINE=cpu.")
    if cluster.RANK == 0:
        print("The results equal the reference. All vertices are among the outputs, in vertices.csv")


if __name__ == "__main__":
    main()
