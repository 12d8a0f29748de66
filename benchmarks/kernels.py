"""Times fusewright's kernels beside eager PyTorch and Inductor, in one process."""

import argparse
import statistics
from collections.abc import Callable
from typing import NamedTuple

import timing
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import fusewright as fw

bf16, f32 = torch.bfloat16, torch.float32


class Pattern(NamedTuple):
    peer: Callable
    ours: Callable
    operands: str  # "m" for each matrix and "v" for each vector as long as a row


def add_rmsnorm(norm):
    return lambda x, residual, w: (norm(h := x + residual, w), h)


PATTERNS = {
    "mul_layernorm": Pattern(
        lambda x, mask, w, b: F.layer_norm(x * mask, x.shape[-1:], w, b, 1e-3),
        lambda x, mask, w, b: fw.layer_norm(x * mask, w, b, eps=1e-3),
        "mmvv",
    ),
    "add_rmsnorm": Pattern(add_rmsnorm(lambda h, w: F.rms_norm(h, w.shape, w, 1e-6)), add_rmsnorm(fw.rms_norm), "mmv"),
    "rmsnorm": Pattern(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), lambda x, w: fw.rms_norm(x, w), "mv"),
    "softmax": Pattern(lambda x: x.softmax(-1), lambda x: fw.softmax(x), "m"),
    "silu_mul": Pattern(lambda a, b: F.silu(a) * b, lambda a, b: fw.silu(a) * b, "mm"),
    "bias_gelu": Pattern(lambda x, b: F.gelu(x + b), lambda x, b: fw.gelu(x + b), "mv"),
    "row_sum": Pattern(lambda x: x.sum(-1), lambda x: fw.sum(x, axis=-1), "m"),
    "column_sum": Pattern(lambda x: x.sum(0), lambda x: fw.sum(x, axis=0), "m"),
}

SUITES = {
    "cuda": [
        ("mul_layernorm", bf16, 32768, 1600),
        ("mul_layernorm", f32, 2048, 1600),
        ("add_rmsnorm", bf16, 16384, 4096),
        ("rmsnorm", bf16, 524288, 128),
        ("softmax", bf16, 16384, 4096),
        ("row_sum", bf16, 32768, 4096),
        ("silu_mul", bf16, 8192, 14336),
        ("bias_gelu", bf16, 16384, 3072),
        ("column_sum", bf16, 32768, 4096),
    ],
    "cpu": [
        ("mul_layernorm", f32, 2048, 1600),
        ("add_rmsnorm", bf16, 2048, 2048),
        ("softmax", f32, 8192, 512),
        ("row_sum", f32, 8192, 1024),
        ("bias_gelu", f32, 1024, 3072),
        ("column_sum", f32, 8192, 1024),
    ],
}


def inputs(pattern: Pattern, dtype, rows: int, columns: int, device: str) -> tuple:
    shapes = {"m": (rows, columns), "v": (columns,)}
    return tuple(torch.randn(shapes[kind], dtype=dtype, device=device) for kind in pattern.operands)


def measure(pattern: Pattern, make: Callable, options) -> tuple[int, dict[str, float]]:
    """The least traffic, and each contender's microseconds."""
    args = make()
    want = pattern.peer(*args)
    traffic = timing.size(args) + timing.size(want)
    input_sets = [args] + [make() for _ in range(max(1, int(4e8 // traffic)))]
    torch._dynamo.reset()
    contenders = {"fusewright": fw.jit(pattern.ours), "eager": pattern.peer}
    contenders["inductor"] = torch.compile(pattern.peer, dynamic=False)
    if options.tuned:
        contenders["max-autotune"] = torch.compile(pattern.peer, dynamic=False, mode="max-autotune-no-cudagraphs")
    for label, fn in contenders.items():
        for got, expected in zip(tree_leaves(fn(*args)), tree_leaves(want), strict=True):
            error = float((got.float() - expected.float()).norm() / expected.float().norm())
            assert error < (1e-2 if got.dtype == bf16 else 1e-5), f"{label} is off by {error:.0e}"
    # A shared CPU's speed drifts by the second, so the contenders take turns.
    timer, turns = timing.TIMERS[options.device], 3 if options.device == "cuda" else 11
    times = [{label: timer(fn, input_sets) for label, fn in contenders.items()} for _ in range(turns)]
    return traffic, {label: statistics.median(turn[label] for turn in times) for label in contenders}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SUITES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tuned", action="store_true", help="add Inductor's max-autotune")
    parser.add_argument("patterns", nargs="*", help=f"any of: {', '.join(PATTERNS)}")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    if options.device == "cpu":
        timing.keep_freed_memory()
    rate = timing.ceiling(options.device)
    print(f"{timing.hardware(options.device)}, ceiling {rate / 1e3:.0f} GB/s")
    for name, *shape in SUITES[options.device]:
        if name in options.patterns or not options.patterns:
            pattern, (dtype, rows, columns) = PATTERNS[name], shape
            traffic, times = measure(pattern, lambda: inputs(pattern, *shape, options.device), options)  # noqa: B023
            cells = (f"{label} {us:.1f} us ({traffic / rate / us:.0%})" for label, us in times.items())
            print(f"{name} {str(dtype).removeprefix('torch.')} {rows}x{columns}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
