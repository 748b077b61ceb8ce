"""Compiled kernels for two MLPs on a CPU. Importing the backend does not import torch."""
