"""Fitting mixtures."""
