"""Tangent rules, for the ops whose `_bp` rule JAX would transpose into slow code."""
