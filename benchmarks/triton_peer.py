"""A persistent Triton matmul with TMA, to show what a template in Triton would reach.

It has no masks: N and K must be multiples of the tile, and M a multiple of 2048.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _rounded(x):
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def _gelu(acc, bias, left):
    x = _rounded(acc + tl.load(bias + left + tl.arange(0, 128)).to(tl.float32)[None, :])
    return tl.fdiv(x, 1 + tl.exp2(x * (x * x * -0.10294324 - 2.3022082))).to(tl.bfloat16)


@triton.jit
def _corner(tile, across, WIDTH: tl.constexpr):
    return (tile // (16 * across) * 16 + tile % 16) * 128, tile % (16 * across) // 16 * WIDTH


@triton.jit
def _kernel(A, B, Up, D, bias, rows, columns, k, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    across = columns // WIDTH
    finished = tl.program_id(0) - BLOCKS  # a separate counter for the epilogue lets Triton flatten the loops
    for tile in tl.range(tl.program_id(0), rows // 128 * across, BLOCKS, flatten=True):
        top, left = _corner(tile, across, WIDTH)
        acc, up = tl.zeros((128, WIDTH), tl.float32), tl.zeros((128, WIDTH), tl.float32)
        for step in range(k // 64):
            a = A.load([top, step * 64])
            acc = tl.dot(a, B.load([left, step * 64]).T, acc)
            if WIDTH == 128:
                up = tl.dot(a, Up.load([left, step * 64]).T, up)
        finished += BLOCKS
        top, left = _corner(finished, across, WIDTH)
        if WIDTH == 128:
            gate = _rounded(acc)
            D.store([top, left], (_rounded(tl.fdiv(gate, 1 + tl.exp(-gate))) * _rounded(up)).to(tl.bfloat16))
        else:
            first, second = tl.split(tl.permute(tl.reshape(acc, (128, 2, 128)), (0, 2, 1)))
            D.store([top, left], _gelu(first, bias, left))
            D.store([top, left + 128], _gelu(second, bias, left + 128))


def matmul(x, w, other):
    """Computes linear + GELU if `other` is a bias, and SwiGLU if it is a second weight."""
    width, result = 128 if other.ndim == 2 else 256, x.new_empty(len(x), len(w))
    tiles = (x, [128, 64]), (w, [width, 64]), (other if other.ndim == 2 else w, [width, 64]), (result, [128, 128])
    blocks = torch.cuda.get_device_properties(x.device).multi_processor_count
    described = (TensorDescriptor.from_tensor(*pair) for pair in tiles)
    options = {"num_warps": 8, "num_stages": 4, "enable_fp_fusion": False}
    _kernel[(blocks,)](*described, other, *result.shape, x.shape[1], width, blocks, **options)
    return result
