"""`fusewright demo`: a multiply and a layer norm as one kernel. It needs no framework but NumPy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import typer

from fusewright.api.checking import check
from fusewright.api.jit import jit
from fusewright.ops import elementwise, nn
from fusewright.runtime.adapters.device import upload
from fusewright.runtime.memory import HOST, Device, find_device

_COLUMNS, _CHECKED_ROWS = 1600, 256


@jit
def masked_norm(x: Any, mask: Any, w: Any, b: Any) -> Any:
    return nn.layer_norm(x * mask, w, b, eps=1e-3)


def unfused(x: Any, mask: Any, w: Any, b: Any) -> Any:
    """Outside `jit`, each op is a kernel of its own."""
    return nn.layer_norm(elementwise.multiply(x, mask), w, b, eps=1e-3)


def _microseconds(function: Callable[..., Any], args: list[Any], device: Device) -> float:
    calls, start = 10 if device == HOST else 50, time.perf_counter()
    for _ in range(calls):
        function(*args)
    device.synchronize()
    return (time.perf_counter() - start) / calls * 1e6


def run(
    name: Annotated[str | None, typer.Option("--device", help="cpu, cuda or cuda:N; the best by default.")] = None,
) -> None:
    """Fuse a multiply into a layer norm, check it, and time it beside the unfused ops."""
    device = find_device(name)
    rows, random = 2048 if device == HOST else 16384, np.random.default_rng(0)
    x, w, b = (random.standard_normal(shape, np.float32) for shape in ((rows, _COLUMNS), _COLUMNS, _COLUMNS))
    mask = (random.random(x.shape, np.float32) < 0.9).astype(np.float32)

    def arguments(count: int) -> list[Any]:
        return [a if device == HOST else upload(a, device) for a in (x[:count], mask[:count], w, b)]

    args = arguments(rows)
    print(f"layer_norm(x * mask, w, b) on {device.backend.device_name(device.number)}\n")
    plan = masked_norm.plan(*args)
    print(plan, end="\n\n")
    error = check(masked_norm, *arguments(_CHECKED_ROWS)).error
    print(f"check    {_CHECKED_ROWS} rows agree with the float64 reference; relative error {error:.1e}")
    rounds = [[_microseconds(function, args, device) for function in (masked_norm, unfused)] for _ in range(21)]
    fused, separate = map(statistics.median, zip(*rounds, strict=True))  # alternating evens out clock drift
    print(f"fused    {fused:8.1f} us in 1 kernel, {plan.kernels[0].bytes_moved / fused / 1e3:.0f} GB/s")
    print(f"unfused  {separate:8.1f} us in 2 kernels, {separate / fused:.2f} times as long")
