"""Hypotheses: from a table and coefficients to predictors, and derivatives back again."""
