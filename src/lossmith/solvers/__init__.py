"""Solvers. Each sees an objective and nothing else."""
