"""Rows that work on edges and pairs of points: message passing, distances and the Barnes-Hut ops."""
