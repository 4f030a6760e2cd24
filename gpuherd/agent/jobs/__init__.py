"""A job's folder, its results and its place in the queue."""
