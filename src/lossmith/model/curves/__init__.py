"""Fitting nonlinear curves."""
