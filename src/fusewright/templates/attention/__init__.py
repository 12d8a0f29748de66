"""The attention template, for GPUs and CPUs. What it does to each score comes from the `AttentionSpec`."""
