"""Slices, transposes, reshapes, concatenation and rotary position embeddings."""

from __future__ import annotations

from typing import Any

from fusewright.cudnn import enums, strides
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.nodes.operands import require_rank
from fusewright.cudnn.registry import node
from fusewright.cudnn.strides import Form, listed
from fusewright.cudnn.translate import Call, Output, channels_last
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ops import elementwise as el
from fusewright.ops import views
from fusewright.ops.array import Array, described
from fusewright.ops.trace import guards


def _require_same_type(call: Call) -> None:
    if call.format(call.output()) != call.format(call.operand("input")):
        raise GraphError("its output must have the input's data type. Set that on it, or convert with identity.")


def _viewed(call: Call, x: Array, stride: tuple[Any, ...]) -> Output:
    """An output with the view's own strides, or a dense one if those are zero, negative or overlapping."""
    _require_same_type(call)
    form = Form(x.extents, stride)
    return Output(x, stride if form.is_writable else strides.ordered_like(x.extents, form).stride)


@node("::Y", names=["slice"], is_view=True)
def sliced(call: Call, input: Array, slices: list[slice] = []) -> Output:  # noqa: B006
    """A Python slice for each of the first axes. Steps are positive."""
    steps = [1 if span.step is None else span.step for span in slices] + [1] * (input.ndim - len(slices))
    if len(slices) > input.ndim or min(steps, default=1) < 1:
        raise GraphError(f"it takes at most {input.ndim} slices, with positive steps; got {len(slices)}, with {steps}.")
    stride = (old * step for old, step in zip(call.form(call.operand("input")).stride, steps, strict=True))
    return _viewed(call, input[tuple(slices)], tuple(stride))


@node("::Y", is_view=True)
def transpose(call: Call, input: Array, permutation: list[int]) -> Output:
    if sorted(permutation) != list(range(input.ndim)):
        raise GraphError(f"permutation {list(permutation)} must name each of the {input.ndim} axes once.")
    stride = call.form(call.operand("input")).stride
    return _viewed(call, views.permute_dims(input, permutation), tuple(stride[axis] for axis in permutation))


@node("::Y", computes=False, is_view=True)
def reshape(
    call: Call, input: Array, name: str = "", reshape_mode: enums.reshape_mode = enums.reshape_mode.VIEW_ONLY
) -> Output:
    """Reshapes to the output's dim. VIEW_ONLY reads the input's memory with its strides. LOGICAL is row-major."""
    dim, stride = call.output_dim(), call.declared(call.output())[1]
    if not guards().equal(ix.product(dim), ix.product(input.extents)):
        raise GraphError(f"dims {listed(input)} and {listed(dim)} differ in their elements.")
    if reshape_mode is enums.reshape_mode.LOGICAL or 0 in dim:
        _require_same_type(call)
        return channels_last(views.reshape(input, dim))
    old, new = call.form(call.operand("input")), Form(dim, stride) if stride else strides.channels_last(dim)
    runs = [[number for run in form.runs for number in run] for form in (old, new)]
    same = len(runs[0]) == len(runs[1]) and all(guards().holds(host.equal(a, b)) for a, b in zip(*runs, strict=True))
    if not same or not old.is_writable or any(map(call.vectors, (call.operand("input"), call.output()))):
        raise cudnnGraphNotSupportedError(
            "with VIEW_ONLY, the output's strides must reach the same memory as the input's, each element once, "
            "and not as vectors. Set strides that do, or use reshape_mode.LOGICAL."
        )
    walked = views.reshape(views.permute_dims(input, old.order), [dim[axis] for axis in new.order])
    return Output(views.permute_dims(walked, strides.inverse(new.order)), new.stride)


@node("::Y", computes=False)
def concatenate(call: Call, inputs: list[Array], axis: int, in_place_index: int | None = None) -> Output:
    """Joins the inputs along an axis. Every input is copied, so `in_place_index` changes nothing."""
    if not inputs or not 0 <= axis < inputs[0].ndim or not 0 <= (in_place_index or 0) < len(inputs):
        raise GraphError(
            "it needs one input or more, with axis and in_place_index in range; "
            f"got {len(inputs)}, {axis} and {in_place_index}."
        )
    return call.ordered(views.concat([call.format(call.output()).rounded(x) for x in inputs], axis=axis), "inputs")


def _rotated(call: Call, x: Array, freqs: Array, scale: float, size: int, sign: int) -> Array:
    require_rank(4, input=x, freqs=freqs)
    whole = guards().fix(x.extents[3])
    size = size or whole
    half, start = size // 2, whole - size
    if size % 2 or not 0 < size <= whole:
        raise GraphError(f"rope_dim is {size}, and must be even, and within the head's {whole}.")
    if freqs.extents[1:3] != (1, 1) or freqs.shape[0] < x.shape[2] or freqs.shape[3] not in (half, size):
        raise GraphError(f"freqs must have dim [{described(x.extents)[2]}, 1, 1, {size}], got {listed(freqs)}.")
    x, angles = call.wide(x), call.wide(views.sliced(freqs, 0, 0, x.extents[2])[:, 0, 0, :half])
    cos, sin = el.cos(angles) * scale, el.sin(angles) * (scale * sign)
    low, high = x[..., start : start + half], x[..., start + half :]
    return views.concat([x[..., :start] * scale, low * cos - high * sin, high * cos + low * sin], axis=3)


@node("::OUTPUT")
def rope(call: Call, input: Array, freqs: Array, output_scale: float = 1.0, rope_dim: int = 0) -> Output:
    """Rotates the two halves of each head's last `rope_dim` values, or of all, by the angles in freqs' first half."""
    return call.like(_rotated(call, input, freqs, output_scale, rope_dim, 1), "input")


@node("::DX")
def rope_backward(call: Call, dY: Array, freqs: Array, output_scale: float = 1.0, rope_dim: int = 0) -> Output:
    return call.like(_rotated(call, dY, freqs, output_scale, rope_dim, -1), "dY")
