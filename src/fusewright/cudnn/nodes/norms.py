"""The norms, their gradients, and the parts of a batch norm. Variances are biased, except for the running one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fusewright.cudnn.description import Link
from fusewright.cudnn.enums import norm_forward_phase as Phase
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.nodes.operands import broadcasts, one_number, require_dim, require_rank, summed_to_dim
from fusewright.cudnn.registry import node
from fusewright.cudnn.strides import listed
from fusewright.cudnn.translate import Call, Output, channels_last
from fusewright.ir.index import Index
from fusewright.ops import elementwise as el
from fusewright.ops import nn, reductions
from fusewright.ops.array import Array

_FORWARD, _BACKWARD = ("::Y", "::MEAN", "::INV_VARIANCE"), ("::DX", "::DSCALE", "::DBIAS")
_RUNNING = "::NEXT_RUNNING_MEAN", "::NEXT_RUNNING_VAR"


def _statistics_if_inference(given: Mapping[str, Any]) -> Sequence[str]:
    if given["norm_forward_phase"] is Phase.NOT_SET:
        raise GraphError("a norm's phase must be INFERENCE or TRAINING, got NOT_SET.")
    return ("::MEAN", "::INV_VARIANCE") if given["norm_forward_phase"] is Phase.INFERENCE else ()


def _running_unless_given(given: Mapping[str, Any]) -> Sequence[str]:
    if given["in_running_mean"] is None and given["in_running_var"] is None:
        return _RUNNING
    if None in (given["in_running_mean"], given["in_running_var"], given["momentum"]):
        raise GraphError("give in_running_mean, in_running_var and momentum, or None for the running statistics.")
    return ()


def _reduced_dim(x: Array, axes: Sequence[int]) -> list[Index]:
    return [1 if axis in axes else length for axis, length in enumerate(x.extents)]


def _require_parameters(x: Array, **parameters: Array | None) -> None:
    require_rank(x.ndim, **parameters)
    for name, parameter in parameters.items():
        if parameter is not None and not broadcasts(parameter.extents, x.extents):
            raise GraphError(f"{name} has dim {listed(parameter)}, which must broadcast to the input's {listed(x)}.")


def _scaled_axes(x: Array, scale: Array, first: int = 0) -> list[int]:
    _require_parameters(x, scale=scale)
    return [axis for axis in range(first, x.ndim) if scale.extents[axis] != 1]


def _other_axes(x: Array, *kept: int) -> list[int]:
    """The axes of an image [N, C, ...] other than `kept`."""
    if x.ndim < 2:
        raise GraphError(f"the input must have a batch and channels, got dim {listed(x)}.")
    return [axis for axis in range(x.ndim) if axis not in kept]


def _require_channels(x: Array, **vectors: Array | None) -> None:
    require_dim(_reduced_dim(x, _other_axes(x, 1)), vectors)


def _forward(
    call: Call, x: Array, axes: Sequence[int], scale: Array, bias: Array | None, epsilon: Array, center: bool = True
) -> list[Output]:
    _require_parameters(x, scale=scale, bias=bias)
    shift, small = None if bias is None else call.wide(bias), call.wide(one_number("epsilon", epsilon))
    results = nn.normalize(call.wide(x), axes, call.wide(scale), shift, small, center)
    return [call.like(result, "input") for result in results if result is not None]


@node(*_FORWARD, omitted=_statistics_if_inference)
def layernorm(
    call: Call, norm_forward_phase: Phase, input: Array, scale: Array, bias: Array | None, epsilon: Array
) -> list[Output]:
    """Normalises over the axes where scale's length is not 1. INFERENCE gives None for the statistics."""
    return _forward(call, input, _scaled_axes(input, scale), scale, bias, epsilon)


@node(*_FORWARD, omitted=_statistics_if_inference)
def adalayernorm(
    call: Call, norm_forward_phase: Phase, input: Array, scale: Array, bias: Array | None = None, *, epsilon: Array
) -> list[Output]:
    """A layer norm whose scale and bias may differ along axis 0."""
    return _forward(call, input, _scaled_axes(input, scale, 1), scale, bias, epsilon)


@node("::Y", "::INV_VARIANCE", omitted=_statistics_if_inference)
def rmsnorm(
    call: Call, norm_forward_phase: Phase, input: Array, scale: Array, bias: Array | None = None, *, epsilon: Array
) -> list[Output]:
    """A layer norm that subtracts no mean."""
    return _forward(call, input, _scaled_axes(input, scale), scale, bias, epsilon, center=False)


