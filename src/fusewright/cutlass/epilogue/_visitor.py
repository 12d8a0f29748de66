"""A traced epilogue: its source, checked against examples, and applied to an accumulator."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.api.trees import python_number
from fusewright.cutlass import _arguments
from fusewright.cutlass._elements import DTYPES, as_element, loaded, magnitude, require, stored
from fusewright.cutlass._tensor import Tensor
from fusewright.cutlass.backend.utils.device import device_cc
from fusewright.cutlass.epilogue import _errors, _ops
from fusewright.cutlass.epilogue._source import Key, Source, Step
from fusewright.cutlass.library import DataType
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ArgumentError, ShapeError
from fusewright.ir.nodes import Input
from fusewright.ops import casts, views
from fusewright.ops.array import Array, described
from fusewright.ops.trace import Trace

_HOPPER = 90
#: A sum is assumed to have no more terms than this.
_MOST_TERMS = 2**31
#: For each function whose result can outgrow its operands' dtype, its greatest magnitude from theirs.
_GROWTH: dict[Callable[..., Any], Callable[..., int]] = {
    operator.add: operator.add,
    operator.sub: operator.add,
    operator.mul: operator.mul,
    operator.neg: operator.pos,
    _ops.multiply_add: _ops.multiply_add,
    _ops.sum: lambda bound: bound * _MOST_TERMS,
}


class _IntegerRanges:
    """A bound on each integer's magnitude. CUTLASS computes with them in `element_compute`, so they must not wrap."""

    def __init__(self, inputs: Mapping[str, Any], numbers: Mapping[Key, int | float]) -> None:
        self._bounds: dict[Key, int] = {key: abs(x) for key, x in numbers.items() if isinstance(x, int)}
        for name, x in inputs.items():
            dtype = x.dtype if isinstance(x, Array) else dt.int32
            if dtype.kind != "f":
                self._bounds[name] = magnitude(dtype)

    def widened(self, key: Key, step: Step, operands: Sequence[Array]) -> list[Array]:
        """Converts a step's operands to a dtype in which its result cannot overflow."""
        floats = [x.dtype for x in operands if x.dtype.kind == "f"]
        if floats:
            dtype = dt.float64 if dt.float64 in floats else dt.float32
        else:
            bounds = [self._bounds[operand] for operand in step.operands]
            self._bounds[key] = max(bounds)
            if step.function not in _GROWTH:
                return list(operands)
            bound = self._bounds[key] = max(*bounds, _GROWTH[step.function](*bounds))
            dtype = dt.int32 if bound < 2**31 else dt.int64 if bound < 2**63 else dt.float64
        return [casts.convert(x, dtype) for x in operands]


def _padded(shape: Sequence[Any], rank: int) -> tuple[Any, ...]:
    return (*[1] * (rank - len(shape)), *shape)


