"""The ops that the back end adds to a graph."""

from __future__ import annotations

from typing import Any

import torch

from fusewright.api.function import Function
from fusewright.torch.lowering.activations import dropout_mask

NAMESPACE = "fusewright"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define("dropout_mask(Tensor like, Tensor seed, float p) -> Tensor")
_library.define("discard(Tensor unused) -> ()")

#: Where dropout keeps an element. As a pure function of its seed, it can be recomputed in a backward pass.
DROPOUT_MASK = torch.ops.fusewright.dropout_mask.default
#: Keeps an op whose result is unused in the graph, since eager may reject it all the same.
DISCARD = torch.ops.fusewright.discard.default

_mask = Function(dropout_mask, static=["p"])


def _empty_mask(like: Any, *_: Any) -> Any:
    return torch.empty_like(like, dtype=torch.bool)


_library.impl(DROPOUT_MASK, lambda x, *rest: _empty_mask(x).copy_(_mask(None, x, *rest)), "CompositeExplicitAutograd")
_library.impl(DISCARD, lambda _: None, "CompositeExplicitAutograd")
torch.library.register_fake(DROPOUT_MASK, _empty_mask, lib=_library)
torch.library.register_fake(DISCARD, lambda _: None, lib=_library)

torch.fx.node.has_side_effect(DISCARD)


def new_seeds(shape: list[int], device: Any) -> Any:
    """From PyTorch's generator, on the device, so that `torch.manual_seed` and CUDA graphs both work."""
    return torch.randint(2**63 - 1, shape, dtype=torch.int64, device=device)


def draw_seeds(count: int, device: Any) -> Any:
    """Many seeds in one launch. They lie 16 bytes apart, so that one plan serves each."""
    return new_seeds([count, 2], device)[:, 0].unbind()


def runnable(target: Any) -> Any:
    """A view was legal for the traced strides, but need not be for the real ones."""
    aten = torch.ops.aten
    return aten.reshape.default if target in (aten.view.default, aten._unsafe_view.default) else target