@node(*_FORWARD, omitted=_statistics_if_inference)
def instancenorm(
    call: Call, norm_forward_phase: Phase, input: Array, scale: Array, bias: Array, epsilon: Array
) -> list[Output]:
    """Normalises each channel of each image [N, C, ...] over the spatial axes."""
    _require_channels(input, scale=scale, bias=bias)
    return _forward(call, input, _other_axes(input, 0, 1), scale, bias, epsilon)


def _refuse_peer_stats(peer_stats: Sequence[Link]) -> None:
    if peer_stats:
        raise cudnnGraphNotSupportedError(
            "peer_stats share a batch among several GPUs, which is not supported. Sum genstats' results over the GPUs, "
            "and give those to bn_finalize."
        )


def _running(
    call: Call, old: Sequence[Array | None], new: Sequence[Array], count: Any, momentum: Array | None
) -> list[Array]:
    """The updated running mean and variance, from the old ones and the batch's."""
    if momentum is None or old[0] is None or old[1] is None:
        return []
    share, unbiased = call.wide(one_number("momentum", momentum)), new[1] * (count / el.maximum(count - 1, 1))
    return [call.wide(before) * (1 - share) + now * share for before, now in ((old[0], new[0]), (old[1], unbiased))]


@node(*_FORWARD, *_RUNNING, omitted=_running_unless_given)
def batchnorm(
    call: Call,
    input: Array,
    scale: Array,
    bias: Array,
    in_running_mean: Array | None,
    in_running_var: Array | None,
    epsilon: Array,
    momentum: Array | None,
    peer_stats: list[Link] = [],  # noqa: B006
) -> list[Output]:
    """Normalises over all axes but the channels. The new running statistics may overwrite the old ones."""
    _refuse_peer_stats(peer_stats)
    _require_channels(input, scale=scale, bias=bias, in_running_mean=in_running_mean, in_running_var=in_running_var)
    x, axes = call.wide(input), _other_axes(input, 1)
    mean, variance = reductions.mean(x, axes, keepdims=True), reductions.var(x, axes, keepdims=True)
    inverse = el.rsqrt(variance + call.wide(one_number("epsilon", epsilon)))
    count = reductions.count_as_scalar(x, axes)
    running = _running(call, (in_running_mean, in_running_var), (mean, variance), count, momentum)
    y = el.fma(x - mean, inverse * call.wide(scale), call.wide(bias))
    return [call.like(y, "input"), *map(channels_last, (mean, inverse, *running))]


@node("::Y")
def batchnorm_inference(
    call: Call, input: Array, mean: Array, inv_variance: Array, scale: Array, bias: Array
) -> Output:
    _require_channels(input, mean=mean, inv_variance=inv_variance, scale=scale, bias=bias)
    x, mean, inverse, scale, bias = map(call.wide, (input, mean, inv_variance, scale, bias))
    return call.like(el.fma(x - mean, inverse * scale, bias), "input")


@node("_sum_output", "_sq_sum_output")
def genstats(call: Call, input: Array) -> list[Output]:
    """Each channel's sum, and sum of squares."""
    x = call.wide(input)
    return [channels_last(reductions.sum(terms, _other_axes(x, 1), keepdims=True)) for terms in (x, x * x)]


@node("::EQ_SCALE", "::EQ_BIAS", "::MEAN", "::INV_VARIANCE", *_RUNNING, omitted=_running_unless_given)
def bn_finalize(
    call: Call,
    sum: Array,
    sq_sum: Array,
    scale: Array,
    bias: Array,
    epsilon: Array,
    accum_count: Array,
    in_running_mean: Array | None = None,
    in_running_var: Array | None = None,
    momentum: Array | None = None,
) -> list[Output]:
    """From `genstats` of `accum_count` elements, the batch norm as x * eq_scale + eq_bias, and its statistics."""
    old = in_running_mean, in_running_var
    vectors = {"sq_sum": sq_sum, "scale": scale, "bias": bias, "in_running_mean": old[0], "in_running_var": old[1]}
    require_dim(sum.extents, vectors)
    count = call.wide(one_number("accum_count", accum_count))
    mean = call.wide(sum) / count
    variance = el.maximum(call.wide(sq_sum) / count - mean * mean, 0)
    inverse = el.rsqrt(variance + call.wide(one_number("epsilon", epsilon)))
    slope, running = call.wide(scale) * inverse, _running(call, old, (mean, variance), count, momentum)
    return [channels_last(x) for x in (slope, call.wide(bias) - mean * slope, mean, inverse, *running)]


