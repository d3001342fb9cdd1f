"""The public ops, a module for each family. An op checks its call, and hands the arrays to a kernel and its rule."""
