"""Generation, fine-tuning and post-training of SmolLM2. The manual is `docs/language-model.md`."""
