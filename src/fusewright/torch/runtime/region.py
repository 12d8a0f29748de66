"""A region is a group of a graph's nodes as one compiled function. Identical regions, as of layers, share it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from fusewright.api.fast_path import FastPath, Served
from fusewright.api.function import Function
from fusewright.api.specializations import Settings
from fusewright.api.tracing import ScannedCall, Traced, pointers_of
from fusewright.ir import dtypes as dt
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Check, Gather, Node, Pad, Slice
from fusewright.ops import casts, indexing, reductions
from fusewright.ops.array import Array
from fusewright.ops.linalg import RULE_FOR_ENDS
from fusewright.ops.trace import current, guards
from fusewright.plan import Plan
from fusewright.runtime.executable import Settled
from fusewright.torch import custom_ops
from fusewright.torch.locations import Label
from fusewright.torch.lowering import registry
from fusewright.torch.lowering.indexing import write
from fusewright.torch.lowering.registry import Op, Unsupported
from fusewright.torch.metadata import leaves, mapped
from fusewright.torch.report import FATAL_ERRORS, log

_MOST_FAST_PATHS = 4
#: Callbacks that get a region's arguments before it runs. A ContextVar would miss autograd's GPU threads.
observers: list[Callable[[Region, tuple[Any, ...]], None]] = []


@dataclasses.dataclass(frozen=True)
class Ref:
    """A position among a region's values: its parameters, then its steps' results."""

    position: int


class Parameter(NamedTuple):
    """A region's tensor input, whose lengths are None where they are dynamic. With no dtype, it is a Python number."""

    dtype: Any = None
    lengths: tuple[int | None, ...] = ()
    from_host: bool = False  # a 0-d tensor on the CPU, which reaches a GPU's kernel as a number


class OpCall(NamedTuple):
    target: Any
    op: Op | None  # None for an item of another step's results, and for a write into a view
    args: Any
    kwargs: Any

    @property
    def name(self) -> str:
        """Its name among a kernel's ops."""
        if self.op is None:
            return "copy" if self.target is custom_ops.WRITE else ""
        return str(self.target.overloadpacket.__name__.strip("_").removeprefix("native_"))


class RegionSpec(NamedTuple):
    """Everything that defines a region. Its repr is the key by which identical regions are shared."""

    device: Any
    parameters: Sequence[Parameter]
    steps: Sequence[OpCall]
    outputs: Sequence[tuple[Ref, tuple[int, ...]]]  # each with the order of its axes in memory
    writes: Sequence[tuple[Ref, Ref]]  # a parameter, and its new value
    settings: Settings


def _skipped_checks(values: Sequence[Node], results: Sequence[Node]) -> list[Node]:
    """The checks that the results may need only in part, or not at all. Eager would fail on any of their elements."""
    whole = set(results)
    for node in reversed(toposort(results)):
        if node in whole and not isinstance(node, Slice) and 0 not in node.shape:
            first, rest = node.args[:1], node.args[1:]
            whole.update(rest if isinstance(node, Gather) else first if isinstance(node, Pad) else node.args)
    return [node for node in toposort(values) if isinstance(node, Check) and node not in whole and 0 not in node.shape]


def _traced(spec: RegionSpec, args: Sequence[Any]) -> tuple[Array, ...]:
    """The function that is traced. It is not a Region method, since `fw.jit` would search `self` for arrays."""
    _, parameters, steps, outputs, writes, _ = spec
    values: list[Any] = [_received(*pair) for pair in zip(parameters, args, strict=False)]
    for position, step in enumerate(steps):
        arguments = mapped(lambda ref: values[ref.position], (step.args, step.kwargs), Ref)
        values.append(_lowered(step, Label.of(step.name, position), *arguments))
    results = [values[ref.position].copy() for ref, _ in outputs]
    needed = [x.node for x in (*results, *(values[new.position] for _, new in writes))]
    checks = _skipped_checks([x.node for x in leaves(values, Array)], needed)
    for dest, new in writes:
        indexing.assign(args[dest.position], None, values[new.position])
    return (*results, *(reductions.all(Array(check)) for check in checks))


def _received(parameter: Parameter, value: Any) -> Any:
    if parameter.dtype is None:
        return value
    if parameter.from_host:
        return casts.convert(value, dt.as_dtype(parameter.dtype))
    lengths = zip(value.extents, parameter.lengths, strict=False)
    is_alike = (value.dtype, value.ndim) == (parameter.dtype, len(parameter.lengths))
    if not is_alike or not all(fixed is None or guards().equal(own, fixed) for own, fixed in lengths):
        raise Unsupported(f"it was traced for {parameter.dtype}{list(parameter.lengths)}, but got {value}.")
    return value.copy()


def _lowered(step: OpCall, label: str, args: Any, kwargs: Any) -> Any:
    op = step.op
    if step.target is custom_ops.WRITE:
        return current().labelled(label, lambda: write(*args))
    if op is None:
        return operator.getitem(*args)
    results = current().labelled(label, lambda: tuple(registry.lower(step.target, op, args, kwargs)))
    returns = step.target._schema.returns
    return results[0] if len(returns) == 1 and isinstance(returns[0].type, torch.TensorType) else results


def _candidates(
    recent: collections.deque[FastPath], arrays: Sequence[Any], numbers: Sequence[Any], settled: Settled
) -> Iterator[FastPath]:
    """The fast paths to try. Usually another layer has just called the region with the same sizes."""
    known = tuple(recent)
    yield from known
    for resized in filter(None, (other.resized(arrays, numbers, settled) for other in known)):
        recent.appendleft(resized)
        yield resized


