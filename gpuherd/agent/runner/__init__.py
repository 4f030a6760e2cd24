"""Run a job, a command or a server."""
