"""Splits ATen graphs: into a forward and a backward pass, and each pass into our regions and PyTorch's ops."""
