"""Splits, scores, comparison, plots and reports."""
