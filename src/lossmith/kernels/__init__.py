"""Kernels: the loss of rows and its derivatives, generated from a likelihood."""