def _aligned(a: Sequence[Any], b: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Pads two shapes to the same rank. An epilogue ignores leading axes of length 1."""
    return _padded(a, len(b)), _padded(b, len(a))


def _example(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return Tensor(value)
    found = _arguments.layout(_arguments.array(f"the example for {name}", value))
    return Tensor(element=as_element(found.dtype, f"{name}'s element"), shape=found.shape)


def _evaluate(source: Source, step: Step, operands: Sequence[Any]) -> Any:
    try:
        return step.function(*operands, **step.options)
    except ShapeError as error:
        if step.options or not all(isinstance(x, Array) for x in operands):
            raise _errors.RuntimeError(f"in `{source.quoted(step.node)}`, {error}") from None
        pairs = zip(map(source.quoted, step.operands), operands, strict=True)
        shapes = ", ".join(f"{text}{described(x.extents)}" for text, x in pairs)
        raise _errors.RuntimeError(f"Dimension mismatch between {shapes}.").noting(str(error)) from None


def _reduced_axes(dims: Sequence[int], shape: Sequence[int], output: Sequence[int]) -> list[int] | None:
    """The reduced axes, counted from the end. `dims` index (batch, m, n), or a matrix's axes if only those fit."""
    for whole in (_padded(shape, 3), shape):
        rank = len(whole)
        if all(-rank <= axis < rank for axis in dims):
            axes = {axis % rank - rank for axis in dims}
            kept, wanted = _aligned([1 if axis in axes else whole[axis] for axis in range(-rank, 0)], output)
            if kept == wanted:
                return sorted(axes)
    return None


class Visitor:
    """The epilogue visitor that `trace` returns. It can also be called like the traced function."""

    #: A hint.
    epilogue_stages: int | None = None

    def __init__(self, function: Any, source: Source, examples: Mapping[str, Any], element_compute: DataType) -> None:
        self._function, self._source, self._element_compute = function, source, element_compute
        self._inputs = [name for name in source.parameters if name != "accum"]
        self._tensors: dict[str, Tensor] = {}
        self._numbers: dict[str, float] = {}
        inputs = set(self._inputs)
        for name in (*source.parameters, *source.outputs):
            if name not in examples:
                raise _errors.RuntimeError(f"Example input for {name} is not provided.").noting("Add one by that name.")
            if name in inputs and (number := python_number(examples[name])) is not None:
                self._numbers[name] = type(number)()  # only its type counts
            else:
                self._tensors[name] = _example(name, examples[name])
        if self._tensors["accum"].rank < 2:
            raise _errors.RuntimeError(f"accum has shape {self._tensors['accum'].shape}. Give it (m, n) or (l, m, n).")
        self._axes: dict[str, list[int]] = {}  # of each reduction, which the examples settle
        with Trace().active():
            fakes = {
                name: Array(Input((), tensor.shape, DTYPES[tensor.element], position))
                for position, (name, tensor) in enumerate(self._tensors.items())
            }
            values = {**fakes, **self._numbers}
            self._apply(fakes["accum"], [values[name] for name in (*self._inputs, *source.outputs)])

    def __repr__(self) -> str:
        """Python source that traces the epilogue again, with the `cc` that has the fewest rules."""
        examples = {**self._tensors, **self._numbers}
        return f"epilogue.trace({self._source.text!r}, {examples}, cc=80, element_compute={self._element_compute})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if callable(self._function):
            return self._function(*args, **kwargs)
        values: dict[Key, Any] = dict(self._source.numbers)
        values.update(bound(self._source.parameters, args, kwargs).items())
        for key, step in self._source.steps.items():
            values[key] = _evaluate(self._source, step, [values[operand] for operand in step.operands])
        results = tuple(values[name] for name in self._source.outputs)
        return results if len(results) > 1 else results[0]

    def _gather(self, given: Mapping[str, Any], with_outputs: bool) -> list[Any]:
        """Picks and checks the values for `_apply` from a run's `visitor_args`."""
        values = []
        for name in (*self._inputs, *self._source.outputs) if with_outputs else self._inputs:
            if (value := given.get(name)) is None:
                raise ArgumentError(f"visitor_args has nothing for {name}. Add it.")
            if name in self._numbers:
                number = _arguments.number(name, value)
                values.append(float(number) if isinstance(self._numbers[name], float) else number)
            else:
                values.append(_arguments.array(name, value))
        return values

    def _apply(self, accumulator: Array, values: Sequence[Any]) -> tuple[Array, ...] | None:
        """Applies the epilogue. `values` are the inputs, then the output arrays; without those it returns outputs."""
        accum = self._as_accum(accumulator)
        given = dict(zip((*self._inputs, *self._source.outputs), values, strict=False))
        for name in filter(self._tensors.__contains__, given):
            self._check(name, given[name], accum)
        results = self._results({"accum": accum} | {name: given[name] for name in self._inputs})
        if len(given) == len(self._inputs):
            return tuple(self._output(name, value, None) for name, value in results.items())
        # An output may be an input too, so all are computed before any is written.
        outputs = {name: self._output(name, value, given[name]) for name, value in results.items()}
        if len({given[name].storage for name in outputs}) < len(outputs):
            raise ArgumentError(f"two of the outputs {', '.join(outputs)} are the same array. Give each its own.")
        for name, value in outputs.items():
            given[name][...] = value
        return None

    def _as_accum(self, accumulator: Array) -> Array:
        """Reshapes the accumulator to the rank of its example."""
        example = self._tensors["accum"]
        shape, _ = _aligned(accumulator.extents, example.shape)
        merged = len(shape) - example.rank + 1
        if example.rank == 2 and ix.product(shape[:-2]) != 1:
            raise ShapeError(f"A and B give shape {described(shape)}. Trace with an example of accum that has a batch.")
        return views.reshaped(accumulator, (ix.product(shape[:merged]), *shape[merged:]))

    def _check(self, name: str, x: Array, accum: Array) -> None:
        """Checks an array against its example. Lengths shared with accum's example follow accum; others are fixed."""
        example = self._tensors[name]
        require(name, x, example.element, "its example")
        pairs = list(zip(self._tensors["accum"].shape, described(accum.extents), strict=True))
        for length, then in zip(*_aligned(described(x.extents), example.shape), strict=True):
            if length not in ([now for old, now in pairs if old == then] or [then]) and not length == then == 1:
                raise ShapeError(
                    f"{name} has shape {described(x.extents)} where accum has {described(accum.extents)}, but their "
                    f"examples have {example.shape} and {self._tensors['accum'].shape}. Pass one like its example."
                )

    def _results(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        source, dtypes = self._source, {x.dtype for x in inputs.values() if isinstance(x, Array)}
        doubles = dt.float64 in {*dtypes, DTYPES[self._element_compute]}
        has_integers, outputs = any(dtype.kind != "f" for dtype in dtypes), set(source.outputs)

        def load(x: Any) -> Array:
            """If all the arrays hold floats, an integer literal becomes a float too."""
            return loaded(x, doubles) if has_integers or doubles else casts.convert(x, dt.float32)

        values: dict[Key, Array] = {name: load(x) for name, x in inputs.items()}

        def value_of(key: Key) -> Array:
            if key in values:
                return values[key]
            number, (least, greatest) = source.numbers[key], dt.limits(dt.int32)
            if has_integers and not doubles and isinstance(number, int) and not least <= number <= greatest:
                raise _errors.RuntimeError(
                    f"`{source.quoted(key)}` does not fit the int32 that integers are computed in. Write it as a float."
                )
            return load(number)

        ranges = _IntegerRanges(inputs, source.numbers)
        wraps = DTYPES[self._element_compute].kind != "f"
        for key, step in source.steps.items():
            operands = list(map(value_of, step.operands))
            operands = operands if wraps else ranges.widened(key, step, operands)
            if not step.is_reduction:
                values[key] = _evaluate(source, step, operands)
            elif isinstance(key, str) and key in outputs:
                values[key] = self._reduced(key, step, *operands)
        return {name: value_of(name) for name in source.outputs}

    def _reduced(self, name: str, step: Step, x: Array) -> Array:
        if name not in self._axes:
            shape = self._tensors[name].shape
            if (axes := _reduced_axes(step.options["dim"], x.shape, shape)) is None:
                raise _errors.RuntimeError(
                    f"`{self._source.quoted(step.node)}` of shape {x.shape} does not give {name}'s shape {shape}. "
                    "dim counts the axes (batch, m, n), and the output has length 1 along those, as in (m, 1) for "
                    "dim=[0, 2]."
                )
            self._axes[name] = axes
        axes = [axis for axis in self._axes[name] if axis >= -x.ndim]
        return _ops.REDUCTIONS[step.function].reduce(x, axes, keepdims=True)

    def _output(self, name: str, value: Array, target: Array | None) -> Array:
        example = self._tensors[name]
        own = value.extents[-example.rank :] if example.rank else ()
        shape = _padded(own, example.rank) if target is None else target.extents
        if not views.same_extents(*_aligned(value.extents, shape)):
            raise _errors.RuntimeError(
                f"{name} has shape {described(shape)}, but the epilogue gives it {described(value.extents)}."
            )
        value = views.reshaped(value, shape)
        if target is not None and name in self._axes:
            join = _ops.REDUCTIONS[self._source.steps[name].function].join
            value = join(value, loaded(target, target.dtype is dt.float64))
        return stored(value, example.element)


def bound(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(names) or sorted(kwargs) != sorted(names[len(args) :]):
        raise ArgumentError(f"the epilogue takes {', '.join(names) or 'nothing more'}. Pass each once.")
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def trace(
    fn: Callable[..., Any] | str,
    example_tensors: Mapping[str, Any],
    *,
    cc: int | None = None,
    element_compute: Any = DataType.f32,
) -> Visitor:
    """The epilogue visitor of a function or its source. There is an example for each parameter and each result."""
    try:
        text = fn if isinstance(fn, str) else inspect.getsource(fn)
    except (OSError, TypeError):
        raise ArgumentError(f"the source of {fn!r} cannot be found. Pass the text of a function.") from None
    source = Source(text)
    if not isinstance(example_tensors, Mapping):
        raise ArgumentError(f"example_tensors must be a dict by name, got {type(example_tensors).__name__}.")
    if "D" not in source.outputs:
        raise _errors.SyntaxError(
            "Sm90 EVT requires the epilogue to have a returned tensor D, "
            "but the variable 'D' is not found in the return values."
        ).noting("On any device, one output must be named D.")
    # The kernels have no such limit, but programs expect the refusal.
    if source.reads["D"] and (cc or device_cc()) >= _HOPPER:
        raise _errors.RuntimeError(
            "On SM90 or higher, D is expected to be a output node with 0 users to enable smem reuse between C and D, "
            f"but got {source.reads['D']}"
        ).noting("This is CUTLASS's rule. Trace with cc=80, which lifts it and changes nothing else.")
    return Visitor(fn, source, example_tensors, as_element(element_compute, "element_compute"))
