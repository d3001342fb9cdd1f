"""Rows that work along axes: reductions, scans, statistics and normalisation."""
