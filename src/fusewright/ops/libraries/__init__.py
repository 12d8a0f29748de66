"""The caller's array library sets the meaning of a `fw.jit` function: its promotion, its scalars, its methods.

Each op that the user's code calls goes through `Library.call`, which converts the operands so that the op's own rules
give the library's result. The op's body then runs with no library, so ops are written against one set of rules.
"""

from fusewright.ops.libraries.base import ArrayApi
from fusewright.ops.libraries.numpy import CuPy, Jax, NumPy
from fusewright.ops.trace import Library

__all__ = ["Library", "library_for"]

#: By the adapter's name. The driver's arrays stand for NumPy arrays on a GPU.
_LIBRARIES: dict[str, type[ArrayApi]] = {"NumPy": NumPy, "driver": NumPy, "CuPy": CuPy, "JAX": Jax}


def library_for(adapter_name: str, array_type: type, had_grad: bool) -> Library:
    if adapter_name == "PyTorch":
        from fusewright.ops.libraries.torch import PyTorch  # PyTorch is optional

        return PyTorch(had_grad)
    return _LIBRARIES.get(adapter_name, ArrayApi)(array_type)
