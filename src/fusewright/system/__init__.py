"""What the process needs of its machine: caches, atomic writes, addresses, fork safety and the progress line."""
