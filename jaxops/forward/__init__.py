"""Pure kernels, a module for each family. They take checked arrays and normalised static options."""
