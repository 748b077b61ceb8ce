"""Networks. `spec` and `graph` need no torch, so the fused path starts without it."""
