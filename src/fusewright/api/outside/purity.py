"""Which values are constants, and which library functions depend on their arguments alone and change nothing else.

These lists need not be complete: a function that calls anything else is still right, but is traced on every call.
"""

import builtins
import dis
import enum
import functools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import Deferred, FusewrightError
from fusewright.ops.trace import is_library
from fusewright.runtime.adapters import adapter_for

_CONSTANTS = (type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range)
_PURE_PACKAGES = {
    *("abc", "bisect", "builtins", "cmath", "collections", "contextlib", "enum", "fractions", "functools", "heapq"),
    *("itertools", "math", "numbers", "operator", "re", "statistics", "string", "types", "typing"),
    *("numpy", "ml_dtypes", "scipy", "cupy", "cupyx", "jax", "jaxlib", "array_api_strict"),
}
_IMPURE_MODULES = {"random", "io", "stats", "datasets", "cuda", "debug", "debugging", "config", "profiler", "callback"}
_IMPURE_MODULES |= {"datasource", "npyio_impl", "ctypeslib"}
_IMPURE_NAMES = {
    *("breakpoint", "compile", "dir", "eval", "exec", "globals", "id", "input", "open", "print", "__import__"),
    *("chdir", "redirect_stdout", "redirect_stderr", "total_ordering", "namedtuple"),
    *("genfromtxt", "fromfile", "fromregex", "memmap", "datetime64", "seterr", "geterr", "setbufsize", "getbufsize"),
}
_IMPURE_PREFIXES = ("load", "save", "open_", "read_", "write_", "set_", "get_")
#: The classes of libraries' functions. Their other callable objects, such as polynomials, have state.
_FUNCTION_CLASSES = {"_ArrayFunctionDispatcher", "ufunc", "PjitFunction", "custom_jvp"}
_PURE_TORCH = {"Size", "Tensor", "TensorBase", "device", "dtype", "finfo", "iinfo", "is_tensor", "no_grad"}
_PURE_TORCH |= {"inference_mode", "_get_tracing_state", "_log_api_usage_once"}  # nn.Module calls the last two
#: The methods of real arrays that draw random numbers or write files. No proxy sees an array that the function made.
IMPURE_METHODS = frozenset(
    {"bernoulli", "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "multinomial", "normal_"}
    | {"random_", "uniform_", "tofile", "dump"}
)


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that the code may use, with the strings that `getattr` could take."""
    texts = (text for inner in codes(code) for text in (*inner.co_names, *inner.co_consts))
    return frozenset(text for text in texts if isinstance(text, str) and text.isidentifier())


def module_of(value: Any) -> str:
    """A function's own `__module__` may have been copied from one that it wraps."""
    if type(value) is types.FunctionType:
        return str(value.__globals__.get("__name__"))
    return str(getattr(value, "__module__", None) or type(value).__module__)


def is_ours(value: Any) -> bool:
    """Whether it is fusewright's own function, class or callable object."""
    value = value.__func__ if type(value) is types.MethodType else value
    owner = value if type(value) is types.FunctionType or issubclass(type(value), type) else type(value)
    return module_of(owner).partition(".")[0] == "fusewright"


def is_real_array(value: Any) -> bool:
    try:
        return (
            adapter_for(value) is not None and dt.dtype_name(getattr(value, "dtype", dt.bool_)) in dt.DTYPES | dt.CODES
        )
    except FusewrightError as error:
        return isinstance(error, Deferred)


def is_constant(value: Any) -> bool:
    """Whether it cannot change, and holds nothing that can."""
    kind = type(value)
    if kind in _CONSTANTS or kind is object or (issubclass(kind, np.generic) and kind is not np.void):
        return True
    if kind is slice:
        return all(map(is_constant, (value.start, value.stop, value.step)))
    if issubclass(kind, enum.Enum):
        return is_inert(kind)
    is_torch_value = kind.__module__ == "torch" and kind.__name__ in ("Size", "device", "dtype")
    return is_torch_value or issubclass(kind, np.dtype | dt.DType)


def is_pure(value: Any) -> bool:
    """Whether it may be called as it is. Other Python functions are traced through."""
    kind = type(value)
    if is_ours(value):
        return kind is types.FunctionType or issubclass(kind, type)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType, operator.attrgetter, operator.itemgetter):
        return True
    if kind is np.ufunc:
        return any("O" not in signature for signature in value.types)  # or it calls Python
    if kind.__module__ in ("typing", "numpy.lib._index_tricks_impl") or kind in (types.UnionType, types.GenericAlias):
        return True
    if kind is types.BuiltinFunctionType and not issubclass(type(value.__self__), types.NoneType | types.ModuleType):
        is_pytorchs_function = module_of(value).startswith("torch")  # pybind11 binds functions to a capsule
        return _is_pure_in_torch(value) if is_pytorchs_function else value.__self__ is object
    if kind is types.FunctionType and value.__closure__:
        return False
    is_function = kind in (types.FunctionType, types.BuiltinFunctionType) or issubclass(kind, type)
    if not is_function and not (kind.__name__ in _FUNCTION_CLASSES and _module_parts(kind)[0] in _PURE_PACKAGES):
        return False
    package = _module_parts(value)[0]
    if package == "torch":
        return _is_pure_in_torch(value)
    return (package in _PURE_PACKAGES and not is_impure(value)) or is_inert(value)