def _gradients(
    call: Call, grad: Array, x: Array, scale: Array, mean: Array | None, inverse: Array, axes: Sequence[int], usual: Any
) -> list[Array]:
    """DX, DSCALE and DBIAS. The last two are summed to their declared dim, or to `usual` if they have none."""
    require_dim(x.extents, {"grad": grad})
    require_dim(_reduced_dim(x, axes), {"mean": mean, "inv_variance": inverse})
    g, x, inverse = map(call.wide, (grad, x, inverse))
    normed = (x if mean is None else x - call.wide(mean)) * inverse
    found = [nn.normalize_backward(g, normed, inverse, call.wide(scale), axes, center=mean is not None)]
    for terms, output in zip((g * normed, g), call.operation.outputs[1:], strict=True):
        dim = usual if output is None else call.declared(output)[0] or usual
        if not broadcasts(dim, x.extents):
            raise GraphError(f"a parameter's gradient has dim {listed(dim)}. Give it the scale's.")
        found.append(summed_to_dim(terms, dim))
    return found


@node(*_BACKWARD)
def layernorm_backward(
    call: Call, grad: Array, input: Array, scale: Array, mean: Array, inv_variance: Array
) -> list[Output]:
    """As in cuDNN, DSCALE and DBIAS have dim [1, *input's others] unless they are given the scale's."""
    axes, usual = _scaled_axes(input, scale), _reduced_dim(input, [0])
    return list(map(channels_last, _gradients(call, grad, input, scale, mean, inv_variance, axes, usual)))


@node(*_BACKWARD)
def adalayernorm_backward(
    call: Call, grad: Array, input: Array, scale: Array, mean: Array, inv_variance: Array
) -> list[Array]:
    return _gradients(call, grad, input, scale, mean, inv_variance, _scaled_axes(input, scale, 1), scale.extents)


@node("::DX", "::Dscale", "::Dbias", omitted=lambda given: [] if given["has_dbias"] else ["::Dbias"])
def rmsnorm_backward(
    call: Call, grad: Array, input: Array, scale: Array, inv_variance: Array, has_dbias: bool
) -> list[Output]:
    """As `layernorm_backward`."""
    axes, usual = _scaled_axes(input, scale), _reduced_dim(input, [0])
    return list(map(channels_last, _gradients(call, grad, input, scale, None, inv_variance, axes, usual)))


class _ChannelBackward:
    """The backward pass of a norm whose scale is constant along the reduced axes. It needs only two reductions."""

    def __init__(
        self, call: Call, grad: Array, x: Array, scale: Array, mean: Array, inverse: Array, *kept: int
    ) -> None:
        axes = _other_axes(x, *kept)
        _require_channels(x, scale=scale)
        require_dim(x.extents, {"grad": grad})
        require_dim(_reduced_dim(x, axes), {"mean": mean, "inv_variance": inverse})
        self.g, x, scale, self.mean, inverse = map(call.wide, (grad, x, scale, mean, inverse))
        self.centred = x - self.mean
        sums = nn.channel_sums(self.g, self.centred, inverse, axes, keepdims=True)
        self.gain, self.level, self.slope = scale * inverse, sums.level, sums.slope
        self.of_parameters = [reductions.summed_to(terms, scale.extents) for terms in (sums.of_weight, sums.of_bias)]

    def gradients(self) -> list[Output]:
        dx = (self.g - self.level - self.centred * self.slope) * self.gain
        return [channels_last(x) for x in (dx, *self.of_parameters)]


@node(*_BACKWARD)
def instancenorm_backward(
    call: Call, grad: Array, input: Array, scale: Array, mean: Array | None = None, inv_variance: Array | None = None
) -> list[Output]:
    if mean is None or inv_variance is None:
        raise GraphError(
            "it has no epsilon to find the statistics with. Pass the forward node's mean and inv_variance."
        )
    return _ChannelBackward(call, grad, input, scale, mean, inv_variance, 0, 1).gradients()


@node(*_BACKWARD)
def batchnorm_backward(
    call: Call,
    grad: Array,
    input: Array,
    scale: Array,
    mean: Array,
    inv_variance: Array,
    peer_stats: list[Link] = [],  # noqa: B006
) -> list[Output]:
    _refuse_peer_stats(peer_stats)
    return _ChannelBackward(call, grad, input, scale, mean, inv_variance, 1).gradients()


@node("::DSCALE", "::DBIAS", "::EQ_SCALE_DY", "::EQ_SCALE_X", "::EQ_BIAS")
def dbn_weight(call: Call, dy: Array, x: Array, mean: Array, inv_variance: Array, scale: Array) -> list[Output]:
    """The gradients of a batch norm's parameters, and that of x as dy * eq_scale_dy + x * eq_scale_x + eq_bias."""
    sums = _ChannelBackward(call, dy, x, scale, mean, inv_variance, 1)
    affine = sums.gain, -sums.slope * sums.gain, (sums.mean * sums.slope - sums.level) * sums.gain
    return [channels_last(x) for x in (*sums.of_parameters, *affine)]
