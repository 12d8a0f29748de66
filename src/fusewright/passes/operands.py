"""Where a matmul's operands come from: memory as it is, arithmetic in the matmul's loads, or a copy that loads fast."""

import itertools
import math
from collections.abc import Sequence

from fusewright.fusion.cost import typical_bytes
from fusewright.fusion.layouts import in_order
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import cost as instruction_count
from fusewright.ir.graph import is_map, is_zero, viewed
from fusewright.ir.nodes import (
    Anchor,
    Broadcast,
    Gather,
    InOrder,
    Input,
    Iota,
    Matmul,
    Node,
    Pad,
    Permute,
    View,
    Window,
)
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel.ir import reads_in
from fusewright.kernel.passes.vectorize import access_width
from fusewright.passes.rewriting import Rewriter
from fusewright.passes.weights import fix_sizes, packed_operand
from fusewright.templates.matmul import config, cost
from fusewright.templates.matmul.loaders import Loader, loaders_for, with_loaders
from fusewright.templates.matmul.problem import lengths_of, operand_element
from fusewright.templates.scalars import Scalars

#: An operand is computed as it is loaded if that takes at most this many instructions, and if the other operand is so
#: narrow that few tiles need it.
_CHEAP, NARROW = 24, 128
#: Loading one element at a time for this many steps costs less than the launch of a copy.
_FEW_STEPS = 3
#: Views and pads count as no work, so their number has a limit of its own.
_MOST_NODES = 256


def cheaply_from(source: Node, stored: Sequence[Node]) -> list[Node] | None:
    """The inputs that a value is computed from, if that takes little work and no other materialised node."""
    nodes, work = [source], 0
    for node in nodes:
        work += instruction_count(node)
        if work > _CHEAP or len(nodes) > _MOST_NODES or isinstance(node, Anchor) or node in stored:
            return None
        nodes += (arg for arg in dict.fromkeys(node.args) if arg not in nodes)
    return [node for node in nodes if isinstance(node, Input)]


