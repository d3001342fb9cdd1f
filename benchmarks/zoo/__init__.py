"""Models of other libraries, whose code knows nothing of jaxops, before and after `jaxops.optimize`."""
