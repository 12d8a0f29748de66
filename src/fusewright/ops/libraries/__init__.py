"""The caller's array library sets the meaning of a `fw.jit` function: its promotion, its scalars, its methods.

Each op that the user's code calls goes through `Library.call`, which converts the operands so that the op's own rules
give the library's result. The op's body then runs with no library, so ops are written against one set of rules.
"""

import importlib

from fusewright.ops.trace import Library

__all__ = ["Library", "library_for"]

#: By the adapter's name: the module here, and its class.
_LIBRARIES = {
    "NumPy": ("numpy", "NumPy"),
    "driver": ("numpy", "NumPy"),  # these stand for NumPy arrays on a GPU
    "CuPy": ("numpy", "CuPy"),
    "JAX": ("numpy", "Jax"),
    "PyTorch": ("torch", "PyTorch"),
}


def library_for(adapter_name: str, array_type: type, had_grad: bool) -> Library:
    module, name = _LIBRARIES.get(adapter_name, ("base", "ArrayApi"))
    library: Library = getattr(importlib.import_module(f"{__name__}.{module}"), name)(array_type, had_grad)
    return library
