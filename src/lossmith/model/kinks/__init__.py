"""Losses that have corners, such as absolute error."""
