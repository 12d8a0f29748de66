"""The traced array. It is mutable and has views, as in NumPy, while the graph under it is functional."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType, bool_
from fusewright.ir.errors import ArgumentError, ShapeError, TracingError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Copy, Input, Node, Reshape
from fusewright.ops import number
from fusewright.ops.trace import active_library, current, guards, refused, resuming, users_line

#: The ops that an array's methods call, by name. They all import this module, so the package fills the table in.
OPS: dict[str, Callable[..., Array]] = {}
#: NumPy's names for ops, where they are not the array API standard's. Its `arcsin` and the like are `asin`.
_UFUNC_NAMES = {
    "absolute": "abs",
    "power": "pow",
    "rint": "round",
    "reciprocal": "",  # which keeps integers, unlike ours
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
}
#: An array's own attributes. The real array would not get any other that the user's code sets.
_FIELDS = {"storage", "views", "is_scalar", "_trace", "_first_value", "_first_view"}
#: An array's `views` are the nodes that lead to it from its storage. Each has this in place of its first argument.
_ANY_BASE = Input((), (), bool_, -1)


@dataclasses.dataclass(eq=False)
class Storage:
    """What an array and its views share: the array's current value."""

    node: Node
    is_row_major: bool = False  # known only of arguments


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: OPS[name](self, *args, **kwargs)


def _operator(name: str) -> tuple[Callable[..., Array], ...]:
    """The plain, the reflected and the in-place form."""
    op = _forward(name)

    def plain(x: Any, y: Any) -> Any:
        library = active_library()
        return op(*library.autocast(name, (x, y))) if library else op(x, y)

    def in_place(x: Array, y: Any) -> Any:
        library = active_library()
        return op(x, y) if library and library.is_immutable(x) else OPS["update"](x, op(x, y))

    return plain, lambda x, y: plain(y, x), in_place


def _reduction(name: str) -> Callable[..., Any]:
    """A method whose arguments and defaults are those of the caller's library."""

    def method(self: Array, *args: Any, **kwargs: Any) -> Any:
        library = active_library()
        own = library.methods.get(name) if library else None
        return (own or OPS[name])(self, *args, **kwargs)

    return method


def _length(extent: Index) -> Any:
    """Code that runs on the real outside objects gets plain ints, which it may store anywhere."""
    trace = current()
    return trace.guards.value(extent) if trace.is_for_one_call and trace.is_users_code else number.wrap(extent)


