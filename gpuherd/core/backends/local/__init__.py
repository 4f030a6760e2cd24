"""Nodes that are OpenSSH servers on this machine."""
