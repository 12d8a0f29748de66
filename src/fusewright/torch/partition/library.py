"""Chooses between our kernels and PyTorch's library calls.

On a GPU with async MMAs, for which the templates are tuned, matmuls and convolutions are ours unless the user asks for
the library. On other GPUs they are the library's. A few other ops stay with PyTorch too, where its kernels are faster.
"""

import math

import torch
from torch import fx

from fusewright.backends.cpu import codegen, compiler
from fusewright.ir.target import Target
from fusewright.torch.fx_utils import named_arguments, packet
from fusewright.torch.metadata import TensorMetadata, device_of, leaves
from fusewright.torch.partition.fusibility import Fusibility
from fusewright.torch.partition.matmul_ops import (
    CONVOLUTIONS,
    MATMULS,
    has_packed_weight,
    is_gemv,
    is_grouped,
    operands,
)

aten = torch.ops.aten
#: On the CPU, the library is faster if M, N or K is below the first number, or N / K is below the second.
_CPU_LEAST_SIZE, _CPU_LEAST_RATIO = 96, 4
#: With fewer rows in the average group, packing the weights takes us longer than the CPU's library needs in all.
_CPU_LEAST_GROUP_ROWS = 3
#: Up to this many rows, a CPU's GEMV mostly waits for memory.
_CPU_MEMORY_BOUND_ROWS = 4
#: Writing a packed weight out takes as long as multiplying about 100 rows by it. With this many, MKL may gain more.
_CPU_MOST_PACKED_ROWS = 1024
#: With more bfloat16 rows than this, oneDNN is faster even if both use dot-product instructions.
_CPU_MOST_PACKED_BFLOAT16_ROWS = 256
#: On the CPU, our kernels for these ops load single elements, and take 2 to 6 times as long as PyTorch's.
_CPU_GATHERS = ("grid_sampler_2d", "grid_sampler_2d_backward", "col2im", "complex_multiply")
#: On a GPU, ours take up to 1.8 times as long for these, which only an epilogue makes up for.
_GPU_GATHERS = ("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler")
#: And over twice as long for their gradients, since we sort where PyTorch adds with atomics.
_GPU_SCATTERS = tuple(f"{name}_backward" for name in _GPU_GATHERS)
#: Up to this many elements, a slower gather costs little, and the op fuses with its neighbours.
_MOST_GATHERED = 1 << 17


def _passes_saved(node: fx.Node, fusibility: Fusibility) -> int:
    """Passes over memory: an epilogue saves reading the result, and also writing it if nothing else reads it."""
    fused = [fuses for _, fuses in fusibility.readers(node)]
    return any(fused) + all(fused) if fused else 0


def _is_faster_on_cpu(node: fx.Node, a: TensorMetadata, b: TensorMetadata, fusibility: Fusibility) -> bool:
    """For a wide float32 result, we beat MKL on AMD's CPUs, and on Intel's only by fusing the epilogue."""
    is_large = len(a.shape) == len(b.shape) == 2 and min(*a.shape, b.shape[1]) >= _CPU_LEAST_SIZE
    is_wide = is_large and b.shape[1] >= _CPU_LEAST_RATIO * b.shape[0]
    if not is_wide or a.dtype != torch.float32 or not torch.backends.mkl.is_available():
        return False
    return device_of(a.device).backend.has_compiler() and (compiler.is_amd() or _passes_saved(node, fusibility) == 2)


def _dequantizes_faster(a: TensorMetadata, target: Target) -> bool:
    """Whether our matmul of a packed weight beats writing the weight out for the library."""
    is_16_bit = a.dtype in (torch.bfloat16, torch.float16)
    if target.is_gpu:
        return target.has_async_mma and is_16_bit
    if not device_of(a.device).backend.has_compiler():
        return False
    if a.dtype == torch.bfloat16 and codegen.has_bfloat16_dot_products():
        return a.shape[0] <= _CPU_MOST_PACKED_BFLOAT16_ROWS
    if is_16_bit:
        return not compiler.multiplies_bfloat16()
    return a.dtype == torch.float32 and (compiler.is_amd() or a.shape[0] <= _CPU_MOST_PACKED_ROWS)


