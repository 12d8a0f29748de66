"""Times the torch.compile back end beside Inductor on seeded random shapes, and checks its accuracy.

Several processes compile in parallel, and use the device one at a time.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
from pathlib import Path

import patterns
import timing
import torch
from torch.utils._pytree import tree_leaves, tree_map

#: The means of the data on which accuracy is checked.
MEANS = (0.0, 100.0)


def errors(got, want) -> list[float]:
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    return [float((g.double() - w.double()).norm() / w.double().norm()) for g, w in pairs]


def accuracy(case: patterns.Case, ours, device: str) -> dict:
    """Returns the worst ratio of our error to eager's, both against float64, and whether two runs agree bitwise."""
    worst, repeats = 0.0, True
    for mean in MEANS:
        args = case.inputs(device, mean)
        want = case.fn(*tree_map(lambda x: x.double() if x.is_floating_point() else x, args))
        got, again = tree_leaves(ours(*args)), tree_leaves(ours(*args))
        for x, mine, eager in zip(got, errors(got, want), errors(case.fn(*args), want), strict=True):
            # Eager's error on a few elements can be tiny by chance, so it counts as at least half an ulp.
            floor = torch.finfo(x.dtype).eps / 2 if x.numel() < 100 else torch.finfo(torch.float32).eps / 100
            if math.isfinite(eager):  # a sum of data with a large mean may overflow float16
                worst = max(worst, mine / max(eager, floor)) if math.isfinite(mine) else math.inf
        bits = [[x.flatten().contiguous().view(torch.uint8) for x in results] for results in (got, again)]
        repeats &= all(map(torch.equal, *bits))
    return {"error_ratio": worst, "repeats": repeats}


def alone(backend: str):
    """Wraps a back end so that its compiled functions hold the device's lock: Inductor autotunes in the first call."""

    def compiler(module, inputs):
        compiled = torch._dynamo.lookup_backend(backend)(module, inputs)

        def run(*args):
            with LOCK:
                return compiled(*args)

        return run

    return compiler


def measure(number: int) -> dict:
    case, device = CASES[number], OPTIONS.device
    torch._dynamo.reset()
    torch.manual_seed(number)
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    with LOCK:
        args = case.inputs(device)
        traffic = timing.size(args) + timing.size(case.fn(*args))
        synchronize()
    names = ["fusewright"] + ["inductor"] * (not OPTIONS.alone)
    contenders = {name: torch.compile(case.fn, backend=alone(name), dynamic=False, fullgraph=True) for name in names}
    for fn in contenders.values():
        fn(*args)
    with LOCK:
        input_sets = [args] + [case.inputs(device) for _ in range(max(1, int(4e8 // traffic)))]
        timer = (lambda *given: timing.gpu_us(*given, replays=5)) if device == "cuda" else timing.cpu_us
        # A shared CPU's speed drifts by the second, so there the contenders run in alternation.
        turns = range(1 if device == "cuda" else 5)
        times = [{name: timer(fn, input_sets) for name, fn in contenders.items()} for _ in turns]
        row = {name: statistics.median(turn[name] for turn in times) for name in contenders}
        row |= accuracy(case, contenders["fusewright"], device)
        synchronize()
    return {"name": case.name, "bytes": traffic, "reread": case.reread} | row


def attempt(number: int) -> dict:
    try:
        return measure(number)
    except Exception as failure:
        return {"name": CASES[number].name, "failure": repr(failure)[:300]}


def start(options, lock) -> None:
    global CASES, LOCK, OPTIONS
    CASES, LOCK, OPTIONS = patterns.sweep(options.seed, options.rounds, options.scale), lock, options
    torch.set_grad_enabled(False)
    if options.device == "cpu":
        timing.keep_freed_memory()


def ceiling(_) -> tuple[str, float]:
    with LOCK:
        return timing.hardware(OPTIONS.device), timing.ceiling(OPTIONS.device)


def line(row: dict) -> str:
    if "failure" in row:
        return f"{row['name']}: {row['failure']}"
    peer = f"{row['inductor'] / row['fusewright']:5.2f}x Inductor" if "inductor" in row else ""
    error = f"error {row['error_ratio']:.2f}x eager's{'' if row['repeats'] else ', RUNS DIFFER'}"
    return (
        f"{row['name']:56}{'*' if row['reread'] else ' '}{row['fusewright']:8.1f} us {row['share']:4.0%} {peer} {error}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=timing.TIMERS, default="cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=4, help="how often each pattern is drawn")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each case's memory traffic")
    parser.add_argument("--alone", action="store_true", help="leave Inductor out")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("filters", nargs="*", help="time only the cases whose names contain one of these")
    options = parser.parse_args()
    cases = patterns.sweep(options.seed, options.rounds, options.scale)
    chosen = [n for n, case in enumerate(cases) if any(word in case.name for word in options.filters or [""])]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context, rows = multiprocessing.get_context("spawn"), []
    workers = max(1, min(12, os.cpu_count() - 2)) if options.device == "cuda" else 1
    with context.Pool(workers, start, (options, context.RLock())) as pool:
        hardware, rate = pool.apply(ceiling, [None])
        print(f"{hardware}, ceiling {rate / 1e3:.0f} GB/s; * counts a second read")
        for row in pool.imap(attempt, chosen):
            if "failure" not in row:
                row["share"] = (row["bytes"] + row["reread"]) / rate / row["fusewright"]
            rows.append(row)
            print(line(row), flush=True)
    timed = [row for row in rows if "failure" not in row]
    print(
        f"{len(timed)} of {len(rows)} ran, at {statistics.geometric_mean(r['share'] for r in timed):.1%} of the ceiling"
    )
    if options.json:
        options.json.write_text(json.dumps({"hardware": hardware, "cases": rows}, indent=1))


if __name__ == "__main__":
    main()
