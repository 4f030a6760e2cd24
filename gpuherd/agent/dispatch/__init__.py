"""Our own executor: a scheduler on the first node, and a worker on each. They live only while there is work."""