def _library_has_bfloat16_units(node: fx.Node, a: TensorMetadata, fusibility: Fusibility, target: Target) -> bool:
    """Whether a CPU's GEMV would be bound by its float32 FMAs, where the library has instructions for bfloat16."""
    if target.is_gpu or a.dtype != torch.bfloat16 or a.shape[0] <= _CPU_MEMORY_BOUND_ROWS:
        return False
    return compiler.multiplies_bfloat16() and not has_packed_weight(node, fusibility.metadata)


def _has_block_scales(node: fx.Node, fusibility: Fusibility) -> bool:
    """Whether a float8 matmul has more scales than rows and columns. Our kernel then waits for them in each step."""
    if packet(node) not in (aten._scaled_mm, aten._scaled_mm_v2):
        return False
    arguments = named_arguments(node)
    scales = leaves([arguments["scale_a"], arguments["scale_b"]], fx.Node)
    return sum(math.prod(fusibility.metadata(x).shape) for x in scales) > sum(fusibility.metadata(node).shape)


def _why_grouped_library(a: TensorMetadata, b: TensorMetadata, target: Target) -> str | None:
    if target.is_gpu:
        cuts_vectors = len(b.shape) == 2 and 1 in (a.strides[-1], b.strides[0])  # we would copy that operand first
        is_ours = target.has_async_mma and len(a.shape) == 2 and not cuts_vectors
        return None if is_ours else "its library call is faster for these layouts on this device."
    has_few_rows = len(b.shape) == 3 and a.shape[0] < _CPU_LEAST_GROUP_ROWS * b.shape[0] and b.strides[1] == 1
    if not device_of(a.device).backend.has_compiler() or compiler.multiplies_bfloat16() or has_few_rows:
        return "its library call is faster for these sizes on this CPU."
    return None


def _why_indexing_library(node: fx.Node, name: str, fusibility: Fusibility) -> str | None:
    tensors = leaves([fusibility.metadata(x) for x in (node, *node.all_input_nodes)], TensorMetadata)
    is_large = any(math.prod(x.shape) > _MOST_GATHERED for x in tensors)
    if not device_of(tensors[0].device).target.is_gpu:
        return "its library call is faster for these sizes on the CPU." if is_large and name in _CPU_GATHERS else None
    if name in _GPU_SCATTERS and not torch.are_deterministic_algorithms_enabled():
        return "its library call is faster, since it adds with atomics."
    if name in _GPU_GATHERS and is_large and not _passes_saved(node, fusibility):
        return "its library call is faster, since it has no epilogue to fuse."
    return None


def why_library(node: fx.Node, fusibility: Fusibility, is_asked_for: bool = False) -> str | None:
    """The reason to leave an op to PyTorch's library, though we have a kernel for it. None for ours."""
    kind = packet(node)
    name = getattr(kind, "__name__", "")
    if name in (*_CPU_GATHERS, *_GPU_GATHERS, *_GPU_SCATTERS):
        return _why_indexing_library(node, name, fusibility)
    if kind not in MATMULS and kind not in CONVOLUTIONS:
        return None
    a, b = map(fusibility.metadata, operands(node)[:2])
    target = device_of(a.device).target
    if is_gemv(node, fusibility.metadata) and not _library_has_bfloat16_units(node, a, fusibility, target):
        return None
    if kind in (aten.mm, aten.bmm) and a.shape[-1] == 1:  # an outer product is pointwise, as for RoPE's angles
        return None
    if is_grouped(node):
        return _why_grouped_library(a, b, target)
    if has_packed_weight(node, fusibility.metadata) and _dequantizes_faster(a, target):
        return None
    if not target.is_gpu and _is_faster_on_cpu(node, a, b, fusibility):
        return None
    if not target.has_async_mma or a.dtype == torch.float64 or _has_block_scales(node, fusibility):
        return "its library call is faster for this kind of op on this device."
    return "the option library_calls asks for its library call." if is_asked_for else None
