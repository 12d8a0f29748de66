"""How a call's operands are converted. A library with no rules of its own here gets the array API standard's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ops import casts, number
from fusewright.ops.array import Array, as_array
from fusewright.ops.indexing import ScalarIndex
from fusewright.ops.pointwise import FLOATING, LOGICAL
from fusewright.ops.trace import Library, current

Op = Callable[..., Any]

#: These write their first argument. Each is given with the position of the value that it writes.
WRITES = {"setitem": 2, "update": 1, "put": 2}
#: The arguments that promote to one dtype, by position or name, of the ops that are not declared as pointwise.
_PROMOTED: dict[str, tuple[int | str, ...]] = {
    "where": (1, 2),
    "pow": (0, 1),
    "nextafter": (0, 1),
    "clip": (0, 1, 2, "min", "max"),
    "matmul": (0, 1),
    "searchsorted": (0, 1),
    "linear_recurrence": (0, 1),
    "concat": (0,),
    "stack": (0,),
}
#: The arguments from which these ops take a dtype if they are given none.
_CREATED: dict[str, tuple[int | str, ...]] = {
    "asarray": (0,),
    "full": (1, "fill_value"),
    "arange": (0, 1, 2, "stop", "step"),
    "zeros": (),
    "ones": (),
}


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """An op's argument, with the function applied inside its tuples, lists and slices."""
    if type(value) is slice:
        return slice(*map(function, (value.start, value.stop, value.step)))
    if isinstance(value, tuple | list):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


def is_weak(value: Any) -> bool:
    """Whether it is a Python number, which takes the dtype of the arrays around it."""
    return number.is_number(value) and not number.dtype_of(value)


class ArrayApi(Library):
    """The array API standard's rules. The methods run with no library active, on traced arrays, dtypes and numbers."""

    #: Whether `clip` gives the common dtype of x and its limits, and not x's.
    clip_promotes = False

    def default_float(self) -> DType:
        return dt.float32

    def common_dtype(self, operands: Sequence[Any]) -> DType:
        return casts.result_type(*operands)

    def float_dtype(self, op: str, dtype: DType) -> DType:
        """The dtype in which an op on floats takes integers or bools."""
        return self.default_float()

    def result_type(self, items: Sequence[Any]) -> DType:
        with current().in_users_code(False):
            operands = [dt.as_dtype(x) if dt.dtype_name(x) or isinstance(x, str) else _traced(x) for x in items]
            return self.common_dtype(operands)

    def call(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with current().in_users_code(False):
            given: dict[Any, Any] = dict(enumerate(args)) | dict(kwargs)
            name = op.__name__
            if name in ("getitem", "setitem"):
                given[1] = self._index(given[1])
            elif name in _CREATED and given.get("dtype") is None:
                self._choose_dtype(name, given)
            elif name in _PROMOTED or getattr(op, "rule", LOGICAL) is not LOGICAL:
                self._promote(op, given)
            for place, value in given.items():
                is_multiplied_out = (name, place) == ("pow", 1) and type(value) in (int, float) and value in (2, 3)
                given[place] = value if is_multiplied_out else mapped(_python_number, value)
            positional = [given.pop(position) for position in range(len(args))]
            return self.run(op, positional, given)

    def run(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def gives_view(self, index: Array) -> bool:
        """Whether a 0-d array of integers indexes as an int does."""
        return False

    def _index(self, key: Any) -> Any:
        def item(index: Any) -> Any:
            index = _traced(index) if hasattr(type(index), "__dlpack__") else index
            is_single = isinstance(index, Array) and not index.ndim and index.dtype.kind in "iu"
            return ScalarIndex(index) if is_single and self.gives_view(index) else index

        return tuple(map(item, key)) if isinstance(key, tuple) else item(key)

    def _choose_dtype(self, name: str, given: dict[Any, Any]) -> None:
        places = [place for place in _CREATED[name] if place in given]
        given |= {place: mapped(_traced, given[place]) for place in places}
        operands = [leaf for place in places for leaf in leaves(given[place])]
        given["dtype"] = self.common_dtype(operands) if operands else self.default_float()

    def _promote(self, op: Any, given: dict[Any, Any]) -> None:
        """Converts the operands, if the op by itself would compute in another dtype than the library does."""
        places = [place for place in _PROMOTED.get(op.__name__) or range(op.operand_count) if place in given]
        if op.__name__ not in ("concat", "stack") and any(isinstance(given[place], tuple | list) for place in places):
            return  # the op refuses it
        given |= {place: mapped(_traced, given[place]) for place in places}
        operands = [leaf for place in places for leaf in leaves(given[place])]
        arrays = [x for x in operands if isinstance(x, Array)]
        if not operands or (op.__name__ == "matmul" and all(x.dtype.bits == 8 for x in arrays)):
            return
        wanted, own = self.common_dtype(operands), casts.result_type(*operands)
        if getattr(op, "rule", None) is FLOATING:
            if wanted.kind != "f":
                wanted = self.default_float() if all(map(is_weak, operands)) else self.float_dtype(op.__name__, wanted)
            own = own if own.kind == "f" else dt.float32
        if op.__name__ == "clip" and self.clip_promotes:
            own = casts.result_type(operands[0])

        def converted(x: Any) -> Any:
            return x if x is None or (arrays and is_weak(x)) else casts.convert(x, wanted)

        if wanted is not own:
            given |= {place: mapped(converted, given[place]) for place in places}


def _traced(value: Any) -> Any:
    if isinstance(value, complex):
        dt.as_dtype(complex)
    return value if value is None or number.is_number(value) else as_array(value)


def _python_number(value: Any) -> Any:
    """Inside an op every number is a Python one, and a run-time one if the trace expects numbers to change."""
    if not number.is_number(value):
        return value
    value = number.plain(value)
    return current().lifted(value) if type(value) in (int, float) else value
