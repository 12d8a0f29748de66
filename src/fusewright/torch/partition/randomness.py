"""Keeps a backward pass from drawing the forward pass's random numbers afresh.

Under a memory budget, or with `aggressive_recomputation`, PyTorch's partitioner recomputes random ops as it does any
others. It restores the generator's state only for those in a checkpointed region.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._functorch import partitioners


def _is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    for position, parameter in enumerate(node.target._schema.arguments):
        if parameter.name == "dropout_p":  # an attention has the tag even without dropout
            given = node.args[position] if position < len(node.args) else node.kwargs.get(parameter.name, 0)
            return bool(given != 0)
    return True


def _draws(joint: fx.Graph) -> Iterator[fx.Node]:
    """The tensors that the forward pass's random ops give, outside checkpointed regions."""
    for node in joint.nodes:
        is_forward = node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")
        if is_forward and _is_random(node) and not partitioners.must_recompute(node):
            results = node.users if isinstance(node.meta["val"], list | tuple) else [node]
            yield from (result for result in results if isinstance(result.meta.get("val"), torch.Tensor))


@contextlib.contextmanager
def saving_draws() -> Iterator[None]:
    """Meanwhile, the partitioner saves those too. It later drops any that the backward pass does not read."""
    choose = partitioners.choose_saved_values_set

    def with_draws(joint: fx.Graph, *args: Any, **kwargs: Any) -> list[fx.Node]:
        return list(dict.fromkeys([*choose(joint, *args, **kwargs), *_draws(joint)]))

    with mock.patch.object(partitioners, "choose_saved_values_set", with_draws):
        yield
