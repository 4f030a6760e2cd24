"""Run jobs under Slurm: submit and watch them from the login node, and supervise them in their allocations."""