class Region(Function):
    """The compiled function. `run` takes the parameters, and returns the outputs followed by any checks' results."""

    _defers = False
    _alive: ClassVar[weakref.WeakValueDictionary[str, Region]] = weakref.WeakValueDictionary()

    def __init__(self, spec: RegionSpec, key: str) -> None:
        settings = spec.settings._replace(name=spec.settings.name and key)
        super().__init__(lambda *args: _traced(spec, args), _settings=settings)
        self.spec = spec
        self.eager_runs = 0  # how many calls its kernels have refused
        self._fast_paths: dict[Settled, collections.deque[FastPath]] = {}
        self._loosens = not (spec.settings.tune or spec.settings.batch_invariant)
        # A call takes its device and its framework from its tensors, so a region without any gets a dummy.
        has_tensor = any(parameter.dtype and not parameter.from_host for parameter in spec.parameters)
        self.dummy_args = () if has_tensor else (torch.empty(1, device=spec.device),)

    @classmethod
    def of(cls, spec: RegionSpec) -> Region:
        key = repr((spec, torch.get_default_dtype()))
        region = cls._alive[key] = cls._alive.get(key) or cls(spec, key)
        return region

    def plans(self) -> list[Plan]:
        return [specialization.plan for specialization in self._specializations]

    def _trace(self, scanned: ScannedCall, aliases: Mapping[int, int]) -> Traced:
        return super()._trace(scanned, aliases).laid_out(order for _, order in self.spec.outputs)

    def run(self, *args: Any) -> Sequence[Any]:
        """Runs the kernels. If they refuse the call, as for a bad index, eager runs it or raises its own error."""
        for observe in observers:
            observe(self, args + self.dummy_args)
        try:
            results: Sequence[Any] = self._run(args + self.dummy_args, {})
            return results
        except FATAL_ERRORS:
            raise
        except FusewrightError as error:
            refusal = str(error)
            if RULE_FOR_ENDS in refusal:  # eager does not check a grouped matmul's offsets, and would return garbage
                raise
        results = self.run_eagerly(*args)
        self._end_earlier_work()
        self.eager_runs += 1
        if self.eager_runs == 1:
            log.warning("some fused ops ran in PyTorch instead: %s", refusal)
        return results

    def eager_call_site(self) -> Callable[[tuple[Any, ...], tuple[Any, ...]], Sequence[Any]]:
        """As `CallSite.call`, for a region that cannot be planned."""

        def call(tensors: tuple[Any, ...], numbers: tuple[Any, ...]) -> Sequence[Any]:
            results = self.run_eagerly(*tensors, *numbers)
            self._end_earlier_work()
            return results

        return call

    def _end_earlier_work(self) -> None:
        """The next region relies on a kernel that follows all earlier work. Any launch without PDL is one."""
        torch.zeros(1, device=self.spec.device)

    def run_eagerly(self, *args: Any) -> Sequence[Any]:
        _, parameters, steps, outputs, writes, _ = self.spec
        values = [
            torch.tensor(value, dtype=parameter.dtype, device="cpu") if parameter.from_host else value
            for parameter, value in zip(parameters, args, strict=True)
        ]
        for step in steps:
            positional, named = mapped(lambda ref: values[ref.position], (step.args, step.kwargs), Ref)
            values.append(custom_ops.runnable(step.target)(*positional, **named))
        pairs = [(args[dest.position], values[new.position]) for dest, new in writes]
        for dest, new in [(dest, new.clone()) for dest, new in pairs if new is not dest]:
            dest.copy_(new)
        return [values[ref.position] for ref, _ in outputs]


class CallSite:
    """A faster `Region.run` for one call site, whose layouts seldom change. It takes the tensors, then the numbers."""

    def __init__(self, region: Region, settled: Settled) -> None:
        self.region, self._settled = region, settled
        self._own: FastPath | None = None
        self._recent = region._fast_paths.setdefault(settled, collections.deque(maxlen=_MOST_FAST_PATHS))

    def call(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Any]:
        region, own = self.region, self._own
        arrays = tensors or region.dummy_args
        if not observers:
            try:
                if own and (found := own.call(arrays, numbers)) is not None:
                    return found
                for other in _candidates(self._recent, arrays, numbers, self._settled):
                    if (found := other.call(arrays, numbers)) is not None:
                        self._own = other
                        return found
            except FATAL_ERRORS:
                raise
            except FusewrightError:  # no input has been written yet, and `run` handles the refusal
                pass
        results = region.run(*tensors, *numbers)
        with contextlib.suppress(FusewrightError):
            key, _, scanned = region._scan((*tensors, *numbers, *region.dummy_args), {})
            if len(scanned) == len(numbers) and (binding := region._bindings.get(key)):
                if not binding.specialization.plan.kernels:
                    region._end_earlier_work()
                elif own := FastPath.of(binding, arrays, numbers, self._settled):
                    self._own = own
                    self._recent.appendleft(own)
        return results

    def served(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Served | None:
        """How the call that has just been made with these arguments was run, if a plan's kernels ran it."""
        region, own = self.region, self._own
        with contextlib.suppress(FusewrightError):
            if own and (found := own.served(tensors or region.dummy_args, numbers)):
                return found
            key, views, scanned = region._scan((*tensors, *numbers, *region.dummy_args), {})
            binding = region._bindings.get(key)
            if binding and binding.is_flat and binding.overlap_fits(pointers_of(views)):
                return Served(binding.specialization, binding.symbols, scanned, self._settled)
        return None
