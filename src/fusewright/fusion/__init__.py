"""Which nodes are materialised, which share a kernel, and which buffer each one has."""
