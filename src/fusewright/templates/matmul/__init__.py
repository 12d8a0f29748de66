"""The matmul template, for GPUs and CPUs. Its operands' loads and its epilogue come from the graph."""
