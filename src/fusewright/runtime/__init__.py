"""Everything that touches the machine: arrays, drivers, compilers, the disk cache and launches."""
