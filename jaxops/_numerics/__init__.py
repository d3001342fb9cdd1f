"""Arithmetic that kernels and rules share."""
