"""Fitting under a ridge, a lasso or Firth's penalty."""
