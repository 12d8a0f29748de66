"""Depthwise causal convolutions on the addresses of row-major arrays. `ops` gives their shapes."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.cudnn import handles
from fusewright.cudnn.arguments import integers
from fusewright.cudnn.enums import data_type, reduction_mode, reshape_mode
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.graphs import pygraph
from fusewright.cudnn.tensors import tensor
from fusewright.runtime.memory import Device, device_of

#: By their numbers in cuDNN's C interface.
_DATA_TYPES = {0: data_type.FLOAT, 1: data_type.DOUBLE, 2: data_type.HALF, 9: data_type.BFLOAT16}
_IDENTITY, _SILU = 0, 1
_Sizes = tuple[int, ...]
#: A tensor's dim and stride.
_Form = tuple[list[int], list[int]]
#: Adds the nodes to a graph, and returns the tensors in the order of their addresses. It also takes the sizes, the
#: activation, and for a backward pass the data type of the parameters' gradients.
_Describe = Callable[[pygraph, _Sizes, int, data_type | None], list[tensor]]


def _row_major(a: int, b: int, c: int) -> _Form:
    return [a, b, c], [b * c, c, 1]


def _causal(taps: int) -> dict[str, Any]:
    return {"pre_padding": [taps - 1], "post_padding": [0], "stride": [1], "dilation": [1]}


def _output(item: tensor, form: _Form, declared: data_type = data_type.NOT_SET) -> tensor:
    return item.set_output(True).set_dim(form[0]).set_stride(form[1]).set_data_type(declared)


def _single(g: pygraph, image: _Form, filters: _Form, activation: int, dweight_type: data_type | None) -> list[tensor]:
    vector, causal = _row_major(1, image[0][1], 1), _causal(filters[0][2])
    x, weight, bias = g.tensor(*image, name="x"), g.tensor(*filters, name="weight"), g.tensor(*vector, name="bias")
    y = g.bias(g.conv_fprop(x, weight, **causal), bias)
    if dweight_type is None:
        return [x, weight, bias, _output(g.swish(y) if activation else y, image)]
    dy = g.tensor(*image, name="dy")
    dconv = g.swish_backward(dy, y) if activation else dy
    dx = _output(g.conv_dgrad(dconv, weight, **causal), image)
    dweight = _output(g.conv_wgrad(x, dconv, **causal), filters, dweight_type)
    dbias = _output(g.reduction(dconv, reduction_mode.ADD), vector, dweight_type)
    return [x, weight, bias, dy, dx, dweight, dbias]


def _channels_first(g: pygraph, sizes: _Sizes, activation: int, dweight_type: data_type | None) -> list[tensor]:
    batch, dim, length, taps = sizes
    return _single(g, _row_major(batch, dim, length), _row_major(dim, 1, taps), activation, dweight_type)


def _channels_last(g: pygraph, sizes: _Sizes, activation: int, dweight_type: data_type | None) -> list[tensor]:
    batch, dim, length, taps = sizes
    image, filters = ([batch, dim, length], [length * dim, 1, dim]), ([dim, 1, taps], [1, 1, dim])
    return _single(g, image, filters, activation, dweight_type)


def _interleaved(g: pygraph, parts: Sequence[tensor], batch: int, dim: int, length: int) -> tensor:
    """Joins several images [B, D, L] into one, in which their channels alternate."""
    split = [g.reshape(part, reshape_mode=reshape_mode.LOGICAL).set_dim([batch, dim, 1, length]) for part in parts]
    joined: tensor = g.reshape(g.concatenate(split, 2), reshape_mode=reshape_mode.LOGICAL)
    return joined.set_dim([batch, len(parts) * dim, length])


def _back_to_back(g: pygraph, sizes: _Sizes, _: int, dweight_type: data_type | None) -> list[tensor]:
    batch, dim, length, proj_taps, mixer_taps = sizes
    wide, image, vector = _row_major(batch, 3 * dim, length), _row_major(batch, dim, length), _row_major(1, dim, 1)
    proj_form, mixer_form = _row_major(3 * dim, 1, proj_taps), _row_major(dim, 1, mixer_taps)
    forms = {"x": wide, "weights_proj": proj_form, "weights_mixer": mixer_form, "skip_bias": vector}
    x, proj, mixer, skip = inputs = [g.tensor(*form, name=name) for name, form in forms.items()]
    projected = g.conv_fprop(x, proj, **_causal(proj_taps))
    v, q, k = (g.slice(projected, [slice(None), slice(at, None, 3)]) for at in range(3))
    gated = g.mul(q, k)
    if dweight_type is None:
        mixed = g.add(g.conv_fprop(gated, mixer, **_causal(mixer_taps)), g.mul(gated, skip))
        return [*inputs, _output(g.identity(mixed), image), _output(g.mul(mixed, v), image)]
    y, dy = (g.tensor(*image, name=name) for name in ("y", "dy"))
    dmixed = g.mul(dy, v)
    dgated = g.add(g.conv_dgrad(dmixed, mixer, **_causal(mixer_taps)).set_dim(image[0]), g.mul(dmixed, skip))
    dprojected = _interleaved(g, [g.mul(dy, y), g.mul(dgated, k), g.mul(dgated, q)], batch, dim, length)
    dx = _output(g.conv_dgrad(dprojected, proj, **_causal(proj_taps)), wide)
    dproj = _output(g.conv_wgrad(x, dprojected, **_causal(proj_taps)), proj_form, dweight_type)
    dmixer = _output(g.conv_wgrad(gated, dmixed, **_causal(mixer_taps)), mixer_form, dweight_type)
    dskip = _output(g.reduction(g.mul(dmixed, gated), reduction_mode.ADD), vector, dweight_type)
    return [*inputs, y, dy, dx, dproj, dmixer, dskip]


@functools.lru_cache(256)
def _graph(
    describe: _Describe, device: Device, sizes: _Sizes, types: tuple[int, ...], activation: int = _IDENTITY
) -> tuple[pygraph, list[tensor]]:
    """Builds the forward pass, or the backward pass if `types` also has the type of the parameters' gradients."""
    if min(sizes) < 1 or not _DATA_TYPES.keys() >= set(types) or activation not in (_IDENTITY, _SILU):
        raise GraphError(
            f"causal_conv1d takes positive sizes, data types among {list(_DATA_TYPES)}, and activation 0 or 1; "
            f"got {list(sizes)}, {list(types)} and {activation}."
        )
    io = _DATA_TYPES[types[0]]
    compute = io if io is data_type.DOUBLE else data_type.FLOAT
    g = pygraph("causal_conv1d", io, compute, compute, handles.shared_handle(device))
    tensors = describe(g, sizes, activation, _DATA_TYPES[types[1]] if len(types) > 1 else None)
    g.build_operation_graph()
    g.create_execution_plan(g.get_engine_count() - 1, {})  # the engine that does not use TF32
    g.build_plans()
    return g, tensors


