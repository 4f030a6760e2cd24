"""The AWS resources of a cluster."""
