"""Run-time checks for writes to a graph's inputs, which Dynamo's guards do not cover.

AOTAutograd compiles for the way that the first call's inputs share memory, and no guard checks that in a later call.
Nor does it refuse to write an inference tensor. So a graph that writes an input checks both before it runs.
"""

import collections
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch

from fusewright.ir import dtypes as dt
from fusewright.runtime import memory
from fusewright.runtime.memory import HOST, Layout
from fusewright.system.bounded import BoundedCache
from fusewright.torch.metadata import hint
from fusewright.torch.runtime.matching import Matcher, same_overlap

#: The number of sets of input addresses for which a graph caches that they do not overlap.
_MOST_KNOWN = 64
#: A made-up base address for tensors of which only the offsets matter. It is not 0, which stands for freed memory.
ORIGIN = 1 << 48


def byte_layout(x: Any) -> Layout:
    """The tensor's layout as an array of bytes, so that tensors of different dtypes can be compared."""
    size = x.element_size()
    shape = (*map(hint, x.shape), size)
    strides = (*(hint(stride) * size for stride in x.stride()), 1)
    return Layout(dt.uint8, shape, strides, HOST, 1)


def is_symbolic(x: Any) -> bool:
    return not all(type(number) is int for number in (*x.shape, *x.stride(), x.storage_offset()))


