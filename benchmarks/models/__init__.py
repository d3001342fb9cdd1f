"""Models, each a loss of its `Layers`: `OURS` from jaxops, `PLAIN` as JAX is usually written, and `TUNED`."""