def _function(
    name: str, describe: _Describe, arrays: str, sizes: str, types: str, doc: str, activation: str = "activation"
) -> Callable[..., None]:
    """A function of positional integers: a stream, and then the arrays, sizes, types and activation of these names."""
    groups = [names.split() for names in ("stream", arrays, sizes, types, activation)]
    parameters = [
        inspect.Parameter(x, inspect.Parameter.POSITIONAL_ONLY, annotation=int) for x in itertools.chain(*groups)
    ]
    signature = inspect.Signature(parameters, return_annotation=None)

    def function(*args: int) -> None:
        if len(args) != len(parameters):
            raise GraphError(f"{name}{signature} takes {len(parameters)} arguments, got {len(args)}.")
        given = iter(integers(args, f"{name}'s arguments"))
        (stream,), addresses, lengths, dtypes, rest = (tuple(itertools.islice(given, len(names))) for names in groups)
        g, tensors = _graph(describe, device_of(addresses[0]), lengths, dtypes, *rest)
        execution, _, _ = g._ready(0)
        execution.run(dict(zip(tensors, addresses, strict=True)), None, stream, promised=0)

    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


_FORWARD = "x weight bias y", "batch dim length taps", "dtype"
_BACKWARD = "x weight bias dy dx dweight dbias", "batch dim length taps", "dtype parameter_dtype"
causal_conv1d_forward = _function(
    "causal_conv1d_forward",
    _channels_first,
    *_FORWARD,
    doc="dtype is 0 for float32, 1 for float64, 2 for float16 or 9 for bfloat16. activation is 0, or 1 for SiLU.",
)
causal_conv1d_backward = _function(
    "causal_conv1d_backward", _channels_first, *_BACKWARD, doc="Overwrites the three gradients."
)
causal_conv1d_nwh_forward = _function(
    "causal_conv1d_nwh_forward",
    _channels_last,
    *_FORWARD,
    doc="As `causal_conv1d_forward`, with x [B, L, D] and weight [K, D].",
)
causal_conv1d_nwh_backward = _function(
    "causal_conv1d_nwh_backward", _channels_last, *_BACKWARD, doc="Overwrites the three gradients."
)
b2b_causal_conv1d_forward = _function(
    "b2b_causal_conv1d_forward",
    _back_to_back,
    arrays="x weights_proj weights_mixer skip_bias y y_gated",
    sizes="batch dim length proj_taps mixer_taps",
    types="dtype",
    activation="",
    doc="y_gated is what `ops.b2b_causal_conv1d` gives, and y is that before the last gate.",
)
b2b_causal_conv1d_backward = _function(
    "b2b_causal_conv1d_backward",
    _back_to_back,
    arrays="x weights_proj weights_mixer skip_bias y dy dx dweights_proj dweights_mixer dskip_bias",
    sizes="batch dim length proj_taps mixer_taps",
    types="dtype parameter_dtype",
    activation="",
    doc="Overwrites the four gradients. y is the forward pass's, and dy is the gradient of y_gated.",
)
