"""Timers that every benchmark shares.

GPU time is the median replay of a CUDA graph over rotating input sets several times the L2 cache. The
bandwidth ceiling is the rate of a plain streaming kernel.
"""

import ctypes
import re
import statistics
import time
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves


def size(tensors) -> int:
    return sum(t.numel() * t.element_size() for t in tree_leaves(tensors))


def gpu_us(fn, input_sets, replays: int = 15) -> float:
    """Returns the time of one call. The GPU is kept busy first, so that the graph's submission is not timed."""
    for args in input_sets:
        fn(*args)
    torch.cuda.synchronize()
    graph, rounds = torch.cuda.CUDAGraph(), max(1, 8 // len(input_sets))
    with torch.cuda.graph(graph):
        for _ in range(rounds):
            held = [fn(*args) for args in input_sets]  # held, so that outputs rotate too
    del held
    samples = []
    for _ in range(replays):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(2_000_000)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / (rounds * len(input_sets)))
        time.sleep(0.01)  # keeps every contender out of power throttling
    return statistics.median(samples)


def queued_us(fn, input_sets) -> float:
    """As `gpu_us`, from one run of calls that the host queues while the GPU is kept busy. It needs no capture."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    calls = input_sets * -(-4 // len(input_sets))
    cycles = 1_000_000
    while True:
        torch.cuda._sleep(cycles)
        start.record()
        held = [fn(*args) for args in calls]  # held, so that outputs rotate too
        end.record()
        was_queued = not start.query()
        end.synchronize()
        del held
        if was_queued or cycles > 100_000_000:  # a call that synchronises is never queued
            return start.elapsed_time(end) * 1e3 / len(calls)
        cycles *= 2


def cpu_us(fn, input_sets) -> float:
    samples, held, deadline = [], [None] * len(input_sets), time.perf_counter() + 0.15
    while time.perf_counter() < deadline:
        for i, args in enumerate(input_sets):
            start = time.perf_counter()
            held[i] = fn(*args)  # held, so that outputs rotate too
            samples.append((time.perf_counter() - start) * 1e6)
    return statistics.median(samples[len(samples) // 3 :])


TIMERS = {"cuda": gpu_us, "cpu": cpu_us}


def keep_freed_memory() -> None:
    """Stops glibc from returning freed memory to the system, since page faults would swamp the CPU kernels' times."""
    libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def ceiling(device: str) -> float:
    """Returns the bandwidth in bytes per microsecond. It times a kernel, since a memcpy node is 20% slower."""
    source = torch.randn(2**28 if device == "cuda" else 2**26, device=device)
    target = torch.zeros_like(source)
    return 2 * size(source) / TIMERS[device](lambda x: torch.neg(x, out=target), [(source,)] * 2)


def hardware(device: str) -> str:
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = f"{model[1] if model else 'CPU'}, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"
