"""Kernels that no schedule describes: matmul and attention."""
