"""Tracks the nodes that both passes compute. For equal bits, either we run such a node in both, or PyTorch does."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from torch import fx

from fusewright.templates.matmul import config, cost
from fusewright.torch.fx_utils import packet
from fusewright.torch.metadata import device_of
from fusewright.torch.partition import library
from fusewright.torch.partition.fusibility import Fusibility
from fusewright.torch.partition.matmul_ops import CONVOLUTIONS, MATMULS, gemm_shape, is_grouped, operands

_KEY = "fusewright_recomputed"


@dataclasses.dataclass(eq=False)
class _Shared:
    """The state of one joint node. Its copies in both passes have this same object in their meta."""

    is_in_both: bool = False
    is_decided: bool = False
    why_library: str | None = None


def track(joint: fx.Graph) -> None:
    for node in joint.nodes:
        node.meta[_KEY] = _Shared()


def mark(forward: fx.Graph, backward: fx.Graph) -> None:
    """Finds which of the tracked nodes both graphs compute."""

    def computed(graph: fx.Graph) -> set[_Shared]:
        return {node.meta[_KEY] for node in graph.nodes if node.op == "call_function" and _KEY in node.meta}

    for shared in computed(forward) & computed(backward):
        shared.is_in_both = True


def is_recomputed(node: fx.Node) -> bool:
    return _KEY in node.meta and bool(node.meta[_KEY].is_in_both)


def why_library(node: fx.Node, fusibility: Fusibility, is_asked_for: bool) -> str | None:
    """As `library.why_library`, but a recomputed matmul keeps the forward pass's choice, though its users differ."""
    shared: _Shared = node.meta[_KEY] if is_recomputed(node) else _Shared()
    if not shared.is_decided:
        shared.is_decided, shared.why_library = True, library.why_library(node, fusibility, is_asked_for)
    return shared.why_library


def has_varying_order(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    """Whether the node is a matmul or convolution whose order of summation may depend on the ops fused with it."""
    if packet(node) not in MATMULS:
        return packet(node) in CONVOLUTIONS  # the order along K follows the input's layout
    a, b = map(metadata, operands(node))
    if is_grouped(node) or not a.dtype.is_floating_point or 0 in (*a.shape, *b.shape):
        return False
    if len(b.shape) < 2 or 1 in (a.shape[-2], b.shape[-1]):  # a matrix-vector product becomes a reduction
        return True
    target = device_of(a.device).target
    if not target.is_gpu:
        return False
    # The split-K factor may change when the planner transposes the matmul, or computes an operand in a prologue.
    shape = gemm_shape(node, metadata, target)
    sides = itertools.permutations((shape.rows, shape.columns))
    kinds: tuple[config.LoadKind, ...] = ("tma", "computed")
    variants = itertools.product(sides, kinds, kinds)
    shapes = (shape._replace(rows=m, columns=n, loaders=(left, right)) for (m, n), left, right in variants)
    return len({cost.split_k_for(variant, target) for variant in shapes}) > 1
