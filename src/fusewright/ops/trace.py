"""The trace in progress, what it asks of the caller's array library, and the decorator that makes a function an op."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import linecache
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, MethodType, NoneType
from typing import Any, ClassVar, ParamSpec, TypeVar

from fusewright.ir.dtypes import CODES, DType, dtype_name
from fusewright.ir.errors import ArgumentError, DTypeError, TracingError
from fusewright.ir.graph import toposort
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.limits import MOST_OPS, require_rank
from fusewright.ir.nodes import Node

P = ParamSpec("P")
R = TypeVar("R")

ACTIVE: ContextVar[Trace | None] = ContextVar("fusewright trace", default=None)
_LIBRARIES = {*sys.stdlib_module_names, "fusewright", "numpy", "ml_dtypes", "scipy", "torch", "cupy", "jax"}
_LIBRARIES -= {"__main__", "test"}
#: Their ops only move or convert elements, so they take every dtype.
_MOVING_MODULES = {f"{__package__}.{name}" for name in ("casts", "creation", "indexing", "packing", "views")}


@dataclass(frozen=True, eq=False)
class Derivative:
    """Takes the place of the nodes between `args` and `results` in a backward pass."""

    results: tuple[Node, ...]
    args: tuple[Node, ...]
    #: From the results' cotangents, each argument's: None for zero, or the error to raise if it is needed.
    rule: Callable[..., Sequence[Any]]
    #: If given, all that the rule takes from the forward pass beside its arguments.
    reads: tuple[Node, ...] | None = None
    #: Whether the rule's cotangents have the result's shape, and are still to be summed to each argument's.
    broadcasts: bool = False


#: The function to suggest for some methods that a traced array lacks.
_FUNCTIONS = {
    "cumsum": "cumulative_sum", "cumprod": "cumulative_prod", "cummax": "cumulative_max", "cummin": "cumulative_min",
    "logcumsumexp": "cumulative_logsumexp", "sort": "sort", "argsort": "argsort", "topk": "top_k",
    "searchsorted": "searchsorted", "scatter_add": "scatter_add", "index_add": "scatter_add",
    "scatter_reduce": "scatter_reduce", "gather": "take_along_axis", "bincount": "bincount", "histc": "histogram",
}  # fmt: skip


class Library(abc.ABC):
    """The rules of the caller's array library. Each trace has its own instance of a subclass in `libraries`."""

    #: The array methods that differ from the ops of the same names, or that only this library has.
    methods: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    hashes_arrays = False
    #: Whether something was made in float32 before the trace met a float64 value.
    assumed_wrongly = False

    def __init__(self, array_type: type) -> None:
        self.array_type = array_type
        self.device = "cpu"  # of the first array
        self.recorded_writes: set[Any] | None = None  # the storages whose writes autograd sees, if that is not all

    @abc.abstractmethod
    def call(self, op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs an op that the user's code called."""

    @abc.abstractmethod
    def result_type(self, items: Sequence[Any]) -> DType:
        """The dtype that the library gives to arithmetic on these arrays, dtypes and numbers."""

    def dtype(self, dtype: DType) -> Any:
        return dtype

    def class_of(self, x: Any) -> type:
        return self.array_type

    def may_reveal_class(self, asker: FrameType) -> bool:
        return True

    def attribute(self, x: Any, name: str) -> Any:
        """Looks up an attribute. One that only the real array has is refused, or `getattr` could hide its absence."""
        if name in self.methods:
            return MethodType(self.methods[name], x)
        is_of_class = hasattr(self.class_of(x), name)
        owner = None if is_of_class or name.endswith("__") else current().original_with(x, name)
        if owner is not None and type(getattr(owner, name)) in (NoneType, bool, int, float, str):
            return getattr(owner, name)
        if owner is not None or (is_of_class and not name.startswith("_")):
            raise refused(
                f"a traced array has no .{name}. Use the fw function for it, which has the array API's name, such as "
                f"fw.{_FUNCTIONS.get(name, 'permute_dims')}. Or read it outside the compiled function, and pass the "
                "result in."
            )
        raise AttributeError(f"'Array' object has no attribute {name!r}")

    def size(self, x: Any, count: Any) -> Any:
        return count

    def is_immutable(self, x: Any) -> bool:
        """Whether an in-place operator only rebinds the name."""
        return False

    def autocast(self, op: str, operands: Sequence[Any]) -> Sequence[Any]:
        """An operator's or a method's operands, as the library converts them in its present mode."""
        return operands

    def observe(self, dtype: DType | None) -> None:  # noqa: B027
        """Notes that the program has a value of this dtype."""

    def records_gradients(self) -> bool:
        """False inside `torch.no_grad()`."""
        return True

    def recording_gradients(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class Trace:
    """Collects the guards and labels of one graph while its ops are called."""

    #: Runs an op that is called on real arrays outside any trace; the front end provides it.
    run_alone: Callable[..., Any]

    #: Whether ops on its values add to it even while it is not active, as with a `fw.Fusion`.
    stands = False
    #: Whether the function is traced again on every call, so that its code needs no symbolic numbers.
    is_for_one_call = False

    def __init__(self) -> None:
        self.guards = Guards()
        self.labels: dict[Node, str] = {}
        self.derivatives: dict[Node, Derivative] = {}
        self.residuals: list[Node] = []  # values that an op asks to have saved for its backward pass
        self.ranges: dict[Node, Index] = {}  # integers that are known to lie in [0, this bound)
        self.counter = itertools.count()
        self.inside_op = False
        self.library: Library | None = None  # the caller's, if the function is a user's
        self.is_users_code = False  # only then do the library's rules hold, so ops' bodies never meet them
        self.ancestors: tuple[Trace, ...] = ()  # finished traces that this one continues, whose arrays it may use
        self.refusal: TracingError | None = None  # ends the trace even if the user's code catches it
        self._ops = 0

    def continue_from(self, earlier: Trace) -> None:
        """Takes over all but the guards of a finished trace, so that its nodes and arrays hold here too."""
        self.labels, self.derivatives = dict(earlier.labels), dict(earlier.derivatives)
        self.library, self.ancestors = earlier.library, (earlier, *earlier.ancestors)
        self.counter = itertools.count(len(self.ancestors) << 32)  # past the earlier traces' tags

    def capture(self, value: Any) -> Any:
        """The traced array for a real one that an op met. Front ends that allow that override this."""
        raise ArgumentError(f"expected an array, got {type(value).__name__}.")

    def original(self, traced: Any) -> Any:
        """The real array behind a traced one, if that is a whole input; else None."""

    def original_with(self, traced: Any, name: str) -> Any:
        """As `original`, if the user gave the array this attribute. If not, the plan is guarded on that."""

    def lifted(self, value: Any) -> Any:
        """What an op gets for a Python number from the user's code: a run-time number, if it is likely to change."""
        return value

    def depends_on(self, setting: Callable[[], Any]) -> Any:
        """Reads a library's global setting, and guards the plan on it."""
        return setting()

    def require_writable(self, traced: Any) -> None:
        """Refuses a write that the real array behind a traced one would not see."""

    @contextlib.contextmanager
    def in_users_code(self, is_users_code: bool) -> Iterator[None]:
        before, self.is_users_code = self.is_users_code, is_users_code
        try:
            yield
        finally:
            self.is_users_code = before

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = ACTIVE.set(self)
        try:
            yield
        finally:
            ACTIVE.reset(token)

    def labelled(self, label: str, build: Callable[[], R]) -> R:
        """Calls `build`, and gives the new nodes this label, unless an outer op will label them."""
        if self.inside_op:
            return build()
        self._ops += 1
        if self._ops > MOST_OPS:
            raise TracingError(
                f"{users_line()}the function has more than {MOST_OPS} ops, which is the limit. Python's loops are "
                "unrolled: compile the loop's body instead, or work on whole arrays."
            )
        self.inside_op = True
        try:
            result = build()
        finally:
            self.inside_op = False
        parts = result if isinstance(result, tuple) else (result,)
        nodes = [part.node for part in parts if hasattr(part, "node")]
        require_rank(max((len(node.shape) for node in nodes), default=0))
        for node in toposort(nodes, self.labels):
            self.labels.setdefault(node, label)
        return result


def users_line() -> str:
    """The start of a message: the innermost line that is running outside the libraries, with its text."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if not is_library(frame.f_globals.get("__name__")):
            text = linecache.getline(frame.f_code.co_filename, number, frame.f_globals).strip()
            return f"{frame.f_code.co_filename}:{number}: " + (f"in `{text}`, " if text else "")
    return ""


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def current() -> Trace:
    trace = ACTIVE.get()
    if trace is None:
        raise TracingError(
            "a traced value was used outside the fw.jit function that made it. Return it from that function instead."
        )
    return trace


def active_library() -> Library | None:
    trace = ACTIVE.get()
    return trace.library if trace is not None and trace.is_users_code else None


def refused(message: str) -> TracingError:
    """An error at the user's line that no `except` can hide, since the plain function would not have raised it."""
    error, trace = TracingError(users_line() + message), ACTIVE.get()
    if trace is not None:
        trace.refusal = trace.refusal or TracingError(*error.args)
    return error


def guards() -> Guards:
    return current().guards


def differentiated(
    results: Sequence[Any],
    args: Sequence[Any],
    rule: Callable[..., Sequence[Any]],
    reads: Sequence[Any] | None = None,
    broadcasts: bool = False,
) -> None:
    """Gives traced arrays a derivative that is cheaper, or safer at the edges, than that of their primitives."""
    declared = None if reads is None else tuple(x.node for x in reads)
    derivative = Derivative(tuple(x.node for x in results), tuple(x.node for x in args), rule, declared, broadcasts)
    if set(derivative.results).isdisjoint(derivative.args):
        current().derivatives |= dict.fromkeys(derivative.results, derivative)


def standing(value: Any) -> Trace | None:
    """The trace of the `fw.Fusion` that an array or number belongs to, if any. Containers are searched."""
    if isinstance(value, tuple | list | dict):
        return next(filter(None, map(standing, value.values() if isinstance(value, dict) else value)), None)
    trace = getattr(value, "_trace", None)
    return trace if isinstance(trace, Trace) and trace.stands else None


def resuming(function: Callable[P, R]) -> Callable[P, R]:
    """Outside any trace, the function runs in the trace of the `fw.Fusion` that its arguments belong to."""

    @functools.wraps(function)
    def resumed(*args: P.args, **kwargs: P.kwargs) -> R:
        trace = None if ACTIVE.get() else standing((args, kwargs))
        if trace is None:
            return function(*args, **kwargs)
        with trace.active():
            return function(*args, **kwargs)

    return resumed


def _refuse_codes(op: str, values: Iterable[Any]) -> None:
    """Raises if there is a traced array of a dtype such as int4 among an op's arguments, or such a dtype itself."""
    for value in values:
        if type(value) in (tuple, list):
            _refuse_codes(op, value)
        dtype = value.storage.node.dtype if hasattr(type(value), "node") else value
        if (name := dtype if type(dtype) is str else dtype_name(dtype)) in CODES:
            raise DTypeError(f"{op} does not take {name}, which has no arithmetic. Convert with fw.astype first.")


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Inside a trace the op adds nodes under its name; outside, it is compiled and run by itself."""
    takes_codes = function.__name__ == "where" or function.__module__ in _MOVING_MODULES

    @functools.wraps(function)
    def op(*args: P.args, **kwargs: P.kwargs) -> R:
        trace = ACTIVE.get()
        if trace is None and standing((args, kwargs)):
            return resuming(op)(*args, **kwargs)
        if trace is None:
            result: R = Trace.run_alone(op, *args, **kwargs)
            return result
        if not takes_codes:
            _refuse_codes(function.__name__, (*args, *kwargs.values()))
        if trace.is_users_code and trace.library:
            result = trace.library.call(op, args, kwargs)
            return result
        return trace.labelled(function.__name__, lambda: function(*args, **kwargs))

    vars(op)["is_operation"] = True
    return op
