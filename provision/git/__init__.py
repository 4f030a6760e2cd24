"""What git knows of a folder on the caller's machine: its commit, and what it ignores."""
