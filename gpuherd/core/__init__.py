"""Plain data and the caller's machine: the spec, the inventory and `GPUHERD_HOME`."""
