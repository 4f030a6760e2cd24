"""A stack, its nodes and its money."""
