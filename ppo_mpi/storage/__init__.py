"""The run folder. Only rank 0 touches it."""
