"""Compares the torch.compile back end with eager on PyTorch's own OpInfo database.

    python -m tests.torch.opinfo RESULTS.jsonl [--device cuda] [--jobs N] [--only NAME ...]

Each entry gets three seeded samples in each dtype, whether or not eager supports it, with gradients, and all
its error inputs. Each finished entry is a line of RESULTS, and a new run goes on where the last one stopped.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import logging
import os
import random
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from fusewright.runtime.adapters import torch as torch_adapter
from fusewright.torch import Explanation
from fusewright.torch.runtime.region import Region
from tests.torch.support import POISONED, StableTies

DTYPES = ("float32", "bfloat16", "int64", "bool", "complex64")
SAMPLES = 3
WITH_OPEN_TIES = ("sort", "argsort", "msort", "topk", "kthvalue", "median")
#: Relative to an element, and to the greatest of them if that is below 1.
TOLERANCE = {8: 1e-10, 4: 2e-5, 2: 2e-2, 1: 0}


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return {".".join(filter(None, [op.name, op.variant_test_name])): op for op in op_db}


def tensors_in(value):
    return [x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def observe(function, sample):
    """The results, the arguments afterwards, and the gradients; or what was raised, and when."""
    given, seen = (sample.input, sample.args, sample.kwargs), {}
    try:
        torch.manual_seed(0)
        result = function(sample.input, *sample.args, **sample.kwargs)
        seen |= {f"result {i}": x for i, x in enumerate(pytree.tree_leaves(result))}
        seen |= {f"argument {i}": x for i, x in enumerate(tensors_in(given))}
        live = [x for x in tensors_in(sample.output_process_fn_grad(result)) if x.requires_grad]
        leaves = [x for x in tensors_in(given) if x.requires_grad]
        if live and leaves and all(x.layout == torch.strided for x in live):
            seeds = [torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(x) for x in live]
            gradients = torch.autograd.grad(live, leaves, seeds, allow_unused=True, materialize_grads=True)
            seen |= {f"gradient {i}": x for i, x in enumerate(gradients)}
    except Exception as error:
        seen["error"] = error
    return seen


def innermost(error):
    while isinstance(error, torch._dynamo.exc.TorchDynamoException):
        error = getattr(error, "inner_exception", None) or error.__context__
    return error


def layout(tensor, seen):
    if tensor.layout != torch.strided:
        return tensor.layout
    memory = tensor.untyped_storage()._cdata
    others = ((name, x) for name, x in seen.items() if torch.is_tensor(x) and x.layout == torch.strided)
    shared = [name for name, x in others if x.untyped_storage()._cdata == memory and "gradient" not in name]
    return ([step for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1], shared) * (
        tensor.numel() > 0
    )


def wrong_values(want, got, exact):
    """`exact` gives the float64 answer. To be nearer to that than eager's worst element is no fault."""
    want, got = (x.detach().to_dense().cpu() for x in (want, got))
    if not (want.is_floating_point() or want.is_complex()) or not want.numel():
        return want != got
    tolerance, wide = TOLERANCE[want.dtype.to_real().itemsize], torch.cdouble if want.is_complex() else torch.double
    want, got = want.to(wide), got.to(wide)
    scale = min(1.0, want.abs().nan_to_num(0, 0, 0).max().item())
    wrong = ~torch.isclose(got, want, tolerance, tolerance * scale, equal_nan=True)
    if wrong.any() and (truth := exact()) is not None and truth.shape == want.shape:
        truth = truth.detach().cpu().to(wide)
        slack = (want - truth).abs().nan_to_num(0, 0, 0).max().item()
        wrong &= ~torch.isclose(got, truth, tolerance, max(slack, tolerance * scale), equal_nan=True)
    return wrong


def difference(want, got, exact, has_values=True):
    """The first way in which what was observed departs from eager, or None."""
    errors = [innermost(seen.get("error")) or seen.get("error") for seen in (want, got)]
    if type(errors[0]) is not type(errors[1]):
        return "eager {}; compiled {}".format(*(f"raised {error!r:.200}" if error else "ran" for error in errors))
    if errors[0]:
        same = "dtype" not in str(errors[0]).lower() and "not implemented for" not in str(errors[0])
        return None if same or str(errors[0]) in str(errors[1]) else f"eager said {errors[0]}; compiled {errors[1]}"
    if want.keys() != got.keys():
        return f"only one side has {sorted(want.keys() ^ got.keys())}"
    for name, mine in got.items():
        theirs = want[name]
        if not torch.is_tensor(theirs):
            if not (mine == theirs or mine != mine):
                return f"{name}: eager {theirs}, compiled {mine}"
            continue
        metadata = [
            (x.dtype, x.shape, x.device, x.requires_grad, "gradient" in name or layout(x, seen))
            for x, seen in ((theirs, want), (mine, got))
        ]
        if metadata[0] != metadata[1]:
            return f"{name}: eager {metadata[0]}, compiled {metadata[1]}"
        if has_values and (wrong := wrong_values(theirs, mine, lambda name=name: exact().get(name))).any():
            return f"{name}: eager {theirs.cpu()[wrong][0].item()}, compiled {mine.cpu()[wrong][0].item()}"
    return None


def in_float64(function, sample):
    def widened(x):
        if isinstance(x, torch.dtype):
            return torch.double if x.is_floating_point else x
        is_float = torch.is_tensor(x) and x.is_floating_point()
        return x.detach().double().requires_grad_(x.requires_grad) if is_float else x

    return observe(function, sample.transform(widened))


