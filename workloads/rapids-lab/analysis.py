"""The dataframe job. It is written once: Dask runs it on pandas or on cuDF, whichever holds the data."""

from typing import Any

import dask
import pandas as pd
from engine import Engine


def merge_repeats(arcs: Any) -> Any:
    """One link for each pair of vertices, with the sum of its weights."""
    return arcs.groupby(["source", "target"]).agg({"weight": "sum"}, split_out=arcs.npartitions).reset_index()


def describe_vertices(links: Any, vertices: int, engine: Engine) -> pd.DataFrame:
    """For each vertex: its links out and in, their weights, and how many of its links are returned."""
    pairs = links[["source", "target"]]
    returned = pairs.merge(pairs.rename(columns={"source": "target", "target": "source"}), on=["source", "target"])
    leaving, arriving, mutual = dask.compute(
        links.groupby("source").agg({"target": "count", "weight": "sum"}),
        links.groupby("target").agg({"source": "count", "weight": "sum"}),
        returned.groupby("source").agg({"target": "count"}),
    )
    columns = [
        engine.to_pandas(leaving).rename(columns={"target": "out_degree", "weight": "out_weight"}),
        engine.to_pandas(arriving).rename(columns={"source": "in_degree", "weight": "in_weight"}),
        engine.to_pandas(mutual).rename(columns={"target": "mutual"}),
    ]
    return pd.concat([each.reindex(range(vertices), fill_value=0) for each in columns], axis=1)


def with_lone_vertices(
    scores: "pd.Series[float]", out_weight: "pd.Series[float]", damping: float
) -> "pd.Series[float]":
    """PageRank for all vertices, from that of those with an edge, which are all that an edge list shows.

    A lone vertex is reached only by jumps, of which every vertex gets the same share. The others keep their
    proportions.
    """
    at_dead_ends = scores[out_weight[scores.index] == 0].sum()
    from_jumps = (1 - damping + damping * at_dead_ends) / len(scores)
    whole = scores.reindex(out_weight.index, fill_value=from_jumps)
    return whole.div(1 + from_jumps * (len(whole) - len(scores)))
