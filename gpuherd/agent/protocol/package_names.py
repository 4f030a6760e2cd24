"""Python packages' names, as both the client and a node compare them."""

import re


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_in(line: str) -> str:
    """The package that a requirement line names."""
    return canonical(re.split(r"[^\w.-]", line)[0])