def has_memory(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested and not x.is_meta


@functools.lru_cache(maxsize=256)
def _run_overlaps(run: tuple[tuple[int, Layout, bool, Hashable], ...]) -> bool:
    """Each member is an offset, a layout, whether it is written, and a group. They are sorted by offset."""
    reaching: list[tuple[int, int, Layout, bool, Hashable]] = []
    for start, layout, is_written, group in run:
        reaching = [other for other in reaching if other[0] > start]
        for _, other_start, other_layout, is_other_written, other_group in reaching:
            matters = (is_written or is_other_written) and group != other_group
            if matters and memory.overlap((ORIGIN + start, layout), (ORIGIN + other_start, other_layout)):
                return True
        reaching.append((start + layout.span[1], start, layout, is_written, group))
    return False


def overlap(
    addresses: Sequence[int], layouts: Sequence[Layout], written: Collection[int], groups: Sequence[Hashable]
) -> bool:
    """Whether a written tensor shares a byte with a tensor of another group.

    Only tensors whose address ranges form an unbroken run are compared, and the answer for each run is cached.
    """
    runs: list[list[int]] = []
    reached = 0
    for at in sorted(range(len(addresses)), key=addresses.__getitem__):
        if addresses[at] and 0 not in layouts[at].shape:  # FSDP frees a tensor's memory and leaves its shape
            if addresses[at] >= reached:
                runs.append([])
            runs[-1].append(at)
            reached = max(reached, addresses[at] + layouts[at].span[1])
    return any(
        _run_overlaps(tuple((addresses[at] - addresses[run[0]], layouts[at], at in written, groups[at]) for at in run))
        for run in runs
        if len(run) > 1
    )


def inner_values(x: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """What an input is once subclasses are unwrapped, each with its attribute path, as a DTensor's `_local_tensor`."""
    if hasattr(x, "__tensor_flatten__"):
        for name in x.__tensor_flatten__()[0]:
            yield from inner_values(getattr(x, name), (*path, name))
    else:
        yield ".".join(path), x


def _sharing(tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Which tensors share a storage, and the sizes and strides that AOTAutograd relies on when it merges them."""
    by_storage = collections.defaultdict(list)
    for at, x in enumerate(tensors):
        by_storage[x.untyped_storage()._cdata].append(at)
    groups = [group for group in by_storage.values() if len(group) > 1]
    numbers = [length for x in tensors for length in x.shape]
    for group in groups:
        views = [tensors[at] for at in group]
        bases = [x._base for x in views if x._base is not None]
        numbers += [number for x in (*views, *bases) for number in (*x.shape, *x.stride(), x.storage_offset())]
        if not bases:
            numbers.append(views[0].untyped_storage().nbytes())
    return [[(at, tensors[at]._base is None) for at in group] for group in groups], numbers


def _matcher(traced: Sequence[Any]) -> Callable[[tuple[int, ...]], bool]:
    """Returns a test of whether the traced numbers equal the real ones, for some values of their symbols."""
    first = tuple(map(hint, traced))
    expressions = [x.node.expr if isinstance(x, torch.SymInt) else x for x in traced]

    @functools.lru_cache(maxsize=_MOST_KNOWN)
    def matches(numbers: tuple[int, ...]) -> bool:
        if len(numbers) != len(first):
            return False
        pairs = list(zip(expressions, numbers, strict=True))
        values = {x: number for x, number in pairs if not isinstance(x, int) and x.is_Symbol}
        return numbers == first or all((x if isinstance(x, int) else x.subs(values)) == number for x, number in pairs)

    return matches


class InputChecks:
    """The checks for a graph that writes its inputs at the positions `written`.

    `traced` are the fake inputs. With `are_guarded`, Dynamo keeps their static sizes and strides from changing. With
    `are_merged`, AOTAutograd replaced some that share memory with views of one input.
    """

    def __init__(self, traced: Sequence[Any], written: Collection[int], are_guarded: bool, are_merged: bool) -> None:
        parts = [(at, path, part) for at, x in enumerate(traced) for path, part in inner_values(x) if has_memory(part)]
        parts.sort(key=lambda part: bool(part[1]))
        self._plain = [at for at, path, _ in parts if not path]
        self._wrapped = [(at, operator.attrgetter(path)) for at, path, _ in parts if path]
        tensors = [x for _, _, x in parts]
        self._written = frozenset(place for place, (at, _, _) in enumerate(parts) if at in written)
        self._varying = [place for place, x in enumerate(tensors) if not are_guarded or is_symbolic(x)]
        self._layouts = [Layout(dt.uint8, (0,), (1,), HOST, 1) if is_symbolic(x) else byte_layout(x) for x in tensors]
        self._sizes = [layout.span[1] for layout in self._layouts]
        self._groups, numbers = _sharing(tensors) if are_merged else ([], [])
        self._matches = _matcher(numbers)
        self._known = BoundedCache[Any, None](_MOST_KNOWN)
        self._as_before: Matcher | None = None  # a quicker test, for inputs whose sizes do not vary
        self._are_guarded, self._may_be_inference = are_guarded, True

    def _tensors(self, args: Sequence[Any]) -> Sequence[Any]:
        if not self._wrapped:
            return args if len(args) == len(self._plain) else list(map(args.__getitem__, self._plain))
        return [*map(args.__getitem__, self._plain), *(inner(args[at]) for at, inner in self._wrapped)]

    def _share_as_traced(self, args: Sequence[Any]) -> bool:
        tensors = self._tensors(args)
        addresses, layouts = list(map(torch.Tensor.data_ptr, tensors)), list(map(byte_layout, tensors))
        storages = [x.untyped_storage()._cdata for x in tensors]
        groups, numbers = _sharing(tensors)
        is_alike = groups == self._groups and self._matches(tuple(numbers))
        return is_alike and not overlap(addresses, layouts, self._written, storages)

    def _are_disjoint(self, args: Sequence[Any]) -> bool:
        tensors = self._tensors(args)
        if self._as_before and self._as_before(list(tensors)):
            return True
        key = addresses = tuple(map(torch.Tensor.data_ptr, tensors))
        if self._varying:
            key = (addresses, *[(tensors[at].shape, tensors[at].stride()) for at in self._varying])
        elif self._known and not self._as_before:  # from the second call on, so that the first waits for no compiler
            self._as_before = same_overlap(next(iter(self._known.copy())), self._sizes, self._written)
        if key in self._known:
            return True
        layouts, sizes = list(self._layouts), list(self._sizes)
        for at in self._varying:
            x = tensors[at]
            sizes[at] = x.nbytes if x.is_contiguous() else byte_layout(x).span[1]
        # Ranges are disjoint exactly if, in sorted order, each end comes no later than the next start.
        if not all(map(operator.le, sorted(map(operator.add, addresses, sizes)), sorted(addresses)[1:])):
            for at in self._varying:
                layouts[at] = byte_layout(tensors[at])
            if overlap(addresses, layouts, self._written, range(len(addresses))):
                return False
        self._known.store(key, None)
        return True

    def diversion(
        self, inputs: Sequence[Any], eager: Callable[..., Any], overlapping: Callable[..., Any]
    ) -> Callable[..., Any] | None:
        """`overlapping` for a new kind of overlap, `eager` for a write to an inference tensor, and otherwise None."""
        fits = self._share_as_traced if self._groups else self._are_disjoint
        if len(self._layouts) != 1 and not fits(inputs):
            return overlapping
        if self._may_be_inference and not torch.is_inference_mode_enabled():
            tensors = self._tensors(inputs)
            if any(tensors[at].is_inference() for at in self._written):
                return eager
            # Outside inference mode, Dynamo's guards tell inference tensors from others. So one check is enough.
            self._may_be_inference = not self._are_guarded
        return None
