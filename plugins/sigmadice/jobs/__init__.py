"""Running many models on local workers or on Slurm, and storing their results."""