def compare(name, make, library_calls):
    """`make` gives a new copy of the sample. Returns who ran it, with what was wrong or what PyTorch ran."""
    op, explanation, reached = entries()[name].op, Explanation(), []
    ours = explanation._backend({"eager_random": True, "library_calls": library_calls})

    def function(*args, **kwargs):
        return op(*args, **kwargs)

    def backend(*args):
        reached.append(True)
        return ours(*args)

    with StableTies() if name in WITH_OPEN_TIES else contextlib.nullcontext():
        want = observe(function, make())
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
    with mock.patch.object(Region, "run_eagerly", autospec=True, side_effect=Region.run_eagerly) as refused:
        got = observe(compiled, make())
    if "error" not in got and any("until a call has passed" in reason for _, reason in explanation.fallbacks):
        got = observe(compiled, make())
    if not reached and "error" in got:
        return "dynamo", None
    exact = functools.cache(lambda: in_float64(function, make()))
    if "attention_forward" in name:  # with no dropout, the generator's state among their results is never written
        want, got = ({key: x for key, x in seen.items() if key not in ("result 2", "result 3")} for seen in (want, got))
    if problem := difference(want, got, exact, has_values="empty" not in name and "resize" not in name):
        torch.compiler.reset()  # what departs even with no compiler was lost before any back end could see it
        bare = observe(torch.compile(function, backend="eager", fullgraph=True, dynamic=False), make())
        return "dynamo" if difference(want, bare, exact) == problem else "wrong", problem
    if "error" in want:
        return "rejected", None
    if refused.called:
        return "pytorch", "a region refused its real arguments"
    if explanation.fallbacks:
        return "pytorch", "; ".join(dict.fromkeys(f"{op}: {reason}" for op, reason in explanation.fallbacks))
    return "ours" if explanation.kernels else "views", None


def makers(generate, choose):
    """For each chosen sample, a function that gives it anew."""

    def samples():
        torch.manual_seed(0)
        random.seed(0)
        return list(generate())

    try:
        count = len(samples())
    except Exception:  # some entries cannot make samples of a dtype that they do not support
        return {}
    copy = functools.cache(lambda _: samples())  # the n-th copies of all samples come from one list
    return {i: map(lambda n, i=i: copy(n)[i], itertools.count()).__next__ for i in choose(range(count))}


def run_entry(name, device, dtypes=DTYPES, seed=0, library_calls=True):
    """Each sample's outcome and its detail, by the sample's name."""
    entry, found = entries()[name], {}

    def some(numbers):
        return sorted(random.Random(f"{seed} {name}").sample(numbers, min(SAMPLES, len(numbers))))

    groups = {}
    for dtype in (getattr(torch, dtype) for dtype in dtypes):
        grad = entry.supports_autograd and dtype in entry.supported_backward_dtypes(device)
        generate = functools.partial(entry.sample_inputs, device, dtype, requires_grad=grad)
        groups[str(dtype).removeprefix("torch.")] = makers(generate, some)
    if entry.error_inputs_func:
        groups["error"] = makers(lambda: (error.sample_input for error in entry.error_inputs(device)), list)
    # Random ops seed themselves in a way that Dynamo cannot trace, and `observe` seeds them anyway.
    module = sys.modules["torch.testing._internal.common_methods_invocations"]
    with mock.patch.object(module, "wrapper_set_seed", unseeded), warnings.catch_warnings(action="ignore"):
        for group, samples in groups.items():
            found |= {f"{group} {number}": compare(name, make, library_calls) for number, make in samples.items()}
    return found


def unseeded(op, *args, **kwargs):
    return op(*args, **kwargs)


def verdict(samples):
    """Of an entry. Complex samples always run in PyTorch, so only a wrong one counts."""
    outcomes = {outcome for name, (outcome, _) in samples.items() if outcome == "wrong" or "complex" not in name}
    return next((outcome for outcome in ("wrong", "pytorch", "ours", "views") if outcome in outcomes), "dynamo")


def serve(options):
    """A worker: reads names, and answers on the original stdout, which PyTorch's own prints do not reach."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    logging.disable(logging.CRITICAL)
    torch_adapter._ALLOCATORS = POISONED
    for line in sys.stdin:
        samples = run_entry(line.strip(), options.device, options.dtypes, options.seed, options.library_calls)
        if options.device != "cpu":
            torch.cuda.synchronize()  # ends this process after a device assertion
        print(json.dumps(samples), file=answers, flush=True)


def sweep(options, names):
    local, lock = threading.local(), threading.Lock()
    command = [sys.executable, "-m", "tests.torch.opinfo", *sys.argv[1:], "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}

    def work(name):
        if not getattr(local, "worker", None) or local.worker.poll() is not None:
            local.worker = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes)
        print(name, file=local.worker.stdin, flush=True)
        line = local.worker.stdout.readline()
        samples = json.loads(line) if line else {"all": ["wrong", f"the process ended with {local.worker.wait()}"]}
        with lock, options.results.open("a") as file:
            print(json.dumps({"entry": name, "samples": samples}), file=file)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(work, names))


def finished(path):
    found = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # cut short when a run was killed
            found[json.loads(line)["entry"]] = json.loads(line)["samples"]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--only", nargs="+", help="the names of some entries")
    parser.add_argument("--library-calls", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options)
    done = finished(options.results)
    sweep(options, [name for name in options.only or entries() if name not in done])
    results = finished(options.results)
    outcomes = [(entry, *sample) for entry, samples in results.items() for sample in samples.items()]
    for entry, sample, (outcome, detail) in outcomes:
        if outcome in ("wrong", "dynamo") and detail:
            print(f"{outcome}: {entry}, {sample}: {detail}")
    print(f"{len(results)} entries:", dict(collections.Counter(map(verdict, results.values()))))
    print(f"{len(outcomes)} samples:", dict(collections.Counter(outcome for *_, (outcome, _) in outcomes)))
    return any(verdict(samples) == "wrong" for samples in results.values())


if __name__ == "__main__":
    sys.exit(main())
