"""Linux on a node: files, processes, GPUs and HTTP."""
