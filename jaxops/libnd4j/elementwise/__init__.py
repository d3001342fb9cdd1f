"""Rows that work element by element: arithmetic, special functions and activations."""
