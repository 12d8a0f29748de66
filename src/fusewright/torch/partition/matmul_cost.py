"""Queries to the cost model of the GPU matmul template, for an ATen matmul or convolution."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from fusewright.ir import dtypes as dt
from fusewright.ir.target import Target
from fusewright.passes.operands import NARROW
from fusewright.templates.matmul import config
from fusewright.torch.fx_utils import packet
from fusewright.torch.metadata import TensorMetadata
from fusewright.torch.partition.matmul_ops import CONVOLUTIONS, MATMULS, operands


class Estimate(NamedTuple):
    """A matmul's sizes, the split-K factor that the planner would pick, and the time of the fastest tile."""

    batch: int
    m: int
    n: int
    k: int
    split_k: int
    microseconds: float


def _matmul(a: TensorMetadata, b: TensorMetadata, tf32: bool, target: Target) -> config.Shape:
    dtype = dt.as_dtype(a.dtype)
    sizes = math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1]
    return config.Shape(*sizes, dtype, config.mma_kind(dtype, tf32, target))


def _estimate(shape: config.Shape, target: Target) -> Estimate:
    shape = shape._replace(split_k=config.split_k_for(shape, target))
    return Estimate(
        shape.batch, shape.rows, shape.columns, shape.depth, shape.split_k, config.least_microseconds(shape, target)
    )


def of_matmul(a: TensorMetadata, b: TensorMetadata, tf32: bool, target: Target) -> Estimate:
    return _estimate(_matmul(a, b, tf32, target), target)


def of_convolution(weight: TensorMetadata, result: TensorMetadata, tf32: bool, target: Target) -> Estimate:
    """As an implicit GEMM, in which threads copy the input's windows and TMA loads the weight."""
    dtype, (channels, *window) = dt.as_dtype(weight.dtype), weight.shape
    sizes = 1, math.prod(result.shape) // channels, channels, math.prod(window)
    mma = config.mma_kind(dtype, tf32, target)
    return _estimate(config.Shape(*sizes, dtype, mma, loaders=("async copy", "tma")), target)


def split_k_may_vary(a: TensorMetadata, b: TensorMetadata, tf32: bool, target: Target) -> bool:
    """Whether the split-K factor could change when the planner transposes the matmul or fuses a prologue."""
    shape = _matmul(a, b, tf32, target)
    sides = itertools.permutations((shape.rows, shape.columns))
    kinds: tuple[config.LoadKind, ...] = ("tma", "computed")
    variants = itertools.product(sides, itertools.product(kinds, repeat=2))
    shapes = (shape._replace(rows=m, columns=n, loaders=(left, right)) for (m, n), (left, right) in variants)
    return len({config.split_k_for(variant, target) for variant in shapes}) > 1


def loads_directly(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    """Whether the template reads the operands from memory as they are, so that it gains nothing from their producers.

    Otherwise the planner may copy an operand to another layout or, if M or N is small, compute it in a prologue.
    """
    tensors = list(map(metadata, operands(node)))
    if packet(node) in CONVOLUTIONS and any(x.strides[1] != 1 for x in tensors):  # not channels-last
        return False
    is_narrow = packet(node) in MATMULS and min((0, *metadata(node).shape)[-2:]) <= NARROW
    return not is_narrow and all(x.has_aligned_rows for x in tensors)