class Array:
    """An array inside a `fw.jit` function or a `fw.Fusion`. It has a shape and a dtype, but no values yet."""

    is_scalar = False  # whether NumPy would give a scalar for it, and not a 0-d array

    def __init__(self, value: Node | Storage, views: tuple[Node, ...] = ()) -> None:
        self.storage = value if isinstance(value, Storage) else Storage(value)
        self.views = views
        self._trace = current()
        self._first_value = self.storage.node
        self._first_view: Node | None = None  # the views of that value, so that a long chain is applied only once

    @property
    def node(self) -> Node:
        trace = current()
        if self._trace is not trace and self._trace not in trace.ancestors:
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
            node = view.rebuilt((node, *view.args[1:]), view.shape, node.dtype)
        return node

    def viewed(self, node: Node) -> Array:
        """An array that shares this one's storage. `node` is a view of its present value, or a gather from it."""
        view = Array(self.storage, (*self.views, node.with_args((_ANY_BASE, *node.args[1:]))))
        view._first_view = node
        return view

    def require_true_view(self) -> None:
        """NumPy and PyTorch let a reshape copy, so only some reshapes are sure to share writes."""
        shape, dense = self.storage.node.shape, True
        for view in self.views:
            before, after = ([guards().resolve(n) for n in lengths if n != 1] for lengths in (shape, view.shape))
            if isinstance(view, Reshape) and before != after and not (dense and self.storage.is_row_major):
                raise TracingError(
                    "an array was written while a reshape of it was in use. That reshape may be a view or a "
                    "copy, depending on the memory layout. Write first and reshape afterwards, or copy it."
                )
            shape, dense = view.shape, dense and isinstance(view, Reshape)

    @property
    @resuming
    def extents(self) -> tuple[Index, ...]:
        return tuple(map(guards().resolve, self.views[-1].shape if self.views else self.storage.node.shape))

    @property
    @resuming
    def shape(self) -> tuple[int, ...]:
        """The lengths of the axes. Each behaves as an int, but may stand for every call's length."""
        return tuple(map(_length, self.extents))

    @property
    def dtype(self) -> DType:
        """In a `fw.jit` function it is the caller's library's own object, as it would be in the plain function."""
        dtype, library = self.storage.node.dtype, active_library()
        return dtype if library is None else library.dtype(dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, np.ndarray)` takes the same branch in a trace as outside one."""
        library = active_library()
        return library.class_of(self) if library and library.may_reveal_class(sys._getframe(1)) else Array

    @property
    def ndim(self) -> int:
        return len(self.views[-1].shape if self.views else self.storage.node.shape)

    @property
    @resuming
    def size(self) -> int:
        size, library = _length(ix.product(self.extents)), active_library()
        return size if library is None else library.size(self, size)  # type: ignore[no-any-return]

    @property
    @resuming
    def T(self) -> Array:
        if self.ndim != 2:
            raise ShapeError(f".T needs a matrix, got shape {described(self.extents)}. Use .mT or fw.permute_dims.")
        return self.mT

    @property
    def mT(self) -> Array:
        return OPS["matrix_transpose"](self)

    def __repr__(self) -> str:
        return f"Array({self.dtype}{list(self.views[-1].shape if self.views else self.storage.node.shape)})"

    def __str__(self) -> str:
        if active_library():
            raise refused(
                "an array's values are not known while a function is traced, so they cannot be turned into text. "
                "Return the array and format it outside; repr() gives its dtype and shape."
            )
        return repr(self)

    def __format__(self, _: str) -> str:
        return str(self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """The fusewright module, so that code written against the array API standard can be traced."""
        return sys.modules[__name__.partition(".")[0]]

    @resuming
    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentError("a 0-d array has no length.")
        return int(_length(self.extents[0]))

    def __iter__(self) -> Iterator[Array]:
        return iter([self[i] for i in range(len(self))])

    def _no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise refused(
            "an array's values are not known while a function or fusion is traced, so Python and "
            "other libraries cannot branch on them or read them. Use fw.where and the other fw functions, or return "
            "the value and branch outside."
        )

    __bool__ = __int__ = __float__ = __index__ = __round__ = __trunc__ = __array__ = item = tolist = _no_value

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise refused(
            f"np.{function.__name__} cannot take a traced array, whose values are not known yet. Use the fw functions "
            "instead, and fw.where in place of a branch on values."
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """NumPy's operators come here too, as in `real_array * traced`."""
        name = _UFUNC_NAMES.get(ufunc.__name__, ufunc.__name__.replace("arc", "a"))
        op = OPS.get(name)
        if op is None or method != "__call__" or options:
            given = f"np.{ufunc.__name__}" if method == "__call__" else f"np.{ufunc.__name__}.{method}"
            raise refused(
                f"{given}{f' with {min(options)}=' if options else ''} cannot take a traced array. Use the fw "
                "functions, and make an array that is to be written, as by +=, with fw.zeros or its like."
            )
        return op(*(x[()] if type(x) is np.ndarray and not x.ndim else x for x in operands))

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        """PyTorch's operators take this TypeError for NotImplemented, and so reach our reflected ones."""
        name = getattr(function, "__name__", str(function))
        if name.endswith("_") and not name.endswith("__"):  # or `real += traced` would silently become `real + traced`
            raise refused(
                "a traced array cannot be written into a tensor that was made while tracing, or that could not be "
                "traced. Make that tensor with fw.zeros or its like, or pass it as an argument."
            )
        raise TracingError(f"{users_line()}PyTorch's {name} cannot take a traced array. Use the fw functions instead.")

    def __hash__(self) -> int:
        """A tensor is hashed by its identity, as optimizers' dicts of parameters need."""
        library = self._trace.library
        if library is None or not library.hashes_arrays:
            raise TypeError("unhashable type: 'Array'")
        real = self._trace.original(self)
        return id(self if real is None else real)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            library = active_library()
            if library is None or hasattr(Array, name):
                raise AttributeError(f"'Array' object has no attribute {name!r}")
            return library.attribute(self, name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name not in _FIELDS and active_library():
                raise refused(f"a traced array's .{name} cannot be set. Set it outside the compiled function.")
            object.__setattr__(self, name, value)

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
    __matmul__, __rmatmul__, __imatmul__ = _operator("matmul")
    __lt__, __le__, __gt__, __ge__ = map(_forward, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")
    __neg__, __pos__, __abs__, __invert__ = map(_forward, ("negative", "positive", "abs", "bitwise_invert"))
    __getitem__, __setitem__ = _forward("getitem"), _forward("setitem")

    astype = _forward("astype")
    sum, prod, mean = map(_reduction, ("sum", "prod", "mean"))
    var, std, max, min = map(_reduction, ("var", "std", "max", "min"))
    all, any, argmax, argmin = map(_reduction, ("all", "any", "argmax", "argmin"))

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    def reshape(self, *shape: Any) -> Array:
        return OPS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    @resuming
    def copy(self) -> Array:
        return OPS["astype"](self, self.dtype) if active_library() else Array(self.node)

    def __copy__(self) -> Array:
        library = active_library()
        own = library.methods.get("__copy__") if library else None
        return own(self) if own else self.copy()

    def __deepcopy__(self, _: object) -> Array:
        return self.copy()


def as_array(value: Any) -> Array:
    if isinstance(value, Array):
        return value
    if number.is_number(value):
        return OPS["from_number"](value)
    captured: Array = current().capture(value)
    return captured


def with_identity(x: Array) -> Array:
    """The same value as a node of its own, whose gradient is kept apart from that of its other uses."""
    node = Copy((x.node,), x.extents, x.node.dtype, ("identity", next(current().counter)))
    twin = Array(Storage(node, x.storage.is_row_major and not x.views))
    twin.is_scalar = x.is_scalar
    return twin


def described(shape: Sequence[Index]) -> tuple[Index, ...]:
    """A shape as the user knows it, for messages."""
    return tuple(map(guards().shown, shape))


def normalize_axis(axis: Any, ndim: int) -> int:
    position = guards().fix(number.as_index(axis, "an axis"))
    if not ndim:
        raise ShapeError(f"axis {position} is out of range: a 0-d array has no axis.")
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
