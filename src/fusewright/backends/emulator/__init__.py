"""The emulator, which runs a GPU's kernels on the host and checks their accesses."""
