"""Real models on jaxops. Each file runs on its own."""
