"""Rows that work on images: convolutions, pools, patches and resizing."""
