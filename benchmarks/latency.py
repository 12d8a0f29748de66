"""Times the host: a first call with an empty cache, a new row count, and a warm call beside eager's two ops."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timing
import torch
import workloads

import fusewright as fw

CALLS = {"count": 0}


def mul_layernorm(x, mask, w, b):
    return fw.layer_norm(x * mask, w, b, eps=1e-3)


def counted(*args):
    """Has a side effect, so it is traced again on every call."""
    CALLS["count"] += 1
    return mul_layernorm(*args)


def inputs(rows: int, length: int, device: str) -> tuple:
    return workloads.randn((rows, length), (rows, length), (length,), (length,))(device)


def seconds(fn, args, device: str) -> float:
    start = time.perf_counter()
    fn(*args)
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def first_calls(device: str) -> dict:
    """Times a first call and a new row count. It needs a new process; the imports and the inputs are not timed."""
    first, second = (inputs(rows, 1600, device) for rows in (32768, 1001))
    seconds(lambda: None, (), device)
    ours = fw.jit(mul_layernorm)
    times = {"first call": seconds(ours, first, device), "new row count": seconds(ours, second, device)}
    assert ours.plan(*first) is ours.plan(*second)
    return times


def host_us(fn, args, device: str) -> float:
    """Returns the host's time per call. The kernels are so short that the launch queue never fills."""
    start = time.perf_counter()
    for _ in range(500):
        fn(*args)
    elapsed = time.perf_counter() - start
    seconds(lambda: None, (), device)
    return elapsed / 500 * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return print(json.dumps(first_calls(options.device)))
    found = {"hardware": timing.hardware(options.device), "ms": {}}
    print(found["hardware"])
    runs = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:  # the CUDA driver's compilation cache is off too
            environment = os.environ | {"FUSEWRIGHT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            command = [sys.executable, __file__, "--child", "--device", options.device]
            runs.append(json.loads(subprocess.check_output(command, env=environment)))
    for label in runs[0]:
        samples = [run[label] * 1e3 for run in runs]
        found["ms"][label] = statistics.median(samples)
        print(f"{label}: median {found['ms'][label]:.1f} ms of {', '.join(f'{ms:.1f}' for ms in samples)}")
    shape = (8, 1600) if options.device == "cuda" else (2, 32)  # a CPU kernel's own time counts too
    args = inputs(*shape, options.device)
    contenders = {"fusewright": fw.jit(mul_layernorm), "retraced": fw.jit(counted), "eager": workloads.mul_layernorm}
    rounds = [{label: host_us(fn, args, options.device) for label, fn in contenders.items()} for _ in range(21)]
    found["warm_us"] = {label: statistics.median(times[label] for times in rounds) for label in contenders}
    print("warm call:", ", ".join(f"{label} {us:.1f} us" for label, us in found["warm_us"].items()))
    if options.json:
        options.json.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
