"""`fw.check`: run a call, and compare it with the reference and with the plain function.

The plain function finds what a trace got wrong before any kernel was made. It runs on copies of the arrays, and its
`fw` ops are interpreted one at a time, so nothing is compiled.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright import reference
from fusewright.api import invoking, snapshots, trees
from fusewright.api.function import PLAIN, reached
from fusewright.api.outside import state
from fusewright.api.pytorch import with_gradients, without_gradients
from fusewright.api.recorder import Recorder
from fusewright.api.replay import run_privately
from fusewright.api.specializations import Bound
from fusewright.api.tracing import borrowed, layouts_of, view_key
from fusewright.ir import dtypes as dt
from fusewright.ir.errors import MismatchError
from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Cast, Constant, Node, Scalar
from fusewright.ops.array import Array
from fusewright.ops.libraries import Library
from fusewright.plan.checking import compare
from fusewright.reference.interpreter import Values, widened
from fusewright.runtime import memory
from fusewright.runtime.adapters import TensorView, layout_of
from fusewright.runtime.adapters.emulated import Emulated

#: The plain function has rounding errors of its own. It is allowed this multiple of a kernel's error bounds.
_WIDER = 4


@dataclass(frozen=True)
class CheckReport:
    """`error` is the worst result's relative distance, in the 2-norm, from the same maths in float64 throughout.

    `ran_plain` says whether the results were compared with the plain function's too.
    """

    error: float
    ran_plain: bool = False


def _distance(got: Values, want: Values) -> float:
    with np.errstate(all="ignore"):
        got, want = widened(got).astype(np.float64), want.astype(np.float64)
        finite = np.isfinite(got) & np.isfinite(want)
        scale = np.abs(want[finite]).max(initial=0) or 1.0
        error = np.linalg.norm((got[finite] - want[finite]) / scale)
        return float(error / (np.linalg.norm(want[finite] / scale) or 1.0))


class PrivateCall:
    """A call whose writes go to private copies, and whose new arrays start as poison."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        compiled, args = reached(function, args)
        self.function, self.call = compiled, compiled._call_of(args, kwargs)
        self.bound = compiled._locate(args, kwargs)
        self.graph, self.symbols = self.bound.specialization.plan._graph, self.bound.binding.symbols

    @functools.cached_property
    def inputs(self) -> list[Values]:
        return [memory.download(pointer, layout_of(key)) for key, pointer, *_ in self.bound.tensor_views]

    def expected(self) -> list[reference.Bounds]:
        """The reference's bounds. Get them before running, so that a bad index raises and no GPU assertion fires."""
        return reference.bounds(self.graph, self.inputs, self.symbols)

    def run(self) -> list[Values]:
        """The outputs, then the written arrays."""
        specialization, layouts = self.bound.specialization, layouts_of(self.bound.tensor_views)

        def download(_: object, inputs: Sequence[int], new: Sequence[int]) -> list[Values]:
            outputs = zip(new, specialization.plan._executable.outputs, strict=False)
            got = [memory.download(at, memory.concrete(x, self.symbols, specialization.device)) for at, x in outputs]
            return got + [memory.download(inputs[position], layouts[position]) for position in self.graph.writes]

        return run_privately(self.bound, download)


def _values(array: Any) -> Values:
    if isinstance(array, np.generic | int | float):
        return np.asarray(array)
    with without_gradients():
        (tensor_view,) = borrowed([array])
    layout = layout_of(tensor_view[0])
    values = memory.download(tensor_view[1], layout)
    return -values if layout.negated else values


def _like(model: Any, values: Values) -> Any:
    """An array of the model's library, on its device."""
    package = type(model).__module__.partition(".")[0]
    if package == "torch":
        torch = sys.modules["torch"]
        raw = torch.from_numpy(values.reshape(-1).view(np.uint8))
        return raw.view(getattr(torch, values.dtype.name)).reshape(values.shape).to(model.device)
    if package == "cupy":
        return sys.modules["cupy"].asarray(values)
    return model.__array_namespace__().asarray(values) if hasattr(model, "__array_namespace__") else values


