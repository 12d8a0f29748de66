"""Times the torch.compile back end beside its peers on the fixed workloads, in one process."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import timing
import torch
import workloads
from torch.utils._pytree import tree_leaves


def error(got, want) -> float:
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    return max(float((g.float().reshape(w.shape) - w.float()).norm() / w.float().norm()) for g, w in pairs)


def contenders(work: workloads.Workload, tuned: bool, ours: dict | None) -> dict:
    def compiled(**settings):
        return lambda *_: torch.compile(work.fn, dynamic=False, **settings)

    found = {"eager": lambda *_: work.fn, "inductor": compiled()}
    if tuned:
        found["inductor-tuned"] = compiled(mode="max-autotune-no-cudagraphs")
    return found | work.peers | {"fusewright": compiled(backend="fusewright", options=ours)}


def measure(work: workloads.Workload, options, rate: float, ours: dict | None) -> dict:
    args = work.inputs(options.device)
    want = work.fn(*args)
    traffic = timing.size(args) + timing.size(want)
    input_sets = [args] + [work.inputs(options.device) for _ in range(max(1, int(4e8 // traffic)))]
    ready, results = {}, {}
    torch._dynamo.reset()
    for label, build in contenders(work, options.tuned, ours).items():
        start = time.perf_counter()
        try:
            (fn := build(*args))(*args)
        except ImportError as missing:
            print(f"  {label} is left out: {missing}")
            continue
        ready[label], results[label] = fn, {"first_call_s": time.perf_counter() - start}
        results[label]["error"] = error(fn(*args), want)  # a first call may have run in eager
        assert results[label]["error"] < 2e-2, f"{label} is wrong on {work.name}"
    # A shared CPU's speed drifts by the second, so there the contenders run in alternation.
    turns = range(1 if options.device == "cuda" else options.turns)
    times = [{label: timing.TIMERS[options.device](fn, input_sets) for label, fn in ready.items()} for _ in turns]
    for label, row in results.items():
        row["us"] = statistics.median(turn[label] for turn in times)
    cells = (f"{label} {row['us']:.1f} us ({traffic / rate / row['us']:.0%})" for label, row in results.items())
    print(f"{work.name}: {', '.join(cells)}", flush=True)
    return {"name": work.name, "floor_us": traffic / rate, "results": results}


def measure_all(suite: list[workloads.Workload], options, ours: dict | None = None) -> dict:
    """Times each workload of the suite. `ours` holds the options for fusewright's back end."""
    torch.set_grad_enabled(False)
    if options.device == "cpu":
        timing.keep_freed_memory()
    hardware, rate = timing.hardware(options.device), timing.ceiling(options.device)
    print(f"{hardware}, ceiling {rate / 1e3:.0f} GB/s")
    return {"hardware": hardware, "workloads": [measure(work, options, rate, ours) for work in suite]}


def main(description: str, gpu_suite: Callable[[], list], cpu_suite: Callable[[], list]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=timing.TIMERS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tuned", action="store_true", help="add Inductor's max-autotune")
    parser.add_argument("--turns", type=int, default=11, help="how many times each contender is timed on a CPU")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("filters", nargs="*", help="time only the workloads whose names contain one of these")
    options = parser.parse_args()
    suite = gpu_suite() if options.device == "cuda" else cpu_suite()
    found = measure_all([work for work in suite if any(w in work.name for w in options.filters or [""])], options)
    if options.json:
        options.json.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main(__doc__, workloads.gpu_workloads, workloads.cpu_workloads)
