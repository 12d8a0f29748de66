"""The automatic GPU schedules follow the target's warp size, and need no clusters."""

import math
from dataclasses import replace

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cuda.targets import cuda_target
from fusewright.fusion import partition
from fusewright.ir import index as ix
from fusewright.schedule.nest import THREADS
from fusewright.schedule.placed import in_order
from tests import support
from tests.schedule.test_patterns import CASES, arguments


def schedules_for(case, warp_size, monkeypatch):
    found, real = [], partition.autoschedule
    monkeypatch.setattr(support, "cuda_target", lambda _: replace(cuda_target(80), warp_size=warp_size))
    monkeypatch.setattr(partition, "autoschedule", lambda *args: found.append(real(*args)) or found[-1])
    support.cuda_plan(lambda *args: case.function(fw, *args), *arguments(case))
    return found


def assert_sums_its_own_threads(placed, extents, warp_size):
    """Runs the all-reduce on one random integer for each thread, and compares with NumPy's sum."""
    values = np.random.default_rng(0).integers(2**40, size=extents[::-1])  # indexed by z, y, x
    reduced = {loop.binding for loop in placed.stage.nest.loops if loop.kind == "reduction" and loop.extent != 1}
    axes = tuple(2 - at for at, binding in enumerate(THREADS) if binding in reduced)
    want, got = np.broadcast_to(values.sum(axes, keepdims=True), values.shape).ravel(), values.ravel()
    for bit in (bit for bits in placed.reduces.bits for bit in bits):
        assert 1 << bit < warp_size
        got = got + got[np.arange(got.size) ^ 1 << bit]
    threads = [{"tx": x, "ty": y, "tz": z} for z, y, x in np.ndindex(values.shape)]
    for exchange in placed.reduces.exchanges:
        slots = np.zeros(exchange.slots.shape[1:], np.int64)
        for thread, value in zip(threads, got, strict=True):
            if not any(ix.evaluate(replica, thread) for replica in exchange.replicas):
                slots[ix.evaluate(exchange.part, thread), ix.evaluate(exchange.group, thread)] += value
        got = slots.sum(0)[[ix.evaluate(exchange.group, thread) for thread in threads]]
    assert (got == want).all()
    if placed.reduces.lane is not None:
        assert [ix.evaluate(placed.reduces.lane, x) for x in threads] == [n % warp_size for n in range(got.size)]


@pytest.mark.parametrize("warp_size", [32, 64])
@pytest.mark.parametrize("name", CASES)
def test_a_pattern_fits_the_warps(name, warp_size, monkeypatch):
    schedules = schedules_for(CASES[name], warp_size, monkeypatch)
    assert schedules
    for scheduled in schedules:
        for kernel in scheduled.kernels:
            extents = [kernel.parallel.get(binding, 1) for binding in THREADS]
            assert "cluster" not in kernel.parallel and math.prod(extents) <= 1024
            if scheduled.pattern in ("rows", "long rows", "streamed rows") and extents[0] > warp_size:
                assert extents[0] % warp_size == 0
            for placed in (placed for placed in in_order(kernel.stages) if placed.reduces):
                assert_sums_its_own_threads(placed, extents, warp_size)


@pytest.mark.parametrize(("warp_size", "exchanges"), [(32, 1), (64, 0)])
def test_a_row_of_one_warp_needs_no_shared_memory(warp_size, exchanges, monkeypatch):
    case = CASES["tiny_rows"]._replace(shapes=[(700, 512)])
    (kernel,) = schedules_for(case, warp_size, monkeypatch)[-1].kernels
    assert kernel.parallel["thread.x"] == 64
    assert {len(placed.reduces.exchanges) for placed in in_order(kernel.stages) if placed.reduces} == {exchanges}
