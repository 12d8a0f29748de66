"""Chooses between our kernel for a matmul or convolution, and a library call followed by a separate epilogue.

A few other ops stay with PyTorch too, where our kernels are slower than its own.
"""

import math

import torch
from torch import fx

from fusewright.backends.cpu import compiler
from fusewright.ir.target import Target
from fusewright.templates.matmul import config
from fusewright.torch.fx_utils import packet
from fusewright.torch.metadata import TensorMetadata, device_of, leaves
from fusewright.torch.partition.fusibility import Fusibility
from fusewright.torch.partition.matmul_ops import (
    CONVOLUTIONS,
    MATMULS,
    gemm_shape,
    has_packed_weight,
    is_gemv,
    is_grouped,
    operands,
    uses_template,
)

aten = torch.ops.aten
#: Ops whose kernels hold whole rows.
_ROW_OPS = {aten._softmax, aten._safe_softmax, aten._log_softmax, aten.native_layer_norm, aten._fused_rms_norm}
_ROW_OPS |= {aten._softmax_backward_data, aten.native_layer_norm_backward, aten._fused_rms_norm_backward}
#: A norm that is written out is one of these reductions, whose result meets its operand again within this many ops.
_REDUCTIONS, _MOST_NORM_OPS = (aten.sum, aten.mean, aten.amax, aten.var, aten.var_mean), 8
_LAUNCH_MICROSECONDS = 1.5
#: A result up to this size stays in L2, where another pass over it takes half the time.
_CACHED_BYTES, _BYTES_PER_MICROSECOND = 25e6, 3e6
#: By how much the library may beat our kernel: microseconds, plus a fraction of our time. See docs/performance.md.
_LIBRARY_LEADS = {"large": (2.5, 0.03), "small": (2.5, 0.12), "implicit GEMM": (0, 0.2), "other dtypes": (2.5, 0.5)}
_LARGE_MICROSECONDS, _LARGE_ROWS = 60, 1024
#: Above these sizes, the library's kernels for unaligned rows are several times slower than ours.
_UNALIGNED_MICROSECONDS, _UNALIGNED_ROWS = 20, 64
#: The same holds for a convolution with at most this many input channels, as for an RGB image.
_FEW_CHANNELS = 4
#: With so small an M and so large a K, the library uses split-K too, but only our reduction kernel fuses the epilogue.
_SKINNY_M, _SKINNY_K = 256, 3072
#: On the CPU, the library is faster if M, N or K is below the first number, or N / K is below the second.
_CPU_LEAST_SIZE, _CPU_LEAST_RATIO = 96, 4
#: With fewer rows in the average group, packing the weights takes us longer than the CPU's library needs in all.
_CPU_LEAST_GROUP_ROWS = 3
#: Up to this many rows, a CPU's GEMV mostly waits for memory.
_CPU_MEMORY_BOUND_ROWS = 4
#: Writing a packed weight out takes as long as multiplying about 100 rows by it. With this many, MKL may gain more.
_CPU_MOST_PACKED_ROWS = 1024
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


def _feeds_norm(node: fx.Node, fusibility: Fusibility) -> bool:
    """Whether the epilogue ends in a norm or a softmax, whose kernel could do the epilogue's work at no cost."""
    epilogue = fusibility.epilogue(node)
    others = {user for member in epilogue for user, _ in fusibility.readers(member) if user not in epilogue}
    reached = {user for user in others if packet(user) in _REDUCTIONS}
    for _ in range(_MOST_NORM_OPS):
        reached = {user for x in reached for user in x.users if not uses_template(user)}
        if not reached.isdisjoint(epilogue):
            return True
    return any(packet(user) in _ROW_OPS for user in others)


def _is_gated_pair(node: fx.Node, fusibility: Fusibility) -> bool:
    """Whether a matmul of the same shape shares its left operand and its epilogue, as in a gated MLP."""
    readers = fusibility.readers(fusibility.base_of(operands(node)[0]))
    others = (other for other, _ in readers if other is not node and other.target is node.target)
    alike = (other for other in others if fusibility.metadata(other).shape == fusibility.metadata(node).shape)
    return any(fusibility.epilogue(node) & fusibility.epilogue(other) for other in alike)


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
    if is_16_bit:
        return not compiler.multiplies_bfloat16()
    return a.dtype == torch.float32 and (compiler.is_amd() or a.shape[0] <= _CPU_MOST_PACKED_ROWS)


def _library_has_bfloat16_units(node: fx.Node, a: TensorMetadata, fusibility: Fusibility, target: Target) -> bool:
    """Whether a CPU's GEMV would be bound by its float32 FMAs, where the library has instructions for bfloat16."""
    if target.is_gpu or a.dtype != torch.bfloat16 or a.shape[0] <= _CPU_MEMORY_BOUND_ROWS:
        return False
    return compiler.multiplies_bfloat16() and not has_packed_weight(node, fusibility.metadata)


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


def why_library(node: fx.Node, fusibility: Fusibility) -> str | None:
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
    is_matmul = kind in MATMULS
    is_plain_convolution = kind is aten.convolution and not node.args[6] and node.args[8] == 1  # transposed, groups
    is_modelled = (is_matmul or is_plain_convolution) and len(b.shape) >= 2 and 0 not in (*a.shape, *b.shape)
    if not target.has_async_mma or not is_modelled:
        return "its library call is faster for this kind of op on this device."
    result, shape = fusibility.metadata(node), gemm_shape(node, fusibility.metadata, target)
    shape = shape._replace(split_k=config.split_k_for(shape, target))
    microseconds = config.least_microseconds(shape, target)
    is_16_bit, shorter = a.dtype.itemsize == 2, min(shape.rows, shape.columns)
    if is_matmul:
        is_unaligned = shorter >= _UNALIGNED_ROWS and not all(x.has_aligned_rows for x in (a, b, result))
    else:
        is_unaligned = b.shape[1] <= _FEW_CHANNELS
    if is_16_bit and is_unaligned and microseconds > _UNALIGNED_MICROSECONDS:
        return None
    passes = _passes_saved(node, fusibility)
    if not passes:
        return "its library call is as fast, since it has no epilogue to fuse."
    is_reduction = shape.rows == shape.batch == 1 and b.strides[-2] == 1  # along rows, so it runs at memory bandwidth
    is_skinny = shape.split_k > 1 and shape.rows <= _SKINNY_M and shape.depth >= _SKINNY_K
    if is_16_bit and is_matmul and (is_reduction or is_skinny or _is_gated_pair(node, fusibility)):
        return None
    if _feeds_norm(node, fusibility):
        return "its library call is as fast, since its epilogue fuses into the norm or softmax that follows."
    size = math.prod(result.shape) * result.dtype.itemsize
    saved = passes * size / _BYTES_PER_MICROSECOND / (2 if size < _CACHED_BYTES else 1) + _LAUNCH_MICROSECONDS
    if a.dtype.itemsize > 2 or (a.dtype.itemsize == 1 and a.dtype.is_floating_point):
        category = "other dtypes"
    elif not is_matmul and math.prod(b.shape[2:]) > 1:
        category = "implicit GEMM"
    else:
        category = "large" if microseconds > _LARGE_MICROSECONDS and shorter >= _LARGE_ROWS else "small"
    fixed_lead, relative_lead = _LIBRARY_LEADS[category]
    if saved > fixed_lead + microseconds * relative_lead:
        return None
    return f"its library call is likely faster: fusing would save only {saved:.1f} of about {microseconds:.0f} us."
