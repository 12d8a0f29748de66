"""Chooses how a GPU brings each operand from global memory into a pipeline stage."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.graph import is_map, is_zero
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import MatmulSpec, Node
from fusewright.ir.scalars import Holds, Read
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.kernel.ir import Element, reads_in, varying
from fusewright.kernel.logic import TRUE, all_of, negated
from fusewright.kernel.passes.vectorize import WORD_BYTES, access_width
from fusewright.kernel.tma import StridedArray, strided_array
from fusewright.schedule.auto.dims import step
from fusewright.templates.matmul.boxes import Boxes, boxes_of
from fusewright.templates.matmul.config import LoadKind, Shape, can_transpose, mma_kind
from fusewright.templates.matmul.dequantizing import WeightTile, weight_tile
from fusewright.templates.scalars import in_vectors

#: The share of steps that are not skipped is estimated from this many.
_MOST_SAMPLES = 256


class Loader(NamedTuple):
    """A `transposed` operand is contiguous along M or N instead of K.

    Unless TMA loads it or it has a `tile`, the contiguous variable of `value` is cut into vectors of `width`. An async
    copy gives zeros for a vector that is not `wanted`.
    """

    kind: LoadKind
    transposed: bool
    width: int
    value: Node
    array: StridedArray | None = None
    wanted: Node = TRUE
    tile: WeightTile | None = None
    boxes: Boxes | None = None  # if TMA loads it, but it is no plain `array`

    @property
    def copied_bytes(self) -> int:
        return self.width * self.value.dtype.itemsize if self.kind == "async copy" else VECTOR_BYTES

    @property
    def has_square_boxes(self) -> bool:
        return bool(self.boxes and self.boxes.is_square)

    def alignment(self, guards: Guards) -> int:
        """The bytes to which TMA's lines are aligned, at the size hints. L2 is slower for one that straddles two."""
        array = self.boxes.array if self.boxes else self.array
        steps = (array.offset, array.strides[1]) if array else ()
        return math.gcd(LINE_BYTES, *(guards.value(x) * self.value.dtype.itemsize for x in steps))

    @property
    def is_fast(self) -> bool:
        return self.kind != "computed" and self.copied_bytes >= 8


def _masked_read(value: Node) -> tuple[Element | None, Node]:
    """The one read that the value is, if it is otherwise zero. Also gives the test, beyond the read's own masks."""
    conditions: list[Index] = []
    wanted = TRUE
    while is_map(value, "where") and any(map(is_zero, value.args[1:])):
        test, chosen, other = value.args
        value = chosen if is_zero(other) else other
        if isinstance(test, Holds) and is_zero(other):
            conditions += test.conditions
        else:
            wanted = all_of(wanted, test if is_zero(other) else negated(test))
    return value if isinstance(value, Read) and set(conditions) <= set(value.when) else None, wanted


def is_mn_major(value: Node, guards: Guards) -> bool:
    """The indices and the mask of a gather have no say."""
    gathers = [read for read in reads_in([value]) if read.args and read is _masked_read(value)[0]]
    steps = [[step(read.at[0], name, guards) for name in ("mn", "k")] for read in gathers or reads_in([value])]
    along_mn, along_k = max(steps, key=lambda both: sum(map(bool, both)), default=(0, 0))
    return 0 < along_mn < along_k or along_k == 0 < along_mn


def _ends_whole(buffer: Buffer, width: int, guards: Guards) -> bool:
    """Whether a vector that is only partly the operand's still lies inside its buffer."""
    end = buffer.size + buffer.spare if buffer.spare != 0 else buffer.address([n - 1 for n in buffer.shape]) + 1
    return ix.content(guards.resolve(end)) % width == 0


