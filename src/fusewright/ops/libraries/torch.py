"""PyTorch's rules: its promotion, its reductions' arguments and results, and `torch.no_grad()`."""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, ClassVar

import torch

from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import DETACHED, tag_of
from fusewright.ir.nodes import Copy, Node
from fusewright.ops import casts, creation, elementwise, indexing, number, reductions, views
from fusewright.ops.array import Array, Storage, with_identity
from fusewright.ops.libraries.base import WRITES, ArrayApi, Op, leaves, mapped
from fusewright.ops.trace import active_library, current, differentiated, refused

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def _method(body: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch takes NumPy's names for its arguments too."""

    def method(x: Array, *args: Any, **kwargs: Any) -> Any:
        return body(x, *args, **{_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()})

    return method


def _axes(dim: Any) -> Any:
    return None if isinstance(dim, tuple | list) and not dim else dim


def _sum_or_prod(op: Op, x: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dtype is None and x.node.dtype.kind != "f":
        dtype = dt.int64
    if dtype is None and (library := active_library()):
        (x,) = library.autocast(op.__name__, [x])
    return op(x, _axes(dim), dtype=dtype, keepdims=keepdim)


def _mean(x: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    return reductions.mean(x if dtype is None else casts.astype(x, dtype), _axes(dim), keepdims=keepdim)


def _var_or_std(
    op: Op, x: Array, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    return op(x, _axes(dim), correction=int(unbiased) if correction is None else correction, keepdims=keepdim)


def _max_or_min(name: str, x: Array, dim: Any = None, keepdim: bool = False) -> Any:
    """Along one axis, the values and their indices. The whole gradient goes to that index."""
    if isinstance(dim, Array | torch.Tensor):
        return getattr(elementwise, f"{name}imum")(x, dim)
    if dim is None or isinstance(dim, tuple | list):
        return getattr(reductions, name)(x, dim, keepdims=keepdim)
    values, indices = (getattr(reductions, op)(x, dim, keepdims=True) for op in (name, f"arg{name}"))
    if x.node.dtype.kind == "f" and torch.is_grad_enabled():
        with current().in_users_code(False):
            values, source, places = with_identity(values), x.copy(), indices.copy()
            differentiated([values], [source], lambda g: [_to_index(g, source, places, dim)])
    pair = (values, indices) if keepdim else (views.squeeze(part, dim).copy() for part in (values, indices))
    return getattr(torch.return_types, name)(tuple(pair))


def _to_index(g: Array, x: Array, indices: Array, dim: Any) -> Array:
    return elementwise.where(creation.iota(x.extents, int(dim) % x.ndim) == indices, g, 0)


def _amax_or_amin(op: Op, x: Array, dim: Any = (), keepdim: bool = False) -> Any:
    return op(x, _axes(dim), keepdims=keepdim)


def _all_or_any(op: Op, x: Array, dim: Any = None, keepdim: bool = False) -> Any:
    result = op(x, dim, keepdims=keepdim)
    return casts.astype(result, dt.uint8) if x.node.dtype is dt.uint8 else result


def _arg_extreme(op: Op, x: Array, dim: Any = None, keepdim: bool = False) -> Any:
    return op(x, dim, keepdims=keepdim)


def _detach(x: Array) -> Array:
    return x.viewed(Copy((x.node,), x.extents, x.node.dtype, DETACHED))


_METHODS: dict[str, Callable[..., Any]] = {
    **{op.__name__: functools.partial(_sum_or_prod, op) for op in (reductions.sum, reductions.prod)},
    **{op.__name__: functools.partial(_var_or_std, op) for op in (reductions.var, reductions.std)},
    **{op.__name__: functools.partial(_all_or_any, op) for op in (reductions.all, reductions.any)},
    **{op.__name__: functools.partial(_arg_extreme, op) for op in (reductions.argmax, reductions.argmin)},
    **{name: functools.partial(_max_or_min, name) for name in ("max", "min")},
    **{f"a{op.__name__}": functools.partial(_amax_or_amin, op) for op in (reductions.max, reductions.min)},
    "mean": _mean,
    "detach": _detach,
    "__copy__": _detach,  # a shallow copy of a tensor shares its memory
}


class _Size:
    """`x.size` is the number of elements, and `x.size(dim)` is PyTorch's method."""

    lengths: tuple[int, ...]

    def __call__(self, dim: int | None = None) -> Any:
        return self.lengths if dim is None else self.lengths[dim]


class _FixedSize(_Size, int):
    pass


class _SymbolicSize(_Size, number.Number):
    pass


@functools.lru_cache(maxsize=1024)
def _type_tests(code: CodeType) -> frozenset[int]:
    """The offsets of the instructions that call `isinstance`, match a class pattern or read `__class__`."""
    steps = list(dis.get_instructions(code))
    starts = {step.offset: (step.positions.lineno, step.positions.col_offset) for step in steps if step.positions}
    calls = {starts.get(step.offset) for step in steps if step.opname == "LOAD_GLOBAL" and step.argval == "isinstance"}
    calls = {start for start in calls if start and None not in start}
    return frozenset(
        step.offset
        for step in steps
        if (step.opname in ("CALL", "PRECALL") and starts.get(step.offset) in calls)
        or step.opname == "MATCH_CLASS"
        or (step.opname == "LOAD_ATTR" and step.argval == "__class__")
    )


def _autocast_dtype(device: str) -> Callable[[], torch.dtype | None]:
    """The getter runs on warm calls. PyTorch's private test is several times as fast as its public one."""
    may_be_on = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)
    return lambda: torch.get_autocast_dtype(device) if may_be_on() and torch.is_autocast_enabled(device) else None


_AUTOCAST_DTYPES = {device: _autocast_dtype(device) for device in ("cpu", "cuda")}
#: The operators and methods that autocast runs in float32. "reciprocal" is a Python number divided by a tensor.
_AUTOCAST_WIDENS = {"cpu": {"prod"}, "cuda": {"prod", "sum", "pow", "reciprocal"}}


class PyTorch(ArrayApi):
    """Grad mode counts relative to that at the call, so one plan serves calls with and without gradients."""

    methods: ClassVar = {name: _method(body) for name, body in _METHODS.items()}
    hashes_arrays = True

    def __init__(self, had_grad: bool) -> None:
        super().__init__(torch.Tensor)
        self._had_grad = had_grad  # the grad mode at the start of the trace
        self.recorded_writes: set[Storage] = set()

    def dtype(self, dtype: DType) -> Any:
        return getattr(torch, dtype.name, dtype)

    def may_reveal_class(self, asker: FrameType) -> bool:
        """PyTorch's C++ asks for `__class__` too, and would then read a traced array's memory as a tensor's."""
        return asker.f_lasti in _type_tests(asker.f_code)

    def attribute(self, x: Array, name: str) -> Any:
        if name == "_is_param":  # which `isinstance(x, nn.Parameter)` reads
            return isinstance(current().original(x), torch.nn.Parameter)
        return super().attribute(x, name)

    def size(self, x: Array, count: Any) -> Any:
        size = _SymbolicSize(count.term) if isinstance(count, number.Number) else _FixedSize(count)
        size.lengths = x.shape
        return size

    def autocast(self, op: str, operands: Sequence[Any]) -> Sequence[Any]:
        op = "reciprocal" if op == "divide" and number.is_number(operands[0]) else op
        if op != "matmul" and op not in _AUTOCAST_WIDENS[self.device]:
            return operands
        sizes = (2, 4) if op == "matmul" else (2,)  # in bytes, of the floats that it may convert
        dtypes: list[Any] = [x.dtype if isinstance(x, Array | torch.Tensor) else torch.bool for x in operands]
        is_converted = [dtype.is_floating_point and dtype.itemsize in sizes for dtype in dtypes]
        narrow = current().depends_on(_AUTOCAST_DTYPES[self.device]) if any(is_converted) else None
        if narrow is None:
            return operands
        dtype = narrow if op == "matmul" else torch.float32
        return [casts.astype(x, dtype) if is_one else x for x, is_one in zip(operands, is_converted, strict=True)]

    def default_float(self) -> DType:
        return dt.as_dtype(current().depends_on(torch.get_default_dtype))

    def common_dtype(self, operands: Sequence[Any]) -> DType:
        """A 0-d tensor, like a Python number, counts only if it is of a later kind than the other tensors."""
        numbers = [x for x in operands if number.is_number(x)]
        zero_dimensional = [x for x in operands if isinstance(x, Array) and not x.ndim]
        others = [x for x in operands if isinstance(x, DType) or (isinstance(x, Array) and x.ndim)]
        dtype = None
        groups: list[list[Any]] = [others, zero_dimensional, numbers]
        for group in (group for group in groups if group):
            own = casts.result_type(*group)
            if dtype is None or casts.KIND_ORDER[own.kind] > casts.KIND_ORDER[dtype.kind]:
                dtype = self.default_float() if group is numbers and own.kind == "f" else own
        return dtype or dt.bool_

    def records_gradients(self) -> bool:
        return bool(torch.is_grad_enabled()) or not self._had_grad

    @contextlib.contextmanager
    def recording_gradients(self) -> Iterator[None]:
        before, self._had_grad = self._had_grad, True
        try:
            with torch.enable_grad():
                yield
        finally:
            self._had_grad = before

    def gives_view(self, index: Array) -> bool:
        return index.dtype is not dt.uint8

    def run(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = op.__name__
        if torch.is_grad_enabled() and not self._had_grad:
            raise refused("gradients are turned on inside a call that has them off. Turn them on around the call.")
        if name in ("getitem", "setitem"):
            _require_plain_index(args[1])
        is_recorded = self.records_gradients()
        if name in WRITES and args and isinstance(args[0], Array):
            return self._write(op, args, kwargs) if is_recorded else _write_without_history(op, args, kwargs)
        result = op(*args, **kwargs)
        if is_recorded:
            return result
        given = {x.storage for x in leaves(args) if isinstance(x, Array)}
        return mapped(lambda x: _detach(x) if x.storage in given else _detach(x).copy(), result)

    def _write(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if any(tag_of(view) == DETACHED for view in args[0].views):
            raise refused("a detached view is written while gradients are on. Write it under torch.no_grad().")
        self.recorded_writes.add(args[0].storage)
        return op(*args, **kwargs)


def _write_without_history(op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The tensor keeps its place in autograd's graph, so its gradient passes to the value that it had before."""
    target, position = args[0], WRITES[op.__name__]
    old: Node = target.storage.node
    value = args[position] if op is indexing.update else creation.asarray(args[position], dtype=target.dtype)
    args[position] = with_identity(value)  # so that no other value shares the new node, and its derivative
    result = op(*args, **kwargs)
    differentiated([Array(target.storage.node)], [Array(old)], lambda g: [g])
    return result


def _require_plain_index(key: Any) -> None:
    if isinstance(key, list) and any(isinstance(item, tuple | list | slice | Array) for item in key):
        raise refused("PyTorch takes a list of sequences for a tuple of indices. Index with a tuple, or with a tensor.")
    if any(isinstance(item, Array) and item.dtype is dt.uint8 for item in leaves(key)):
        raise refused("PyTorch takes a uint8 index for a mask. Convert it to int64, or compare it with 0 for a mask.")