def _interpret(library: Library | None, model: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    recorder, escapes = Recorder({}, lifts=False, is_users=False), invoking.Escapes()
    recorder.library = library  # an op follows the whole program's rules, such as the dtype of what is made with none
    with recorder.active():
        args, kwargs = trees.map_leaves(lambda x: recorder.array(x) if trees.is_array(x) else x, (args, kwargs))
        with recorder.in_users_code(True):
            returned = op(*args, **kwargs)
        returned = trees.map_leaves(lambda x: escapes.add(x) if isinstance(x, Array) else x, returned)
        traced = recorder.finish(escapes.bases)
    inputs = [memory.download(x.tensor_view[1], x.layout) for x in recorder.inputs]
    values = reference.interpret(traced.graph, inputs, traced.guards.hints)
    results = [_like(model, np.array(x, order="C")) for x in values]
    for position, new in zip(traced.graph.writes, results[len(traced.graph.outputs) :], strict=True):
        recorder.inputs[position].real[...] = new
    bases = [results[x.which] if x.source == "output" else recorder.inputs[x.which].real for x in traced.result]
    return trees.map_leaves(lambda x: escapes.real(x, bases), returned)


class _Copies:
    """One copy for each view of memory, so that aliases stay aliases."""

    def __init__(self, widens: bool) -> None:
        """With `widens`, NumPy's float16 arrays become float32."""
        self._widens = widens
        self._tensor_views: dict[int, TensorView] = {}  # by the array's id
        self._copies: dict[object, Any] = {}

    def of(self, array: Any) -> Any:
        array = array.array if isinstance(array, Emulated) else array  # the plain function runs on the host
        with without_gradients():
            key = view_key(self._tensor_views.setdefault(id(array), borrowed([array])[0]))
            if key not in self._copies:
                self._copies[key] = snapshots.snapshot(array) if hasattr(array, "shape") else _values(array)
                if self._widens and isinstance(array, np.ndarray) and array.dtype == np.float16:
                    self._copies[key] = array.astype(np.float32)
        return self._copies[key]


def _run_plain(private: PrivateCall, copies: _Copies) -> Any:
    function, call, bound = private.function, private.call, private.bound
    specialization, outside = bound.specialization, state.State()
    model = None if specialization.model is None else copies.of(bound.arrays[specialization.model])
    library = specialization.traced.recording and specialization.traced.recording.trace.library
    roots = [("self", function.__wrapped__), *((str(place), value) for place, value in call.by_place.items())]
    token = PLAIN.set(functools.partial(_interpret, library, model))
    try:
        with state.LOCK, with_gradients(), outside.substituted(roots, copies.of) as (plain, *values):
            args, kwargs, _ = call.updated(dict(zip(call.by_place, values, strict=True)))
            return trees.map_leaves(lambda leaf: leaf, plain(*args, **kwargs))
    finally:
        PLAIN.reset(token)
        outside.undo()


def _rounded_with_numbers(node: Node) -> set[dt.DType]:
    """The narrow dtypes in which the node's ancestors do arithmetic with a Python number.

    NumPy first rounds such a number to that dtype, and we keep it in float32, so the results differ by a rounding.
    """
    numbers, found = set[Node](), set[dt.DType]()
    for x in toposort([node]):
        if isinstance(x, Constant | Scalar) or (x.args and numbers.issuperset(x.args)):
            numbers.add(x)
        elif isinstance(x, Cast) and dt.is_narrow(x.dtype) and not numbers.isdisjoint(x.args[0].args):
            found.add(x.dtype)
    return found


def _difference(got: Values, plain: Values, allowed: reference.Bounds, node: Node) -> str | None:
    if got.shape != plain.shape:
        return f"has shape {got.shape}, but the plain function's has {plain.shape}"
    ours, theirs = dt.as_dtype(got.dtype), dt.as_dtype(plain.dtype)
    if (ours.kind == "f") != (theirs.kind == "f") or (ours.bits < theirs.bits and not dt.is_narrow(ours)):
        return f"is {ours}, but the plain function's is {theirs}"
    agrees = allowed.admits(plain.astype(got.dtype))
    if ours.kind != "f":
        agrees = agrees | (got.astype(plain.dtype) == plain)  # our matmuls of bytes do not wrap
    else:
        a, b, low, high = (widened(x).astype(np.float64) for x in (got, plain, allowed.low, allowed.high))
        epsilon = max(float(dt.finfo(dtype).eps) for dtype in (ours, theirs, *_rounded_with_numbers(node)))
        tolerance = _WIDER * (high - low) + np.sqrt(epsilon) * np.abs(b[np.isfinite(b)]).max(initial=0)
        agrees = agrees | (a == b) | (np.abs(a - b) <= tolerance)
    if np.all(agrees):
        return None
    place = tuple(int(i) for i in np.argwhere(~agrees)[0])
    return f"is {got[place]} at {place}, but the plain function's is {plain[place]}"


def _differences(
    bound: Bound, result: Any, copies: _Copies, got: Sequence[Values], expected: Sequence[reference.Bounds]
) -> Iterator[tuple[str, str | None]]:
    traced = bound.specialization.traced

    def compared(which: int, value: Any) -> str | None:
        return _difference(got[which], _values(value), expected[which], traced.graph.results[which])

    leaves, plain = trees.leaves(traced.result[0] if traced.retraced else traced.result), trees.leaves(result)
    if len(leaves) != len(plain):
        yield "the result", f"has {len(leaves)} values, but the plain function's has {len(plain)}"
    for position, (leaf, value) in enumerate(zip(leaves, plain, strict=True)):
        if leaf.source == "output" and (trees.is_array(value) or isinstance(value, np.generic)):
            yield f"result {position}", compared(leaf.which, value)
    written = {position: at for at, position in enumerate(traced.graph.writes, len(traced.graph.outputs))}
    for position, (key, _, array, _) in enumerate(bound.tensor_views):
        at = written.get(traced.aliases.get(position, position))
        if at is not None and not layout_of(key).negated:
            yield f"written array {position}", compared(at, copies.of(array))
        elif at is None:
            before, after = _values(array), _values(copies.of(array))
            if after.astype(before.dtype).tobytes() != before.tobytes():
                yield f"array {position}", "is not written, but the plain function writes it"


def _compare_with_plain(private: PrivateCall, got: Sequence[Values], expected: Sequence[reference.Bounds]) -> bool:
    """Raises MismatchError on a difference. It gives False if the plain function cannot run, or cannot be repeated."""
    wrapped, bound = private.function.__wrapped__, private.bound
    has_users_code = invoking.is_users(wrapped) and not hasattr(wrapped, "is_operation")
    if not has_users_code or not bound.specialization.traced.is_repeatable:
        return False
    messages = []
    for copies in (_Copies(widens=False), _Copies(widens=True)):  # NumPy's sums of float16 can be far off
        with np.errstate(all="ignore", invalid="warn"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "invalid value encountered in cast")  # NumPy leaves that result undefined
            try:
                result = _run_plain(private, copies)
            except Exception:  # it uses something that only traced arrays have, such as .astype on a tensor
                return False
        with np.errstate(all="ignore"):
            found = [f"{name} {text}" for name, text in _differences(bound, result, copies, got, expected) if text]
        if not found:
            return True
        messages += found
    raise MismatchError(f"{messages[0]}. The trace does not mean what the function does.")


def check(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CheckReport:
    """Run the call, and raise MismatchError unless it agrees with the float64 reference and the plain function.

    Exact ops must match to the bit, and the others within their documented error. The call's writes go to
    private copies, so the caller's arrays stay as they were.
    """
    private = PrivateCall(function, args, kwargs)
    expected = private.expected()
    got = private.run()
    compare(private.graph, got, expected)
    ran_plain = _compare_with_plain(private, got, expected)
    try:
        unrounded = reference.interpret(private.graph, private.inputs, private.symbols, rounds=False)
    except (IndexError, ZeroDivisionError):  # without rounding, a computed index or divisor came out otherwise
        unrounded = [want.value for want in expected]
    return CheckReport(max(map(_distance, got, unrounded), default=0.0), ran_plain)
