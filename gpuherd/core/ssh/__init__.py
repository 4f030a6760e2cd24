"""Reach the agent on one node."""
