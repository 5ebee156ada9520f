"""Hypotheses that learn their own shape: networks and boosted trees."""
