"""`fw.check`'s comparison with the plain function, which finds what a trace got wrong before any kernel was made.

The plain function runs on copies of the arrays. Its `fw` ops are interpreted one at a time, so nothing is compiled.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusewright import reference
from fusewright.api import invoking, snapshots, trees
from fusewright.api.escapes import Escapes
from fusewright.api.function import PLAIN, Function
from fusewright.api.outside import state
from fusewright.api.pytorch import with_gradients, without_gradients
from fusewright.api.recorder import Recorder
from fusewright.api.specializations import Bound
from fusewright.api.tracing import Call, borrowed
from fusewright.ir import dtypes as dt
from fusewright.ir.errors import MismatchError
from fusewright.ops.array import Array
from fusewright.ops.libraries import Library
from fusewright.reference.interpreter import Values, widened
from fusewright.runtime import memory
from fusewright.runtime.adapters import TensorView, layout_of

#: The plain function has rounding errors of its own. They may be so many times as wide as those allowed to a kernel.
_WIDER = 4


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


class _OpRecorder(Recorder):
    """An op by itself follows the rules of the whole program, such as the dtype of what is made with none."""

    def __init__(self, library: Library | None) -> None:
        super().__init__({}, lifts=False, is_users=False)
        self.library = library


def _interpret(library: Library | None, model: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    recorder, escapes = _OpRecorder(library), Escapes()
    with recorder.active():
        args, kwargs = trees.map_leaves(lambda x: recorder.array(x) if trees.is_array(x) else x, (args, kwargs))
        with recorder.in_users_code(True):
            returned = op(*args, **kwargs)
        returned = trees.map_leaves(lambda x: escapes.add(x) if isinstance(x, Array) else x, returned)
        traced = recorder.finish(escapes.bases)
    inputs = [memory.download(x.pointer, x.layout) for x in recorder.inputs]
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
        self._copies: dict[object, Any] = {}
        self._widens = widens

    def of(self, tensor_view: TensorView) -> Any:
        layout, array = layout_of(tensor_view[0]), tensor_view[2]
        key = tensor_view[1], layout.dtype, layout.shape, tuple(layout.walk), layout.negated
        if key not in self._copies:
            with without_gradients():
                self._copies[key] = snapshots.snapshot(array) if hasattr(array, "shape") else _values(array)
            if self._widens and isinstance(array, np.ndarray) and array.dtype == np.float16:
                self._copies[key] = array.astype(np.float32)
        return self._copies[key]

    def __call__(self, array: Any) -> Any:
        with without_gradients():
            return self.of(borrowed([array])[0])


def _run(function: Function, call: Call, bound: Bound, copies: _Copies) -> Any:
    specialization, outside = bound.binding.specialization, state.State()
    model = None if specialization.model is None else copies.of(bound.tensor_views[specialization.model])
    library = specialization.traced.recording and specialization.traced.recording.trace.library
    roots = [("self", function.__wrapped__), *((str(place), value) for place, value in call.by_place.items())]
    token = PLAIN.set(functools.partial(_interpret, library, model))
    try:
        with state.LOCK, with_gradients(), outside.substituted(roots, copies) as (plain, *values):
            args, kwargs, _ = call.updated(dict(zip(call.by_place, values, strict=True)))
            return trees.map_leaves(lambda leaf: leaf, plain(*args, **kwargs))
    finally:
        PLAIN.reset(token)
        outside.undo()


def _difference(got: Values, plain: Values, allowed: reference.Bounds) -> str | None:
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
        epsilon = max(float(dt.finfo(dtype).eps) for dtype in (ours, theirs))
        tolerance = _WIDER * (high - low) + np.sqrt(epsilon) * np.abs(b[np.isfinite(b)]).max(initial=0)
        agrees = agrees | (a == b) | (np.abs(a - b) <= tolerance)
    if np.all(agrees):
        return None
    place = tuple(int(i) for i in np.argwhere(~agrees)[0])
    return f"is {got[place]} at {place}, but the plain function's is {plain[place]}"


def _differences(
    bound: Bound, result: Any, copies: _Copies, got: Sequence[Values], expected: Sequence[reference.Bounds]
) -> Iterator[tuple[str, str | None]]:
    traced = bound.binding.specialization.traced
    leaves, plain = trees.leaves(traced.result[0] if traced.retraced else traced.result), trees.leaves(result)
    if len(leaves) != len(plain):
        yield "the result", f"has {len(leaves)} values, but the plain function's has {len(plain)}"
    for position, (leaf, value) in enumerate(zip(leaves, plain, strict=True)):
        if leaf.source == "output" and (trees.is_array(value) or isinstance(value, np.generic)):
            yield f"result {position}", _difference(got[leaf.which], _values(value), expected[leaf.which])
    written = {position: at for at, position in enumerate(traced.graph.writes, len(traced.graph.outputs))}
    for position, tensor_view in enumerate(bound.tensor_views):
        at = written.get(traced.aliases.get(position, position))
        if at is not None and not layout_of(tensor_view[0]).negated:
            yield f"written array {position}", _difference(got[at], _values(copies.of(tensor_view)), expected[at])
        elif at is None:
            before, after = _values(tensor_view[2]), _values(copies.of(tensor_view))
            if after.astype(before.dtype).tobytes() != before.tobytes():
                yield f"array {position}", "is not written, but the plain function writes it"


def compare(
    function: Function, call: Call, bound: Bound, got: Sequence[Values], expected: Sequence[reference.Bounds]
) -> bool:
    """Raises MismatchError on a difference. It gives False if the plain function cannot run, or cannot be repeated."""
    wrapped, is_repeatable = function.__wrapped__, bound.binding.specialization.traced.is_repeatable
    if not invoking.is_users(wrapped) or hasattr(wrapped, "is_operation") or not is_repeatable:
        return False
    messages = []
    for copies in (_Copies(widens=False), _Copies(widens=True)):  # NumPy's sums of float16 can be far off
        with np.errstate(all="ignore", invalid="warn"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "invalid value encountered in cast")  # NumPy leaves that result undefined
            try:
                result = _run(function, call, bound, copies)
            except Exception:  # it uses what only traced arrays have, such as .astype on tensors
                return False
        with np.errstate(all="ignore"):
            found = [f"{name} {text}" for name, text in _differences(bound, result, copies, got, expected) if text]
        if not found:
            return True
        messages += found
    raise MismatchError(f"{messages[0]}. The trace does not mean what the function does.")
