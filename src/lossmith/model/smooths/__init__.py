"""Fitting smooths and group effects."""
