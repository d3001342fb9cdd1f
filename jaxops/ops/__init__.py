"""The public ops, a module for each family: argument checks, declarations and documented functions."""
