"""Rows of linear algebra: products, solves, factorisations and matrix functions."""