class Operands:
    """Decides how each of one matmul's operands is loaded."""

    def __init__(self, matmul: Matmul, rewriter: Rewriter) -> None:
        self.matmul, self.layouts, self.stored = matmul, rewriter.layouts, rewriter.stored
        self.rewriter, self.guards, self.target = rewriter, rewriter.guards, rewriter.target
        self._sizes = config.shape_of(matmul.spec, matmul.args[0].dtype, lengths_of(matmul), self.guards, self.target)
        self.loaders: dict[bool, Loader] = {}
        for is_b in (False, True):
            self._load_as(is_b, "tma")
        waves = math.ceil(self.shape.batch * self.shape.rows * self.shape.columns / (NARROW**2 * self.target.sm_count))
        self.is_tiny = waves * self.shape.steps <= _FEW_STEPS

    def _source(self, node: Node) -> tuple[Node, bool]:
        """What lies under an operand's views and its zero padding, and whether a window repeats its elements."""
        repeats = False
        while node not in self.stored and (isinstance(node, View) or (isinstance(node, Pad) and is_zero(node.args[1]))):
            node, repeats = node.args[0], repeats or isinstance(node, Window)
        return node, repeats

    def _loads(self, is_b: bool, sources: Sequence[Node]) -> tuple[bool, bool]:
        """Whether an operand loads fast from these arrays, and whether its tiles are then transposed."""
        operand, trial = self.matmul.args[is_b], self.guards.trial()
        scalars = Scalars({node: self.layouts.likely_buffer(node) for node in sources}, [operand], trial)
        try:
            value = operand_element(scalars, operand, is_b)
        except ScheduleError:  # it has too many views to inline, and some of them will be stored
            return False, False
        if not self.target.is_gpu:
            return any(ix.slope(read.at[0], name) == 1 for read in reads_in([value]) for name in ("mn", "k")), False
        (loader,) = loaders_for([value], is_b, operand.shape, self.matmul.spec, trial, self.target)
        self.guards.adopt(trial)
        self.loaders[is_b] = loader
        in_vectors = any(access_width(read, "lane", loader.width) > 1 for read in reads_in([loader.value]))
        return loader.is_fast or (loader.kind == "computed" and in_vectors), loader.transposed

    def _gathered_from(self, source: Node) -> list[Node] | None:
        """For a gather of whole rows, some of which may be masked to zeros: its table, its indices and its masks."""
        masks = []
        while is_map(source, "where") and source not in self.stored and any(map(is_zero, source.args[1:])):
            mask, chosen, other = source.args
            masks.append(mask)
            source = chosen if is_zero(other) else other
        if not isinstance(source, Gather) or source in self.stored:
            return None
        lookups = [node for node in (*masks, *source.args[1:]) if not isinstance(node, Iota)]
        if not all(isinstance(node, Broadcast) for node in lookups):
            return None
        return [node for node in (self._source(source.args[0])[0], *map(viewed, lookups)) if node.shape]

    def _copied(self, is_b: bool, transposed: bool) -> Node:
        """A copy with aligned rows, made once for a whole batch that repeats it."""
        operand = self.matmul.args[is_b]
        is_repeated = isinstance(operand, Broadcast) and operand.args[0].shape[-2:] == operand.shape[-2:]
        alone, whole = operand.args[0] if is_repeated else operand, LINE_BYTES // operand.dtype.itemsize
        *batch, outer, inner = range(len(operand.shape))
        if self.target.is_gpu and self.shape.grouped == "terms":  # vectors cannot run along an axis that groups cut
            transposed = config.can_transpose(operand.dtype)
        elif self.shape.grouped == "rows" and not is_b:
            transposed = False
        outer, inner = (outer, inner) if is_b == transposed else (inner, outer)
        pitch = self.guards.extent(ix.ceil_div(alone.shape[inner], whole)) * whole
        axes = (*batch, outer, inner)
        if isinstance(alone, Permute):  # so that a matrix and its transpose share a copy
            self.stored.append(in_order(alone.args[0], InOrder(tuple(alone.axes[axis] for axis in axes), pitch)))
            copied: Node = alone.with_args(self.stored[-1:])
        else:
            self.stored.append(copied := in_order(alone, InOrder(axes, pitch)))
        return operand.with_args([copied]) if is_repeated else copied

    def _dequantizes(self, is_b: bool) -> bool:
        """Whether the operand is a packed weight that the matmul is to dequantise. Its layout is then fixed."""
        packed = packed_operand(self.matmul, is_b, self.rewriter)
        if not packed:
            return False
        may_store = self.target.is_gpu and (self.shape.columns, self.shape.rows)[is_b] > NARROW
        if may_store and not cost.is_worth_dequantizing(self.shape, is_b, packed.moved_bytes, self.target):
            return False
        fix_sizes(packed.sizes, self.guards)
        return True

    def _load_as(self, is_b: bool, kind: config.LoadKind, transposed: bool = False) -> None:
        operand = self.matmul.args[is_b]
        self.loaders[is_b] = Loader(kind, transposed, VECTOR_BYTES // operand.dtype.itemsize, operand)

    @property
    def shape(self) -> config.Shape:
        """The matmul for the cost model, with the loaders that have been chosen so far."""
        batch = self.matmul.args[0].shape[:-2]
        return with_loaders(self._sizes, self.loaders[False], self.loaders[True], batch, self.guards, self.target)

    def _prepared(self, is_b: bool) -> Node:
        operand = self.matmul.args[is_b]
        (source, repeats), is_narrow = self._source(operand), (self.shape.columns, self.shape.rows)[is_b] <= NARROW
        arrays = self._gathered_from(source) if self.shape.grouped else None
        if arrays and self._loads(is_b, arrays)[0]:
            self.stored += (node for node in arrays if node.args)
            return operand
        if self._dequantizes(is_b):
            self._load_as(is_b, "dequantized")
            return operand
        may_compute = is_narrow and not repeats and not isinstance(source, Input)
        inputs = cheaply_from(source, self.stored) if may_compute else None
        is_computed = inputs is not None and (self.is_tiny or self._loads(is_b, inputs)[0])
        if is_computed:
            self._load_as(is_b, "computed")
            return operand
        is_fast, transposed = self._loads(is_b, [source])
        if not (is_fast or repeats or self.is_tiny or (is_narrow and not self.target.is_gpu)):
            self._load_as(is_b, "tma" if self.target.has_tma else "async copy", transposed)
            return self._copied(is_b, transposed)
        if not isinstance(source, Input):
            self.stored.append(source)
        return operand

    def _may_gain_from_copy(self, is_b: bool) -> bool:
        """TMA is faster with aligned rows, and the fastest MMAs need TF32 to be contiguous along K."""
        loader, spec = self.loaders[is_b], self.matmul.spec
        if spec.grouped or self._source(self.matmul.args[is_b])[1]:
            return False
        return (spec.tf32 and loader.transposed) or loader.alignment(self.guards) < LINE_BYTES

    def _load_copy(self, is_b: bool) -> None:
        transposed = self.loaders[is_b].transposed and not (self.matmul.spec.tf32 and not self.matmul.spec.grouped)
        self._load_as(is_b, "tma" if self.target.has_tma else "async copy", transposed)

    def _microseconds(self, copied: Sequence[bool]) -> float:
        """The time of copies of these operands, and of the matmul that then reads them."""
        loaders = dict(self.loaders)
        for is_b in copied:
            self._load_copy(is_b)
        shape, self.loaders = self.shape, loaders
        sizes = (typical_bytes(viewed(self.matmul.args[is_b]), self.guards) for is_b in copied)
        return sum(cost.copy_microseconds(2 * size) for size in sizes) + cost.best_microseconds(shape, self.target)

    def prepared(self) -> list[Node]:
        """A and B, as the matmul is to read them."""
        count, both = len(self.stored), [self._prepared(is_b) for is_b in (False, True)]
        sides = [is_b for is_b in (False, True) if self._may_gain_from_copy(is_b)]
        options = [option for size in range(len(sides) + 1) for option in itertools.combinations(sides, size)]
        if not sides or not (copied := min(options, key=self._microseconds)):
            return both
        del self.stored[count:]
        for is_b in copied:
            self._load_copy(is_b)
        return [
            self._copied(x, self.loaders[x].transposed) if x in copied else self._prepared(x) for x in (False, True)
        ]
