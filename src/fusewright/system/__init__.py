"""What the process needs of its machine: the disk cache, atomic writes, fork safety and the progress line."""
