"""The lowering passes that only a CPU runs."""
