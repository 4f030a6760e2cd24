"""Scripts that were written for Slurm: start one, signal its tasks, and stand in for the commands that it calls."""
