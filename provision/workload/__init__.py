"""Read a workload from the caller's disk. Nothing here reaches a node."""
