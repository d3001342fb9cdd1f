"""Rows of attention, recurrent networks and losses."""
