"""Times our kernels beside cuBLAS and cuDNN on random matmuls and convolutions, and on their gradients.

Nothing is fused, so the library loses nothing. Each case is drawn from its number and the seed.
"""

import argparse
import concurrent.futures
import functools
import json
import math
import multiprocessing
import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import chains
import timing
import torch
import torch.nn.functional as F

import fusewright as fw

#: Each type's dtype and its weight in the draw.
TYPES = {
    "bf16": (torch.bfloat16, 14),
    "fp16": (torch.float16, 3),
    "tf32": (torch.float32, 2),
    "fp32": (torch.float32, 1),
}
KINDS = ("forward", "data gradient", "weight gradient")
#: A case has this many multiply-adds, so that it takes from a few microseconds to about a millisecond.
FEWEST_PRODUCTS, MOST_PRODUCTS, MOST_ELEMENTS = 2e8, 3e11, 2e8


class Case(NamedTuple):
    name: str
    type: str
    inputs: Callable
    ours: Callable
    library: Callable


def length(draw: random.Random, low: int, high: int, grains=(128, 128, 64, 32, 8)) -> int:
    """Log-uniform, and mostly as round as models' sizes are."""
    grain = draw.choice(grains)
    return max(grain, round(math.exp(draw.uniform(math.log(low), math.log(high))) / grain) * grain)


def matmul_case(draw: random.Random, kind: str, name: str) -> Case | None:
    """A linear layer of m tokens, n outputs and k inputs, or a batch of them."""
    batch = [draw.choice((4, 12, 32, 96))] if draw.random() < 0.15 else []
    m, n, k = length(draw, 64, 65536, (1024, 128, 8, 1)), length(draw, 96, 16384), length(draw, 96, 16384)
    work = math.prod(batch) * m * n * k * {"fp32": 12, "tf32": 2}.get(name, 1)
    if not FEWEST_PRODUCTS < work < MOST_PRODUCTS or math.prod(batch) * max(m * n, m * k, n * k) > MOST_ELEMENTS:
        return None

    def inputs(device):
        x, w, g = (functools.partial(torch.randn, *batch, *shape, device=device, dtype=TYPES[name][0])
                   for shape in ((m, k), (n, k), (m, n)))  # fmt: skip
        return (x(), w().mT) if kind == "forward" else (g(), w()) if kind == "data gradient" else (g().mT, x())

    label = f"matmul {kind} {name} {'x'.join(map(str, (*batch, m, n, k)))}"
    return Case(label, name, inputs, lambda a, b: fw.matmul(a, b, tf32=name == "tf32"), torch.matmul)


def conv_case(draw: random.Random, kind: str, name: str) -> Case | None:
    """Most are 2-D and channels-last. Narrow groups have a benchmark of their own, convolutions.py."""
    axes, taps, stride = draw.choice((2, 2, 2, 2, 2, 1)), draw.choice((1, 3, 3, 3, 5)), draw.choice((1, 1, 1, 2))
    images, size = draw.choice((1, 4, 8, 16, 32, 64, 128)), length(draw, *((7, 128), (200, 4000))[axes == 1], (1, 7, 8))
    channels, filters = (length(draw, 32, 1280, (64, 64, 32, 8)) for _ in range(2))
    is_last, out = axes == 2 and draw.random() < 0.75, (size - 1) // stride + 1
    work = images * out**axes * taps**axes * channels * filters * {"fp32": 12, "tf32": 2}.get(name, 1)
    if not FEWEST_PRODUCTS < work < MOST_PRODUCTS or images * size**axes * max(channels, filters) > MOST_ELEMENTS:
        return None
    shapes = (images, channels, *[size] * axes), (filters, channels, *[taps] * axes), (images, filters, *[out] * axes)
    options = {"stride": stride, "padding": taps // 2, "tf32": name == "tf32"}

    def inputs(device):
        layout = torch.channels_last if is_last else torch.contiguous_format
        return tuple(
            torch.empty(x, device=device, dtype=TYPES[name][0], memory_format=layout).normal_() for x in shapes
        )

    def ours(x, w, g):
        if kind == "forward":
            return fw.conv(x, w, **options)
        if kind == "data gradient":
            return fw.conv_data_gradient(g, w, x.shape, **options)
        return fw.conv_weight_gradient(g, x, w.shape, **options)

    def library(x, w, g):
        if kind == "forward":
            return (F.conv1d, F.conv2d)[axes - 1](x, w, None, stride, taps // 2)
        geometry, which = ([stride] * axes, [taps // 2] * axes, [1] * axes, False, [0] * axes, 1), KINDS.index(kind) - 1
        return torch.ops.aten.convolution_backward(g, x, w, None, *geometry, [which == 0, which == 1, False])[which]

    sizes = f"{'x'.join(map(str, shapes[0]))} to {filters}, {taps} taps, stride {stride}"
    return Case(
        f"conv {kind} {name} {'channels-last' if is_last else 'channels-first'} {sizes}", name, inputs, ours, library
    )


def drawn(number: int, seed: int) -> Case:
    draw = random.Random(f"{seed} {number}")
    (name,) = draw.choices(list(TYPES), [weight for _, weight in TYPES.values()])
    make = (matmul_case, conv_case)[number % 2]
    while not (case := make(draw, KINDS[number // 2 % 3], name)):
        pass
    return case


def allow_tf32(case: Case) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = case.type == "tf32"


def prepared(case: Case) -> tuple[Callable, dict]:
    """Our function, and its row. It has run once and been checked against the library."""
    allow_tf32(case)
    function, args = fw.jit(case.ours), case.inputs("cuda")
    error = chains.error(function(*args), case.library(*args))
    assert error < (1e-4 if case.type == "fp32" else 2e-2), (case.name, error)
    return function, {"name": case.name, "kernels": [kernel._pattern for kernel in function.plan(*args).kernels]}


def timed(case: Case, function: Callable) -> dict:
    allow_tf32(case)
    sets = [case.inputs("cuda")]
    sets += (case.inputs("cuda") for _ in range(min(5, int(1.5e8 // timing.size(sets)))))
    turns = [[timing.queued_us(x, sets) for x in (function, case.library)] for _ in range(3)]
    return dict(zip(("fusewright", "library"), map(statistics.median, zip(*turns, strict=True)), strict=True))


def _share(numbers: range, seed: int, compiled, gpu) -> list[dict]:
    """The workers compile in parallel, and then use the GPU one at a time."""
    try:
        cases = [drawn(number, seed) for number in numbers]
        ready = list(map(prepared, cases))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with gpu:
        rows = [row | timed(case, function) for case, (function, row) in zip(cases, ready, strict=True)]
        torch.cuda.empty_cache()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=12, help="how many processes compile")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    workers, numbers = options.workers, range(options.cases)
    with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        shared = options.seed, manager.Barrier(workers), manager.Lock()
        shares = [pool.submit(_share, numbers[first::workers], *shared) for first in range(workers)]
        rows = sorted((row for share in shares for row in share.result()), key=lambda x: x["library"] / x["fusewright"])
    speeds = [row["library"] / row["fusewright"] for row in rows]
    for row, speed in zip(rows, speeds, strict=True):
        print(f"{speed:5.2f} {row['fusewright']:8.1f} us  {row['name']}")
    print(f"geometric mean {statistics.geometric_mean(speeds):.3f}; {sum(x < 0.9 for x in speeds)} are under 0.9")
    if options.json:
        options.json.write_text(json.dumps({"hardware": timing.hardware("cuda"), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
