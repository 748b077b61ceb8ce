"""Fine-tune a causal language model: one more task for the one loop."""
