"""Differentiable ops in pure JAX, a gradient checker and a scalable t-SNE."""
