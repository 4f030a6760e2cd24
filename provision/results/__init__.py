"""Bring results to runs/, from the nodes or the store."""
