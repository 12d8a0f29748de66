"""What every layer shares: dtypes, index algebra, guards, graph nodes, buffers, targets and errors."""
