"""Times linear layers of few rows, with weights of 16, 8 and 4 bits: few_rows.py [--json FILE] [FILTER ...]"""

import functools

import chains
import torch
import torch.nn.functional as F
from workloads import Workload, randn

GROUP = 128


def int8_linear(x, scale, weight):
    return F.linear(x, weight.to(x.dtype)) * scale


def int4_linear(x, scale, packed):
    """Two weights to a byte, and a scale for each group of them."""
    codes = torch.stack([packed & 15, packed >> 4], -1).view(*scale.shape[:2], GROUP)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scale).flatten(1))


def tinygemm(*_):
    """PyTorch's int4 kernel. Each weight is repacked once, at its first call."""

    @functools.cache
    def repacked(scale, packed):
        scales = scale[..., 0].t()
        tiles = torch._convert_weight_to_int4pack(packed << 4 | packed >> 4, 8)
        return tiles, GROUP, torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()

    return lambda x, scale, packed: torch._weight_int4pack_mm(x, *repacked(scale, packed))


def linear(bits: int, m: int, n: int, k: int) -> Workload:
    def int8(device):
        return *randn((m, k), (n,))(device), torch.randint(-127, 127, (n, k), device=device, dtype=torch.int8)

    def int4(device):
        packed = torch.randint(256, (n, k // 2), device=device, dtype=torch.uint8)
        return *randn((m, k), (n, k // GROUP, 1))(device), packed

    shape = f"{m}x{n}x{k}"
    return {
        16: Workload(f"bf16 {shape}", F.linear, randn((m, k), (n, k))),
        8: Workload(f"int8 {shape}", int8_linear, int8),
        4: Workload(f"int4 {shape}", int4_linear, int4, peers={"tinygemm": tinygemm}),
    }[bits]


def gpu_workloads() -> list[Workload]:
    few = [linear(bits, m, 14336, 4096) for bits in (16, 8, 4) for m in (1, 16)]
    return [*few, linear(4, 16, 4096, 14336), linear(4, 64, 14336, 4096), linear(4, 128, 14336, 4096)]


def cpu_workloads() -> list[Workload]:
    return [linear(bits, m, 4096, 2048) for bits in (16, 8) for m in (1, 16)]


if __name__ == "__main__":
    chains.main(__doc__, gpu_workloads, cpu_workloads)
