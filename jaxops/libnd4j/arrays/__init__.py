"""Rows that move elements about: tiling, reshaping, slicing and indexing."""
