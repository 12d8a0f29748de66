"""Finds the direct convolutions that compute their input, a batch norm and its activation, as they load it."""

from typing import NamedTuple

import torch
from torch import fx

from fusewright.ir.dtypes import dtype_name
from fusewright.ir.guards import Guards
from fusewright.passes.direct_conv import has_direct_kernel, has_narrow_groups
from fusewright.torch.fx_utils import named_arguments, packet, real_users, unaliased
from fusewright.torch.metadata import device_of

aten = torch.ops.aten
_ACTIVATIONS = (aten.relu.default, aten.hardtanh.default)


class NormedInput(NamedTuple):
    activation: fx.Node
    normed: fx.Node  # the norm's result, or its copy in a backward pass


def is_direct(node: fx.Node) -> bool:
    """Whether the node is a convolution, or its backward op, that the planner makes a direct convolution of."""
    if packet(node) not in (aten.convolution, aten.convolution_backward):
        return False
    given = named_arguments(node)
    weight, groups = given["weight"].meta["val"], given["groups"]
    if not all(isinstance(n, int) for n in (groups, *weight.shape)) or given["transposed"]:
        return False
    if weight.device.type not in ("cpu", "cuda"):
        return False
    target = device_of(weight.device).target
    if not has_direct_kernel(groups, weight.ndim, dtype_name(weight.dtype), target):
        return False
    return has_narrow_groups(weight.shape[1], weight.shape[0] // groups, Guards(), target)


def normed_input(node: fx.Node) -> NormedInput | None:
    """A direct convolution's input, if it is a cheap activation that no other kernel of the same pass would store."""
    if not is_direct(node):
        return None
    activation = unaliased(named_arguments(node)["input"])
    if activation.target not in _ACTIVATIONS:
        return None
    readers = (aten.convolution, aten.convolution_backward, aten.threshold_backward)
    if not all(packet(user) in readers for user in real_users(activation)):
        return None
    normed = activation.args[0]
    return NormedInput(activation, normed.args[0] if normed.target is aten.clone.default else normed)
