"""What a saved file holds, in any format."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.explain.summary import Kernel
from fusewright.ir.dtypes import DType
from fusewright.ir.target import Target
from fusewright.runtime.executable import Executable


class Weight(NamedTuple):
    """An input whose values are in the file. `image` is the bytes that it spans, or None if nothing reads it."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    image: bytes | memoryview | None


class Build(NamedTuple):
    """A plan for one named target, such as a GPU architecture or a CPU level. The binaries are by source."""

    name: str
    target: Target
    kernels: tuple[Kernel, ...]
    executable: Executable
    binaries: Mapping[str, bytes]


class Entry(NamedTuple):
    """One traced call of a function. The weights are its last inputs, and `details` are what only Python needs."""

    name: str
    details: Mapping[str, Any]
    weights: Sequence[Weight]
    builds: Sequence[Build]
