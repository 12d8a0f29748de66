"""Times depthwise convolutions and those with narrow groups, beside eager PyTorch and Inductor.

"layers" are those of well-known networks. "random" are seeded shapes, each of them a convolution or one gradient.
"""

import argparse
import json
import math
import random
import statistics
from pathlib import Path
from typing import NamedTuple

import chains
import torch
import torch.nn.functional as F
from products import OURS
from workloads import Workload, bf16, f32

KINDS = ("forward", "data gradient", "weight gradient")


class Layer(NamedTuple):
    images: int
    channels: int
    lengths: tuple[int, ...]
    width: int  # of a group, where 1 is depthwise
    taps: int
    stride: int = 1
    dilation: int = 1
    multiplier: int = 1
    channels_last: bool = True
    dtype: torch.dtype = bf16

    def __str__(self) -> str:
        sizes = "x".join(map(str, (self.images, self.channels, *self.lengths)))
        taps = "x".join([str(self.taps)] * len(self.lengths))
        options = (f"{name} {n}" for name in ("stride", "dilation", "multiplier") if (n := getattr(self, name)) > 1)
        layout = "channels-last" if self.channels_last else "channels-first"
        return ", ".join([f"{taps} in groups of {self.width}", sizes, *options, layout, str(self.dtype)[6:]])

    def shapes(self) -> list[tuple[int, ...]]:
        """Those of the input, the weight and the output."""
        filters, extra = self.channels * self.multiplier, (self.taps - 1) % 2 * self.dilation
        places = ((length - 1 + extra) // self.stride + 1 for length in self.lengths)
        taps = [self.taps] * len(self.lengths)
        return [
            (self.images, self.channels, *self.lengths),
            (filters, self.width, *taps),
            (self.images, filters, *places),
        ]

    def workload(self, kind: str) -> Workload:
        """`kind` is one of `KINDS`, or "silu" for the forward pass with that activation."""
        count, groups = len(self.lengths), self.channels // self.width
        geometry = [self.stride] * count, [self.taps // 2 * self.dilation] * count, [self.dilation] * count
        options = (*geometry, False, [0] * count, groups)

        def inputs(device):
            found = [torch.randn(shape, device=device, dtype=self.dtype) for shape in self.shapes()]
            found = [x.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else x for x in found]
            return tuple(found if "gradient" in kind else found[:2])

        def forward(x, w):
            y = torch.convolution(x, w, None, *options)
            return F.silu(y) if kind == "silu" else y

        def gradient(x, w, g):
            wanted = [kind == "data gradient", kind == "weight gradient", False]
            return torch.ops.aten.convolution_backward(g, x, w, None, *options, wanted)[wanted.index(True)]

        return Workload(f"{kind}, {self}", gradient if "gradient" in kind else forward, inputs)


WITH_SILU = [Layer(128, 432, (14, 14), 24, 3), Layer(128, 144, (56, 56), 1, 3), Layer(96, 240, (28, 28), 1, 5)]
LAYERS = [
    *(Layer(128, 96 << stage, (56 >> stage,) * 2, 1, 7) for stage in range(4)),  # ConvNeXt
    Layer(128, 96, (112, 112), 1, 3, 2),  # MobileNetV2
    Layer(128, 144, (56, 56), 1, 3),
    Layer(128, 384, (14, 14), 1, 3),
    Layer(128, 144, (56, 56), 1, 3, channels_last=False),
    Layer(128, 432, (14, 14), 24, 3),  # RegNet
    Layer(128, 128, (56, 56), 4, 3),  # ResNeXt
    Layer(128, 256, (56, 56), 8, 3, 2),
    Layer(64, 512, (1000,), 1, 31),  # Conformer
    Layer(8, 4096, (2048,), 1, 4, channels_last=False),  # Mamba
]


def layer_workloads() -> list[Workload]:
    return [*(x.workload("silu") for x in WITH_SILU), *(x.workload(kind) for x in LAYERS for kind in KINDS)]


def random_layer(rng: random.Random) -> Layer:
    """Its input has between about half a million and 50 million elements."""
    width, is_1d = rng.choice([*[1] * 8, 2, 4, 8, 12, 16, 24, 32, 48]), rng.random() < 0.2
    channels = width * max(2, rng.choice([32, 48, 72, 96, 120, 144, 200, 256, 384, 576, 672, 1024]) // width)
    side = rng.choice([7, 10, 14, 19, 28, 33, 40, 56, 75, 112])
    lengths = (rng.choice([200, 511, 1024, 3000]),) if is_1d else (side, rng.choice([side, side, 3 * side // 2]))
    images = max(1, round(10 ** rng.uniform(5.7, 7.7) / channels / math.prod(lengths)))
    taps = rng.choice([3, 4, 9, 15, 31] if is_1d else [3, 3, 3, 5, 7, 9] if width == 1 else [3, 3, 3, 3, 5])
    stride, dilation = rng.choice([*[(1, 1)] * 6, (2, 1), (2, 1), (1, 2), (1, 4)])
    multiplier, dtype = rng.choice([*[1] * 9, 2]), rng.choice([bf16, bf16, torch.float16, f32])
    return Layer(images, channels, lengths, width, taps, stride, dilation, multiplier, rng.random() < 0.7, dtype)


def random_workloads(seed: int, count: int) -> list[Workload]:
    rng = random.Random(seed)
    return [random_layer(rng).workload(KINDS[number % len(KINDS)]) for number in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["layers", "random"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=60, help="how many random shapes are timed")
    parser.add_argument("--tuned", action="store_true", help="add Inductor's max-autotune")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    options.device = "cuda"
    suite = layer_workloads() if options.part == "layers" else random_workloads(options.seed, options.count)
    found = chains.measure_all(suite, options, OURS)
    speeds = [row["results"]["eager"]["us"] / row["results"]["fusewright"]["us"] for row in found["workloads"]]
    slow = sum(speed < 0.9 for speed in speeds)
    print(f"{statistics.geometric_mean(speeds):.2f} times eager's speed; {slow} of {len(speeds)} are under 0.9")
    if options.json:
        options.json.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
