"""The emulator, which runs a GPU's kernels on the host and checks their accesses."""

# Only runtime/executable.py still uses these. They go when it calls `Device.backend`.
import functools

from fusewright.backends.emulator.backend import BACKEND

clear, tensor_map = functools.partial(BACKEND.clear, 0), functools.partial(BACKEND.tensor_map, 0)
launcher = functools.partial(BACKEND.launcher, device=0)