def _in_steps(array: StridedArray) -> StridedArray:
    """The array with an axis `in_step` before K, which is one step long and has K's stride.

    A box that starts at a negative `in_step` has zeros for the lines before `k`. So TMA can load a step that is cut
    short by the start of a group.
    """
    (inner, length), *others = array.shape.items()
    shape = {inner: length, "in_step": LINE_BYTES // array.buffer.dtype.itemsize, **dict(others)}
    return array._replace(shape=shape, strides=(*array.strides[:2], *array.strides[1:]))


def _loader(value: Node, extents: dict[str, Index], ragged: str, guards: Guards, target: Target) -> Loader:
    """The first of `extents` is the contiguous variable. A tile may start anywhere along the `ragged` one."""
    (name, extent), *_ = extents.items()
    widest, transposed = 1 if name == ragged else VECTOR_BYTES // value.dtype.itemsize, name == "mn"
    read, wanted = _masked_read(value)
    if read is None or varying([wanted], name):
        width = guards.assume_multiple(extent, widest)
        return Loader("computed", transposed, width, in_vectors([value], name, extent, width, guards)[0])
    may_use_tma = target.has_tma and ragged != name and wanted is TRUE
    if may_use_tma and not read.when and (array := strided_array(read, extents, guards)):
        return Loader("tma", transposed, widest, read, _in_steps(array) if ragged == "k" else array)
    if may_use_tma and not ragged and (boxes := boxes_of(read, extents, guards)):
        return Loader("tma", transposed, widest, read, boxes=boxes)
    for width in (widest >> halvings for halvings in range(widest.bit_length())):
        is_inside = guards.assume_multiple(extent, width) == width or _ends_whole(read.source, width, guards)
        cut = in_vectors([read], name, extent, width, guards)[0]
        is_aligned = isinstance(cut, Read) and access_width(cut, "lane", width) == width
        if is_inside and is_aligned and width * read.dtype.itemsize >= WORD_BYTES:
            return Loader("async copy", transposed, width, cut, wanted=wanted)
    return Loader("computed", transposed, 1, in_vectors([value], name, extent, 1, guards)[0])


def loaders_for(
    values: Sequence[Node], is_b: bool, shape: Sequence[Index], spec: MatmulSpec, guards: Guards, target: Target
) -> tuple[Loader, ...]:
    """For the A operand, or for the B operands, which have one layout in a stage. `shape` includes the batch."""
    dtype, (mn, k) = values[0].dtype, shape[:-3:-1] if is_b else shape[-2:]
    tiles = [weight_tile(value, mn, k, guards) for value in values]
    if all(tiles) and (not spec.grouped or (spec.grouped == "rows" and is_b)):
        return tuple(
            Loader("dequantized", False, 1, value, tile=tile) for value, tile in zip(values, tiles, strict=True)
        )
    transposed = can_transpose(dtype) and is_mn_major(values[0], guards)
    extents = {"mn": mn, "k": k} if transposed else {"k": k, "mn": mn}
    extents |= {f"batch{axis}": extent for axis, extent in enumerate(shape[:-2])}
    ragged = "k" if spec.grouped == "terms" else "mn" if spec.grouped and not is_b else ""
    return tuple(_loader(value, extents, ragged, guards, target) for value in values)


def step_conditions(loaders: Sequence[Loader]) -> tuple[Index, ...]:
    """A step is skipped unless each of these is below 0, since all operands are then zero.

    That happens in a strided convolution's data gradient, for the taps that a phase does not have.
    """
    boxes = [loader.boxes for loader in loaders if loader.boxes]
    if len(boxes) < len(loaders) or len({x.run for x in boxes}) > 1:
        return ()
    return tuple(x for x in boxes[0].when if "mn" not in ix.variables(x) and all(x in other.when for other in boxes))


def with_loaders(shape: Shape, a: Loader, b: Loader, batch: Sequence[Index], guards: Guards, target: Target) -> Shape:
    """The shape, with all that the cost model needs to know of how its operands load."""
    density, transposes = 1.0, a.transposed or b.transposed
    if a.boxes and (conditions := step_conditions([a, b])):
        ranges = {f"batch{axis}": range(guards.value(extent)) for axis, extent in enumerate(batch)}
        ranges["k"] = range(0, shape.depth, guards.value(a.boxes.run))
        points = itertools.islice(itertools.product(*ranges.values()), _MOST_SAMPLES)
        samples = (guards.hints | dict(zip(ranges, point, strict=True)) for point in points)
        density = statistics.mean(all(ix.evaluate(x, sample) < 0 for x in conditions) for sample in samples)
    return shape._replace(
        mma=mma_kind(shape.dtype, True, target, transposes) if shape.mma == "async" else shape.mma,
        b_transposed=b.transposed,
        transposes=transposes,
        loaders=(a.kind, b.kind),
        copied_bytes=(a.copied_bytes, b.copied_bytes),
        alignments=(a.alignment(guards), b.alignment(guards)),
        square_boxes=(a.has_square_boxes, b.has_square_boxes),
        has_windows=any(x.kind == "async copy" or (x.boxes and x.boxes.offsets) for x in (a, b)),
        density=density,
    )
