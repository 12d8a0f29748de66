"""The traced array. It is mutable and has views, as in NumPy; the graph under it is neither."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from fusewright import ops
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError, ShapeError, TracingError
from fusewright.ir.graph import Node
from fusewright.ir.index import Index
from fusewright.ops import number
from fusewright.ops.trace import current, guards, resuming, users_line


class View(NamedTuple):
    op: str
    shape: tuple[Index, ...]
    attr: Hashable = None


@dataclasses.dataclass(eq=False)
class Storage:
    """What an array and its views share: the value that it holds now."""

    node: Node
    is_row_major: bool = False  # known only of arguments


def _forward(module: str, name: str, swap: bool = False) -> Callable[..., Any]:
    """A method that calls an op. The op is looked up late, since every op imports this module."""

    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        op = getattr(getattr(ops, module), name)
        return op(*args, self) if swap else op(self, *args, **kwargs)

    return method


def _operator(name: str, module: str = "elementwise") -> tuple[Callable[..., Any], ...]:
    """The plain, the reflected and the in-place form."""
    plain = _forward(module, name)
    return plain, _forward(module, name, swap=True), lambda x, y: ops.indexing.update(x, plain(x, y))


class Array:
    """An array inside a `fw.jit` function or a `fw.Fusion`. It has a shape and a dtype, but no values yet."""

    __array_ufunc__ = None  # makes `real_array * traced` reach our reflected operators

    def __init__(self, value: Node | Storage, views: tuple[View, ...] = ()) -> None:
        self.storage = value if isinstance(value, Storage) else Storage(value)
        self.views = views
        self._trace = current()
        self._first_value = self.storage.node
        self._first_view: Node | None = None  # of that value; a long chain of views is not applied again and again

    @property
    def node(self) -> Node:
        if self._trace is not current():
            raise TracingError(
                "an array left over from an earlier trace, or of another fusion, was used. Pass it as an argument."
            )
        if self.storage.node is not self._first_value:
            self.require_true_view()
            return self.view_of(self.storage.node)
        self._first_view = self._first_view or self.view_of(self._first_value)
        return self._first_view

    def view_of(self, node: Node) -> Node:
        for view in self.views:
            node = Node(view.op, (node,), view.shape, node.dtype, view.attr)
        return node

    def viewed(self, op: str, shape: Sequence[Index], attr: Hashable = None) -> Array:
        view = Array(self.storage, (*self.views, View(op, tuple(shape), attr)))
        view._first_view = Node(op, (self.node,), shape, self.dtype, attr)
        return view

    def require_true_view(self) -> None:
        """NumPy and PyTorch let a reshape copy, so only some reshapes are sure to share writes."""
        shape, dense = self.storage.node.shape, True
        for view in self.views:
            before, after = ([guards().resolve(n) for n in lengths if n != 1] for lengths in (shape, view.shape))
            if view.op == "reshape" and before != after and not (dense and self.storage.is_row_major):
                raise TracingError(
                    "an array was written while a reshape of it was in use. That reshape may be a view or a "
                    "copy, depending on the memory layout. Write first and reshape afterwards, or copy it."
                )
            shape, dense = view.shape, dense and view.op == "reshape"

    @property
    @resuming
    def extents(self) -> tuple[Index, ...]:
        return tuple(map(guards().resolve, self.views[-1].shape if self.views else self.storage.node.shape))

    @property
    @resuming
    def shape(self) -> tuple[int, ...]:
        """The lengths of the axes. Each behaves as an int, but may stand for every call's length."""
        return tuple(map(number.wrap, self.extents))

    @property
    def dtype(self) -> DType:
        return self.storage.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    @resuming
    def size(self) -> int:
        size: int = number.wrap(ix.product(self.extents))
        return size

    @property
    @resuming
    def T(self) -> Array:
        if self.ndim != 2:
            raise ShapeError(f".T needs a matrix, got shape {described(self.extents)}. Use .mT or fw.permute_dims.")
        return self.mT

    @property
    def mT(self) -> Array:
        return ops.views.matrix_transpose(self)

    def __repr__(self) -> str:
        return f"Array({self.dtype}{list(self.views[-1].shape if self.views else self.storage.node.shape)})"

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """The fusewright module, so that code written against the array API standard can be traced."""
        return sys.modules[__name__.partition(".")[0]]

    @resuming
    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentError("a 0-d array has no length.")
        return guards().fix(self.extents[0])

    def __iter__(self) -> Iterator[Array]:
        return iter([self[i] for i in range(len(self))])

    def _no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise TracingError(
            f"{users_line()}an array's values are not known while a function or fusion is traced, so Python and "
            "other libraries cannot branch on them or read them. Use fw.where and the other fw functions, or return "
            "the value and branch outside."
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = __array_function__ = item = tolist = _no_value

    __add__, __radd__, __iadd__ = _operator("add")
    __sub__, __rsub__, __isub__ = _operator("subtract")
    __mul__, __rmul__, __imul__ = _operator("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator("floor_divide")
    __mod__, __rmod__, __imod__ = _operator("remainder")
    __pow__, __rpow__, __ipow__ = _operator("pow")
    __and__, __rand__, __iand__ = _operator("bitwise_and")
    __or__, __ror__, __ior__ = _operator("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operator("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operator("bitwise_right_shift")
    __matmul__, __rmatmul__, __imatmul__ = _operator("matmul", "products")
    __lt__, __le__ = _forward("elementwise", "less"), _forward("elementwise", "less_equal")
    __gt__, __ge__ = _forward("elementwise", "greater"), _forward("elementwise", "greater_equal")
    __eq__, __ne__ = _forward("elementwise", "equal"), _forward("elementwise", "not_equal")
    __neg__, __pos__ = _forward("elementwise", "negative"), _forward("elementwise", "positive")
    __abs__, __invert__ = _forward("elementwise", "abs"), _forward("elementwise", "bitwise_invert")
    __getitem__, __setitem__ = _forward("indexing", "getitem"), _forward("indexing", "setitem")
    __hash__ = None  # type: ignore[assignment]

    astype = _forward("casts", "astype")
    sum, prod, mean = (_forward("reductions", name) for name in ("sum", "prod", "mean"))
    var, std, max, min = (_forward("reductions", name) for name in ("var", "std", "max", "min"))
    all, any, argmax, argmin = (_forward("reductions", name) for name in ("all", "any", "argmax", "argmin"))

    def reshape(self, *shape: Any) -> Array:
        return ops.views.reshape(self, shape[0] if len(shape) == 1 else shape)

    @resuming
    def copy(self) -> Array:
        return Array(self.node)


def as_array(value: Any) -> Array:
    if isinstance(value, Array):
        return value
    if number.is_number(value):
        return ops.casts.convert(value, ops.casts.result_type(value))
    captured: Array = current().capture(value)
    return captured


def described(shape: Sequence[Index]) -> tuple[Index, ...]:
    """A shape as the user knows it, for messages."""
    return tuple(map(guards().shown, shape))


def normalize_axis(axis: Any, ndim: int) -> int:
    position = guards().fix(number.as_index(axis, "an axis"))
    if not -ndim <= position < ndim:
        raise ShapeError(f"axis {position} is out of range for {ndim} dimensions; it must be in [{-ndim}, {ndim}).")
    return position % ndim


def normalize_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """None means every axis."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple(normalize_axis(axis, ndim) for axis in (axes if isinstance(axes, tuple | list) else (axes,)))
    if len(set(found)) < len(found):
        raise ShapeError(f"axes {found} name an axis twice; each may appear once.")
    return found
