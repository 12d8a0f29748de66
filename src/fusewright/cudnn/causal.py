"""The depthwise causal convolution, on the addresses of row-major x [B, D, L], weight [D, K] and bias [D]."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from fusewright.cudnn import handles
from fusewright.cudnn.arguments import integers
from fusewright.cudnn.enums import data_type, reduction_mode
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.graphs import pygraph
from fusewright.runtime import cuda
from fusewright.runtime.memory import HOST, Device

#: By their numbers in cuDNN's C interface.
_DATA_TYPES = {0: data_type.FLOAT, 2: data_type.HALF, 9: data_type.BFLOAT16}
_IDENTITY, _SILU = 0, 1


@functools.lru_cache(256)
def _graph(
    device: Device, sizes: tuple[int, ...], types: tuple[int, ...], activation: int
) -> tuple[pygraph, list[Any]]:
    """With a second data type, which is that of the parameters' gradients, it is the backward pass."""
    if min(sizes) < 1 or not _DATA_TYPES.keys() >= set(types) or activation not in (_IDENTITY, _SILU):
        raise GraphError(
            f"causal_conv1d takes positive sizes, data types among {list(_DATA_TYPES)}, and activation 0 or 1; "
            f"got {list(sizes)}, {list(types)} and {activation}."
        )
    batch, dim, length, taps = sizes
    g = pygraph("causal_conv1d", _DATA_TYPES[types[0]], data_type.FLOAT, data_type.FLOAT, handles.own_handle(device))
    image, filters, vector = (
        (shape, [shape[1] * shape[2], shape[2], 1]) for shape in ([batch, dim, length], [dim, 1, taps], [1, dim, 1])
    )
    x, weight, bias = g.tensor(*image, name="x"), g.tensor(*filters, name="weight"), g.tensor(*vector, name="bias")
    causal = {"pre_padding": [taps - 1], "post_padding": [0], "stride": [1], "dilation": [1]}
    y = g.bias(g.conv_fprop(x, weight, **causal), bias)
    if len(types) == 1:
        tensors, outputs = [x, weight, bias], [(g.swish(y) if activation else y, image, types[0])]
    else:
        dy = g.tensor(*image, name="dy")
        slope = g.swish_backward(dy, y) if activation else dy
        tensors, outputs = (
            [x, weight, bias, dy],
            [
                (g.conv_dgrad(slope, weight, **causal), image, types[0]),
                (g.conv_wgrad(x, slope, **causal), filters, types[1]),
                (g.reduction(slope, reduction_mode.ADD), vector, types[1]),
            ],
        )
    for item, form, number in outputs:
        tensors.append(item.set_output(True).set_dim(form[0]).set_stride(form[1]).set_data_type(_DATA_TYPES[number]))
    g.build_operation_graph()
    g.create_execution_plan(g.get_engine_count() - 1, {})  # the one that rounds no float32
    g.build_plans()
    return g, tensors


def _run(stream: int, addresses: Sequence[int], sizes: Sequence[int], types: Sequence[int], activation: int) -> None:
    stream, activation, *addresses = integers([stream, activation, *addresses], "causal_conv1d's arguments")
    number = cuda.device_of(addresses[0]) if cuda.device_count() and addresses[0] > 0 else None
    device = HOST if number is None else Device("cuda", number)
    g, tensors = _graph(device, integers(sizes, "the sizes"), integers(types, "the data types"), activation)
    execution, _, _ = g._ready(0)
    execution.run(dict(zip(tensors, addresses, strict=True)), None, stream, promised=0)


def causal_conv1d_forward(
    stream: int,
    x: int,
    weight: int,
    bias: int,
    y: int,
    batch: int,
    dim: int,
    length: int,
    taps: int,
    dtype: int,
    activation: int,
    /,
) -> None:
    """dtype is 0 for float32, 2 for float16 or 9 for bfloat16. activation is 0 for none or 1 for SiLU."""
    _run(stream, (x, weight, bias, y), (batch, dim, length, taps), [dtype], activation)


def causal_conv1d_backward(
    stream: int,
    x: int,
    weight: int,
    bias: int,
    dy: int,
    dx: int,
    dweight: int,
    dbias: int,
    batch: int,
    dim: int,
    length: int,
    taps: int,
    dtype: int,
    parameter_dtype: int,
    activation: int,
    /,
) -> None:
    """Overwrites the three gradients."""
    _run(
        stream,
        (x, weight, bias, dy, dx, dweight, dbias),
        (batch, dim, length, taps),
        (dtype, parameter_dtype),
        activation,
    )
