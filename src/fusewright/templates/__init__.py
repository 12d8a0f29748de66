"""Kernels that no schedule describes: matmul and attention. Each template is Python that builds kernel IR."""
