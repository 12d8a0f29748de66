"""One small adapter for each framework owns its pointers, allocation and streams; DLPack serves the rest.

DLPack alone is not enough: NumPy refuses bfloat16 and float8 through it, and PyTorch's export drops the
lazy negative bit, refuses parameters and skips the version counter. No framework is imported until one
of its arrays arrives.
"""

import importlib
import sys
from typing import Any

import numpy as np

from fusewright.runtime.adapters.base import Adapter, TensorView, layout_of

__all__ = ["KNOWN", "Adapter", "TensorView", "adapter_for", "has_dlpack", "layout_of"]

#: By exact type, for the types seen so far.
KNOWN: dict[type, Adapter] = {}

_ARRAY_TYPES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray", "jax": "Array"}


def has_dlpack(kind: type) -> bool:
    """Whether a type offers DLPack. NumPy's scalars do in recent releases, but they count as numbers here."""
    return hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic)


def adapter_for(value: Any) -> Adapter | None:
    """The adapter for an array, or None if the value is not an array."""
    kind = type(value)
    if kind not in KNOWN:
        if any("__class__" in vars(base) for base in kind.__mro__[:-1]):  # it only poses as an array
            return None
        bases = {name: getattr(sys.modules.get(name), base, ()) for name, base in _ARRAY_TYPES.items()}
        name = next((name for name in bases if isinstance(value, bases[name])), "dlpack" if has_dlpack(kind) else None)
        if name is None:
            return None
        KNOWN[kind] = importlib.import_module(f"{__name__}.{name}").adapter(kind)
    return KNOWN[kind]
