"""The fixed workloads on which fusewright and its peers are timed, as plain PyTorch functions."""

from collections.abc import Callable
from dataclasses import dataclass, field

import peers
import torch
import torch.nn.functional as F

aten = torch.ops.aten
bf16, f32 = torch.bfloat16, torch.float32
NHWC = torch.channels_last


@dataclass(frozen=True)
class Workload:
    name: str
    fn: Callable
    inputs: Callable[[str], tuple]
    peers: dict[str, Callable] = field(default_factory=dict)  # label -> builder(*inputs) -> fn


def randn(*shapes, dtype=bf16):
    return lambda device: tuple(torch.randn(s, device=device, dtype=dtype) for s in shapes)


def positive(*shapes):
    return lambda device: tuple(torch.rand(s, device=device) + 0.5 for s in shapes)


def div_by_rowsum(x, y):
    return y / x.sum(-1, keepdim=True)


def mul_layernorm(x, mask, w, b):
    return F.layer_norm(x * mask, x.shape[-1:], w, b, 1e-3)


def add_rmsnorm(x, residual, w):
    h = x + residual
    return F.rms_norm(h, h.shape[-1:], w, 1e-6), h


def rmsnorm_fp8(x, w):
    y = F.rms_norm(x.float(), x.shape[-1:], w.float(), 1e-6)
    scale = y.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 448
    return (y / scale).to(torch.float8_e4m3fn), scale


def layernorm_bwd(dy, x, mean, rstd, w, b):
    return aten.native_layer_norm_backward(dy, x, x.shape[-1:], mean, rstd, w, b, [True] * 3)


def layernorm_bwd_inputs(m, n, dtype=bf16):
    def make(device):
        dy, x, w, b = randn((m, n), (m, n), (n,), (n,), dtype=dtype)(device)
        var, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
        return dy, x, mean, (var + 1e-5).rsqrt(), w, b

    return make


def rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def image_inputs(n, c, h, w, param_dtype):
    def make(device):
        x = torch.randn(n, c, h, w, device=device, dtype=bf16).contiguous(memory_format=NHWC)
        return x, *randn((c,), (c,), dtype=param_dtype)(device)

    return make


def logits_inputs(m, n):
    return lambda device: (*randn((m, n))(device), torch.randint(n, (m,), device=device))


def softmax(x):
    return x.softmax(-1)


def gpu_workloads() -> list[Workload]:
    ln = {"cudnn": peers.cudnn_mul_layernorm}
    ln_bwd = {"cudnn": peers.cudnn_layernorm_bwd, "liger": peers.liger_layernorm_bwd}
    soft = {"liger": peers.liger_softmax}
    return [
        Workload(
            "mul_layernorm f32 2048x1600",
            mul_layernorm,
            randn((2048, 1600), (2048, 1600), (1600,), (1600,), dtype=f32),
            peers=ln,
        ),
        Workload(
            "mul_layernorm 32768x1600", mul_layernorm, randn((32768, 1600), (32768, 1600), (1600,), (1600,)), peers=ln
        ),
        Workload(
            "add_rmsnorm 16384x4096",
            add_rmsnorm,
            randn((16384, 4096), (16384, 4096), (4096,)),
            peers={"liger": peers.liger_add_rmsnorm},
        ),
        Workload("rmsnorm_fp8 16384x7168", rmsnorm_fp8, randn((16384, 7168), (7168,))),
        Workload("rmsnorm 524288x128", lambda x, w: F.rms_norm(x, (128,), w, 1e-6), randn((524288, 128), (128,))),
        Workload("layernorm_bwd 32768x1024", layernorm_bwd, layernorm_bwd_inputs(32768, 1024), peers=ln_bwd),
        Workload("layernorm_bwd 16384x4096", layernorm_bwd, layernorm_bwd_inputs(16384, 4096), peers=ln_bwd),
        Workload("softmax 16384x4096", softmax, randn((16384, 4096)), peers=soft),
        Workload("softmax 1024x131072", softmax, randn((1024, 131072))),
        Workload("softmax 4096x50257", softmax, randn((4096, 50257)), peers=soft),
        Workload(
            "cross_entropy 4096x128256",
            lambda x, t: F.cross_entropy(x.float(), t, reduction="none"),
            logits_inputs(4096, 128256),
        ),
        Workload("div_by_rowsum f32 256x256x512", div_by_rowsum, positive((256, 256, 512), (256, 256, 512))),
        Workload("silu_mul 8192x14336", lambda a, b: F.silu(a) * b, randn((8192, 14336), (8192, 14336))),
        Workload("rope 8x32x2048x128", rope, randn((8, 32, 2048, 128), (2048, 128), (2048, 128))),
        Workload("column_sum 32768x4096", lambda x: x.sum(0), randn((32768, 4096))),
        Workload("transpose_add 8192x8192", lambda a, b: a + b.t(), randn((8192, 8192), (8192, 8192))),
        Workload(
            "batchnorm_relu nhwc 64x256x56x56",
            lambda x, w, b: F.relu(F.batch_norm(x, None, None, w, b, training=True)),
            image_inputs(64, 256, 56, 56, f32),
        ),
        Workload(
            "groupnorm_silu nhwc 32x320x64x64",
            lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)),
            image_inputs(32, 320, 64, 64, bf16),
        ),
    ]


def cpu_workloads() -> list[Workload]:
    return [
        Workload(
            "mul_layernorm f32 2048x1600", mul_layernorm, randn((2048, 1600), (2048, 1600), (1600,), (1600,), dtype=f32)
        ),
        Workload("add_rmsnorm 2048x2048", add_rmsnorm, randn((2048, 2048), (2048, 2048), (2048,))),
        Workload("layernorm_bwd f32 4096x768", layernorm_bwd, layernorm_bwd_inputs(4096, 768, f32)),
        Workload("softmax f32 8192x512", softmax, randn((8192, 512), dtype=f32)),
        Workload("div_by_rowsum f32 128x256x128", div_by_rowsum, positive((128, 256, 128), (128, 256, 128))),
        Workload("bias_gelu f32 1024x3072", lambda x, b: F.gelu(x + b), randn((1024, 3072), (3072,), dtype=f32)),
        Workload("column_sum f32 8192x1024", lambda x: x.sum(0), randn((8192, 1024), dtype=f32)),
        Workload("transpose_add f32 2048x2048", lambda a, b: a + b.t(), randn((2048, 2048), (2048, 2048), dtype=f32)),
    ]
