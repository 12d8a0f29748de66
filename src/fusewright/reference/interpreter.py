"""The meaning of each primitive, in NumPy. Floats are computed in float64, then rounded."""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir import nodes
from fusewright.ir.attention import Attention
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import Graph, constant_value, toposort
from fusewright.ir.nodes import Node
from fusewright.ir.scan import Scan, ScanSpec, bound, evaluated
from fusewright.ir.scatter import ScatterReduce, SegmentReduce
from fusewright.ir.sorting import Search, Sort
from fusewright.ops.casts import finfo
from fusewright.reference import attention, matmul, scatter, sorting
from fusewright.reference.scan import Arrays, by_doubling

Values = NDArray[Any]
T = TypeVar("T")


def widened(x: Values) -> Values:
    if x.dtype.names:
        return x.astype(dt.TRIPLES[dt.float64].numpy, copy=False)
    return x.astype(np.float64, copy=False) if dt.as_dtype(x.dtype).kind in "fc" else x


def convert(x: Values, dtype: DType) -> Values:
    """The `cast` primitive."""
    if dtype.kind in "iu" and x.dtype.kind == "f":
        least, greatest = dt.limits(dtype)
        whole = np.trunc(np.nan_to_num(widened(x), nan=0))
        too_great = whole >= float(greatest + 1)  # a power of two, so exact
        inside = np.where(too_great, 0, np.maximum(whole, float(least))).astype(dtype.numpy)
        return np.where(too_great, dtype.numpy.type(greatest), inside)
    if dt.is_float8(dtype):
        greatest = finfo(dtype).max
        x = np.clip(x, -greatest, greatest)
    return x.astype(dtype.numpy)


@dataclass(frozen=True)
class Interpreter:
    """With `rounds` off, floats stay float64 whatever their declared dtype."""

    inputs: Sequence[Values]
    symbols: Mapping[str, Any]
    rounds: bool = True

    def step(self, node: Node, args: Sequence[Values]) -> Values:
        shape = tuple(ix.evaluate(length, self.symbols) for length in node.shape)
        result = np.asarray(self._compute(node, args, shape))
        wide = {"f": dt.float64, "t": dt.TRIPLES[dt.float64]}.get(node.dtype.kind, node.dtype)
        return result.astype((node.dtype if self.rounds else wide).numpy, copy=False)

    def _compute(self, node: Node, args: Sequence[Values], shape: tuple[int, ...]) -> Any:
        match node:
            case nodes.Input():
                return self.inputs[node.position]
            case nodes.Scalar():
                return np.array(self.symbols[node.symbol], node.dtype.numpy)
            case nodes.Constant():
                return constant_value(node)
            case nodes.Iota():
                return np.broadcast_to(np.indices(shape, sparse=True)[node.axis], shape)
            case nodes.Map():
                return node.primitive.reference(*map(widened, args))
            case nodes.Cast():
                return args[0] if node.dtype.kind == "f" and not self.rounds else convert(args[0], node.dtype)
            case nodes.Bitcast():
                return args[0].astype(node.args[0].dtype.numpy).view(node.dtype.numpy)
            case nodes.Check():
                if not args[0].all():
                    raise node.failure.error(node.failure.message)
                return args[0]
            case nodes.Pack():
                return np.rec.fromarrays(list(args)).view(np.ndarray)
            case nodes.Field():
                return args[0][f"f{node.position}"]
            case nodes.Copy():
                return args[0]
            case nodes.Broadcast():
                return np.broadcast_to(args[0], shape)
            case nodes.Permute():
                return args[0].transpose(node.axes)
            case nodes.Reshape():
                return args[0].reshape(shape)
            case nodes.Slice():
                runs = zip(node.starts, node.steps, shape, strict=True)
                places = (ix.evaluate(start, self.symbols) + step * np.arange(n) for start, step, n in runs)
                return args[0][np.ix_(*places)]
            case nodes.Pad():
                result, starts = args[1].copy(), [ix.evaluate(start, self.symbols) for start in node.starts]
                result[tuple(slice(start, start + n) for start, n in zip(starts, args[0].shape, strict=True))] = args[0]
                return result
            case nodes.Gather():
                return args[0][tuple(args[1:])]
            case ScatterReduce() | SegmentReduce():
                totals = scatter.combined(node, list(map(widened, args)), node.mode)
                return convert(totals, node.dtype) if self.rounds else totals
            case nodes.Scatter():
                return _scatter(node.mode, *args)
            case nodes.Reduce():
                return fold(node, widened(args[0]))
            case nodes.Matmul() | nodes.Conv():
                return matmul.multiply(node, list(map(widened, args)), shape)
            case Sort():
                indices = sorting.sorting_indices(node, widened(args[0]))[..., : shape[-1]]
                return indices if node.result == "indices" else np.take_along_axis(args[0], indices, -1)
            case Search():
                return sorting.search(node, *args)
            case Scan():
                return self._scan(node.spec, args)[node.result]
            case Attention():
                return interpret(attention.written_out(node, self.symbols), args, self.symbols, self.rounds)[0]
        raise AssertionError(f"unknown primitive {node.op}")

    def _scan(self, spec: ScanSpec, members: Arrays) -> Arrays:
        step = replace(self, rounds=False).step

        def combine(left: Arrays, right: Arrays) -> Arrays:
            return evaluated(spec.combine, bound(spec, left, right), step)

        return by_doubling(spec, list(map(widened, members)), combine)


def _scatter(mode: str, base: Values, value: Values, mask: Values, *coordinates: Values) -> Values:
    result, places = base.copy()[None], (np.zeros(mask.sum(), int), *(axis[mask] for axis in coordinates))
    if mode == "set":
        result[places] = value[mask]
    else:
        (np.maximum if mode == "max" else np.add).at(result, places, value[mask])
    return result[0, ...]


def fold(node: nodes.Reduce, x: Values) -> Values:
    """Reduces pairwise, with the same function that the elementwise op uses."""
    combine, identity, axes = node.reduction
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    x = x.reshape(*x.shape[: -len(axes)], -1)
    while x.shape[-1] > 1:
        half = x.shape[-1] // 2
        x = np.concatenate([combine.reference(x[..., :half], x[..., half : 2 * half]), x[..., 2 * half :]], -1)
    return np.asarray(combine.reference(np.asarray(constant_value(identity), x.dtype), x[..., 0]))


def walk(graph: Graph, step: Callable[[Node, Sequence[T]], T]) -> list[T]:
    """Evaluates the graph's results, dropping each value after its last use."""
    order = toposort(graph.results)
    uses = collections.Counter([*graph.results, *(arg for node in order for arg in node.args)])
    values: dict[Node, T] = {}
    with np.errstate(all="ignore"):
        for node in order:
            values[node] = step(node, [values[arg] for arg in node.args])
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
    return [values[node] for node in graph.results]


def interpret(graph: Graph, inputs: Sequence[Values], symbols: Mapping[str, Any], rounds: bool = True) -> list[Values]:
    """The graph's outputs, then the new value of each written input."""
    return walk(graph, Interpreter(inputs, symbols, rounds).step)
