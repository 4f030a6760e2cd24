"""Uploaded files, and the folder that a workload runs in."""
