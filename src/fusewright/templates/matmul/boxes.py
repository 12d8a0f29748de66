"""TMA for an operand whose M, N or K merges several axes of an array, as a convolution's windows and weights do.

Each of `mn` and `k` is cut into the digits that the operand's address divides it into. In tiled mode, a box lies within
the innermost digit of both. In im2col mode, its lines are consecutive pixels, which run on through the outer digits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel.ir import Element
from fusewright.kernel.tma import StridedArray, legal_array
from fusewright.templates.scalars import LONGEST

#: In im2col mode: the most spatial axes, the bits that they share for their corners or offsets, and the longest stride.
_MOST_SPATIAL_AXES, _CORNER_BITS, _LONGEST_TRAVERSAL = 3, 16, 8


class Boxes(NamedTuple):
    """A box's coordinates and filter offsets, as formulas in the `mn`, `k` and batch of its first element.

    The whole box is zero unless each of `when` is below 0. Those tests hold alike for `run` consecutive values of K.
    """

    array: StridedArray
    origin: dict[str, Index]
    offsets: tuple[Index, ...]
    when: tuple[Index, ...]
    run: Index
    is_square: bool  # whether a box must start at a multiple of its width along `mn`, and cover no more than that


class _Digit(NamedTuple):
    name: str
    extent: Index
    formula: Index  # in the variable that it is a digit of

    @property
    def variable(self) -> Index:
        return ix.variable(self.name, self.extent)


def _unit(x: Index, name: str) -> Index | None:
    """If x is some adjacent digits of a variable, how much of the variable its lowest digit counts."""
    match ix.terms(x):
        case [((atom,), 1)] if not atom.args:
            return 1 if atom.name == name else None
        case [((atom,), 1)] if inner := _unit(atom.args[0], name):
            return inner * atom.args[1] if atom.op == "//" else inner
    return None


def _cuts(x: Index, name: str) -> Iterator[Index]:
    for atom in (atom for atom in ix.atoms(x) if atom.args):
        yield from _cuts(atom.args[0], name)
        if unit := _unit(atom.args[0], name):
            yield unit * atom.args[1]


def _digits(read: Element, name: str, extent: Index, guards: Guards) -> list[_Digit] | None:
    """The innermost comes first. None unless each cut divides the next one."""
    found = {cut for x in (*read.at, *read.when) for cut in _cuts(x, name)} - {1, extent}
    cuts, whole, digits = [1, *sorted(found, key=guards.value), extent], ix.variable(name, extent), []
    for number, (low, high) in enumerate(itertools.pairwise(cuts)):
        if (length := ix.exact_quotient(high, low)) is None:
            return None
        digits.append(_Digit(f"{name}_digit{number}", length, whole // low % length))
    return digits


def _joined(digits: Sequence[_Digit]) -> Index:
    total: Index = 0
    for digit in reversed(digits):
        total = total * digit.extent + digit.variable
    return total


class _Spatial(NamedTuple):
    """An axis of an im2col tensor map. The coordinate and the offset are formulas in the digits."""

    length: Index
    stride: Index
    lower: int
    upper: Index
    step: int
    coordinate: Index
    offset: Index


class _Matcher:
    """`along` has the digits of the contiguous variable, and `across` those of the variable that counts lines."""

    def __init__(self, read: Element, digits: dict[str, list[_Digit]], batch: Mapping[str, Index], guards: Guards):
        self.read, self.batch, self.guards = read, batch, guards
        self.digits, (self.along, self.across) = digits, digits.values()
        joined = {name: _joined(own) for name, own in digits.items()}
        self.address = ix.substitute(guards.resolve(read.at[0]), joined)
        self.conditions = ix.conditions(ix.substitute(guards.resolve(x), joined) for x in read.when)
        self.width, self.vector = (size // read.dtype.itemsize for size in (LINE_BYTES, VECTOR_BYTES))

    def _holds_boxes(self, digits: Sequence[_Digit]) -> bool:
        return len(digits) == 1 or self.guards.assume_multiple(digits[0].extent, self.width) == self.width

    def _about(self, *digits: _Digit) -> list[Index]:
        return [x for x in self.conditions if not ix.variables(x).isdisjoint(digit.name for digit in digits)]

    def _range(self, position: Index, span: Index, conditions: Sequence[Index]) -> tuple[int, Index] | None:
        """The range in which the conditions keep a position, if they do nothing else."""
        begin, ends = 0, []
        for x in conditions:
            if not ix.varies(position - x):
                ends.append(position - x)
            elif isinstance(below := x + position, int):
                begin = max(begin, below + 1)
            else:
                return None
        end = ends.pop() if ends else span
        for other in ends:
            end = self.guards.minimum(end, other)
        return (begin, end) if self.guards.at_most(begin + 1, end) else None

    def _length(self, digit: _Digit) -> Index | None:
        """The part of an innermost digit's extent that is not padding."""
        found = self._range(digit.variable, digit.extent, self._about(digit))
        return found[1] if found and found[0] == 0 else None

    def _boxes(
        self, array: StridedArray | None, origin: Sequence[Index], offsets: Sequence[Index], within: Sequence[_Digit]
    ) -> Boxes | None:
        """The digits `within` vary inside one box."""
        if array is None:
            return None
        formulas = {digit.name: digit.formula for digit in (*self.along, *self.across)}
        uniform = [x for x in self.conditions if x not in self._about(*within)]
        origin, offsets, when = (tuple(ix.substitute(x, formulas) for x in xs) for xs in (origin, offsets, uniform))
        is_square = any(digit not in within for digit in self.digits["mn"])
        coordinates = dict(zip(array.shape, origin, strict=True))
        return Boxes(array, coordinates, offsets, when, self.guards.resolve(self.digits["k"][0].extent), is_square)

    def tiled(self) -> Boxes | None:
        """All outer digits and the batch share a third axis, whose stride is one vector."""
        inner, line, guards = self.along[0], self.across[0], self.guards
        stride, lengths = ix.slope(self.address, line.name), [self._length(digit) for digit in (inner, line)]
        if (
            ix.slope(self.address, inner.name) != 1
            or not stride
            or ix.varies(stride)
            or not lengths[0]
            or not lengths[1]
        ):
            return None
        rest, buffer = self.address - inner.variable - stride * line.variable, self.read.source
        if not (self._holds_boxes(self.along) and self._holds_boxes(self.across)):
            return None
        vectors = buffer.address([n - 1 for n in buffer.shape]) // self.vector + 1
        is_forward = all(ix.nonnegative(step) for step in buffer.strides)
        if (
            not is_forward
            or guards.assume_multiple(rest, self.vector) < self.vector
            or not guards.allows(vectors, LONGEST)
        ):
            return None
        shape = {"inner": lengths[0], "line": lengths[1], "rest": vectors}
        array = legal_array(buffer, 0, shape, (1, stride, self.vector), guards)
        return self._boxes(
            array, (inner.variable, line.variable, guards.resolve(rest) // self.vector), (), (inner, line)
        )

    def _spatial(self, pixel: _Digit, tap: _Digit | None, bits: int) -> _Spatial | None:
        stride = ix.slope(self.address, pixel.name)
        apart = ix.slope(self.address, tap.name) if tap else stride
        taps, number = (tap.extent, tap.variable) if tap else (1, 0)
        if apart and ix.nonnegative(-apart):  # a data gradient reverses the filter
            apart, number = -apart, taps - 1 - number
        if not stride or not apart or any(len(ix.terms(x)) > 1 or not ix.nonnegative(x - 1) for x in (stride, apart)):
            return None
        unit = ix.common_factor(stride, apart)
        steps = [x for x in (ix.slope(x, pixel.name) for x in self._about(pixel)) if isinstance(x, int) and x]
        unit = ix.common_factor(unit, ix.exact_quotient(stride, math.lcm(*steps)) or unit)  # as its bounds count
        step, dilation = stride // unit, apart // unit
        if not (isinstance(step, int) and isinstance(dilation, int) and isinstance(taps, int)) or ix.varies(unit):
            return None
        last, reach = (pixel.extent - 1) * step, (taps - 1) * dilation
        found = self._range(pixel.variable * step + number * dilation, last + reach + 1, self._about(pixel))
        if not found or step > _LONGEST_TRAVERSAL or reach >> bits:
            return None
        (begin, end), most = found, 1 << bits - 1
        upper = last - end + 1
        if begin > most or not (self.guards.at_most(-most, upper) and self.guards.at_most(upper, most - 1)):
            return None
        return _Spatial(end - begin, unit, -begin, upper, step, pixel.variable * step - begin, number * dilation)

    def _im2col(self, taps: Sequence[_Digit | None]) -> Boxes | None:
        """Pairs each of the pixels' digits with the tap at its position. A digit that is left over counts images."""
        channel, guards = self.along[0], self.guards
        image = self.across[-1] if len(taps) < len(self.across) else _Digit("image", 1, 0)
        found = [self._spatial(*pair, _CORNER_BITS // len(taps)) for pair in zip(self.across, taps, strict=False)]
        axes, channels = [axis for axis in found if axis], self._length(channel)
        image_stride = ix.slope(self.address, image.name) if image.extent != 1 else self.vector
        if len(axes) < len(found) or self._about(image) or not channels or not image_stride or ix.varies(image_stride):
            return None
        inside = sum(axis.stride * (axis.coordinate + axis.offset) for axis in axes) + image_stride * image.variable
        rest = self.address - inside - channel.variable
        if not ix.variables(rest) <= self.batch.keys():
            return None
        offset = ix.substitute(rest, dict.fromkeys(self.batch, 0))
        group = rest - offset  # the groups of channels lie side by side, so none can be padded with zeros
        is_whole = channels == channel.extent and ix.content(guards.resolve(channels)) % self.width == 0
        slopes = [ix.slope(group, name) for name in self.batch]
        if group != 0 and not (is_whole and all(x is not None and ix.nonnegative(x) for x in slopes)):
            return None
        channels += ix.substitute(group, {name: extent - 1 for name, extent in self.batch.items()})
        if guards.assume_multiple(group, self.vector) < self.vector or not guards.allows(channels, LONGEST):
            return None
        shape = {"channel": channels, **{f"spatial{i}": x.length for i, x in enumerate(axes)}, "image": image.extent}
        array = legal_array(self.read.source, offset, shape, (1, *(x.stride for x in axes), image_stride), guards)
        array = array and array._replace(im2col=tuple(n for x in axes for n in (x.lower, x.upper, x.step)))
        origin = channel.variable + group, *(axis.coordinate for axis in axes), image.variable
        return self._boxes(array, origin, [axis.offset for axis in axes], (channel, *self.across))

    def im2col(self) -> Boxes | None:
        taps = self.along[1:]
        if not self._holds_boxes(self.along):
            return None
        for count in (len(self.across) - 1, len(self.across)):
            if max(1, len(taps)) <= count <= _MOST_SPATIAL_AXES:
                for order in dict.fromkeys(itertools.permutations([*taps, *[None] * (count - len(taps))])):
                    if found := self._im2col(order):
                        return found
        return None


def boxes_of(read: Element, extents: Mapping[str, Index], guards: Guards) -> Boxes | None:
    """`extents` has every variable of the address. The first two are those of a tile, with the contiguous one first."""
    names, digits, trial = list(extents), {}, guards.trial()
    for name in names[:2]:
        if read.args or extents[name] == 1 or not (found := _digits(read, name, guards.resolve(extents[name]), guards)):
            return None
        digits[name] = found
    matcher = _Matcher(read, digits, {name: extents[name] for name in names[2:]}, trial)
    if boxes := matcher.tiled() or matcher.im2col():
        guards.adopt(trial)
    return boxes