def _module_parts(value: Any) -> list[str]:
    return [part.strip("_") for part in module_of(value).split(".")]


def is_impure(value: Any) -> bool:
    """Whether it is an impure function, such as `np.loadtxt`, in a package that is otherwise pure.

    The sandbox must not trace into it, since the helpers that it calls would be taken for pure.
    """
    (package, *inner), name = _module_parts(value), str(getattr(value, "__name__", ""))
    is_listed = name in _IMPURE_NAMES or name.startswith(_IMPURE_PREFIXES) or not _IMPURE_MODULES.isdisjoint(inner)
    return package in _PURE_PACKAGES and is_listed


def is_torch_operator(value: Any) -> bool:
    return str(getattr(value, "__qualname__", "")).startswith("_VariableFunctions")


def _is_pure_in_torch(value: Any) -> bool:
    torch, name = sys.modules["torch"], getattr(value, "__name__", "")
    if not is_torch_operator(value) or name == "from_file":
        return name in _PURE_TORCH
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return not any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def is_inert(kind: Any) -> bool:
    """Whether it is a container, enum or exception class whose instances can be used with no proxy.

    That is so if the user's part of it holds no data, and its methods read nothing from outside.
    """
    if not issubclass(type(kind), type) or not issubclass(kind, tuple | list | dict | enum.Enum | BaseException):
        return False
    if issubclass(kind, tuple | list | dict) and kind.__dictoffset__:  # its instances may have attributes
        return False
    if issubclass(kind, enum.Enum):
        fields = (field for member in kind for name, field in vars(member).items() if name != "__objclass__")
        if not all(is_constant(leaf) for field in fields for leaf in (field if type(field) is tuple else [field])):
            return False
    members = (item for base in kind.__mro__ if not is_library(base.__module__) for item in vars(base).items())
    return all(_is_inert_member(name, member, kind) for name, member in members)


def _is_inert_member(name: str, member: Any, kind: type) -> bool:
    function = member.fget if type(member) is property else getattr(member, "__func__", member)
    if type(function) is not types.FunctionType:
        is_field = type(member) is kind or type(member).__module__ in ("collections", "_collections", "enum")
        return is_field or name.startswith("_")
    if module_of(function) not in sys.modules or is_library(module_of(function)):  # the class's factory made it
        return True
    steps = (step for code in codes(function.__code__) for step in dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "IMPORT_NAME")}
    values = [function.__globals__.get(name, getattr(builtins, name, None)) for name in names]
    modules = (kind, sys.modules["fusewright"], sys.modules["math"])
    is_closed = set(function.__code__.co_freevars) <= {"__class__"}
    return is_closed and all(any(x is known for known in modules) or _is_pure_builtin(x) for x in values)


def _is_pure_builtin(value: Any) -> bool:
    name = getattr(value, "__name__", "")
    return getattr(builtins, name, None) is value is not None and name not in _IMPURE_NAMES
