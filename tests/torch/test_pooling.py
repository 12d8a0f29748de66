"""Sliding windows against eager, with random sizes, strides and padding."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.torch.support import compiled

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(4)
def test_windows_at_the_edges_on_the_cpu(seed):
    """The data has ties, NaNs, and a plane of minus infinity, whose maximum must still be at an element."""
    draw = random.Random(seed)
    sizes = [draw.randint(1, 4) for _ in range(2)]
    window = sizes, [draw.randint(1, 3) for _ in sizes], [draw.randint(0, size // 2) for size in sizes]
    rounds_up, counts_padding = draw.random() < 0.5, draw.random() < 0.5

    def function(x):
        greatest, at = F.max_pool2d(x, *window, ceil_mode=rounds_up, return_indices=True)
        return greatest, at, F.avg_pool2d(x, *window, rounds_up, counts_padding)

    shape = 2, draw.choice([3, 40]), draw.randint(max(1, sizes[0] - 2 * window[2][0]), 9), draw.choice([4, 13, 70])
    x = torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).float()
    x[x == 4] = torch.nan if seed % 3 == 0 else -torch.inf
    x[0, 1] = -torch.inf
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    x = x.to(draw.choice([torch.float32, torch.bfloat16]), memory_format=layout)
    *exact, mean = compiled(function, fullgraph=True, dynamic=False)[0](x)
    torch.testing.assert_close(exact, list(function(x)[:2]), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(mean, function(x.double())[2].to(x.dtype), equal_nan=True)
