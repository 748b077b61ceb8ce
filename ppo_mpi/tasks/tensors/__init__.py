"""Simulators that step all of their environments as tensors, by the interface of rsl_rl."""
