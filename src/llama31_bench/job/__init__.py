"""A Slurm job: its experiments, their attempts, and the checks before them. `run.sub` drives it."""
