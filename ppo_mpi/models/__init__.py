"""Networks. `spec` and `mlp` need no torch, so the fused path starts without it."""
