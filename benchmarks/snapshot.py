"""Records the source, machine code and compile time of the benchmarks' kernels, and compares two such records.

It needs no GPU. A refactoring that leaves the machine code as it was cannot have changed a kernel's speed.

    python benchmarks/snapshot.py take before
    python benchmarks/snapshot.py take after
    python benchmarks/snapshot.py compare before after
"""

import argparse
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import attention
import products
import torch
import workloads

import fusewright as fw
from fusewright.backends.cpu import compiler
from fusewright.backends.cuda import nvrtc
from fusewright.backends.cuda.targets import NAMED_GPUS
from fusewright.ir.target import CPU
from fusewright.plan import build

TARGETS = NAMED_GPUS | {"cpu": CPU}


class Traced(BaseException):
    """Ends a call once its graph is known, so that nothing is computed."""


def trace_of(function, *args):
    def stop(graph, guards, _target, signature, *_, **__):
        raise Traced(graph, guards, signature)

    try:
        with mock.patch.object(build, "build_plan", stop):
            function(*args)
    except Traced as traced:
        return traced.args
    raise RuntimeError("the call planned no kernel")


def unfilled(tensors):
    return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in tensors]


def workload_trace(work):
    torch._dynamo.reset()
    compiled = torch.compile(work.fn, dynamic=False, backend="fusewright", options=products.OURS)
    tensors = work.inputs("meta")
    if work.fn is workloads.layernorm_bwd:  # on the CPU, where it is traced, PyTorch takes no float32 statistics
        tensors = [x.to(tensors[0].dtype) for x in tensors]
    return trace_of(compiled, *unfilled(tensors))


def attention_trace(options, tensors, backward):
    """The tensors are q, k and v, and then those that the options are made of."""

    def run(q, k, v, *others):
        forward = functools.partial(fw.attention, **options(*others))
        if not backward:
            return forward(q, k, v)
        out, pullback = fw.vjp(forward, q, k, v)
        return pullback(out)

    return trace_of(fw.jit(run), *unfilled(tensors))


def attention_cases(shapes):
    for batch, heads, kv_heads, queries, keys, size, dtype, kind in shapes:
        new = functools.partial(torch.empty, dtype=dtype, device="meta")
        tensors = [
            new(batch, n, count, size).transpose(1, 2) for n, count in ((queries, heads), *[(keys, kv_heads)] * 2)
        ]
        if kind == "bias":
            tensors.append(new(batch, 1, queries, keys))

        def options(bias=None, kind=kind):
            return {"causal": "causal" in kind, "bias": bias, "dropout": 0.1 if "dropout" in kind else 0.0, "seed": 1}

        name = (
            f"attention {batch}x{heads}_{kv_heads}x{queries}_{keys}x{size} {str(dtype).removeprefix('torch.')} {kind}"
        )
        yield name, functools.partial(attention_trace, options, tensors, False)
        if queries > 1:
            yield f"{name} backward", functools.partial(attention_trace, options, tensors, True)


def attention_variant_cases():
    new = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    qkv = [new(attention.BATCH, attention.HEADS, attention.LENGTH, 128)] * 3
    tables = new(attention.HEADS).float(), new(attention.BATCH, attention.LENGTH).int()
    for name in attention.VARIANTS:
        options = functools.partial(attention.modifications, name, fw.tanh)
        yield f"attention {name}", functools.partial(attention_trace, options, [*qkv, *tables], True)
    for page in (1, 16):
        pool = new(32 * 8192 // page, 8, page, 128)
        tensors = [new(32, 32, 1, 128), pool, pool, new(32, 8192 // page).int(), new(32).int()]

        def paged(table, lengths):
            return {"page_table": table, "kv_lengths": lengths}

        yield f"attention pages of {page}", functools.partial(attention_trace, paged, tensors, False)


def cases(is_gpu):
    """Each benchmark's name, and a function that traces it."""
    if is_gpu:
        works = [*workloads.gpu_workloads(), *products.gpu_workloads(), *products.model_workloads()]
    else:
        works = [*workloads.cpu_workloads(), *products.cpu_workloads()]
    yield from ((work.name, functools.partial(workload_trace, work)) for work in works)
    yield from attention_cases(attention.SHAPES if is_gpu else attention.CPU_SHAPES)
    if is_gpu:
        yield from attention_variant_cases()


def disassembled(binary, is_gpu):
    """The instructions, without their addresses and encodings."""
    found = (path for entry in sys.path for path in Path(entry).glob("nvidia/*/bin/nvdisasm"))
    command = [next(found, "nvdisasm"), "-c"] if is_gpu else ["objdump", "-d", "--no-show-raw-insn", "--no-addresses"]
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary)
        text = subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout
    pattern = r"^(\.L_x_\d+:)|/\*[0-9a-f]{4,}\*/ +(.*?) *;" if is_gpu else r"^\t()([^<\n]*)"
    return [label or instruction for label, instruction in re.findall(pattern, text, re.MULTILINE)]


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@functools.cache
def compiled_record(code):
    start = time.process_time() + os.times().children_user
    if code.target.is_gpu:
        binary, _, log = nvrtc.compile_source(code)
    else:
        binary, log = compiler.build(code), ""
    seconds = time.process_time() + os.times().children_user - start
    lines = disassembled(binary, code.target.is_gpu)
    record = {"machine code": digest("\n".join(lines)), "instructions": len(lines), "compile s": seconds}
    record["registers"] = sum(map(int, re.findall(r"Used (\d+) registers", log)))
    record["spilled bytes"] = sum(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", log)))
    record["warnings"] = len(re.findall("Performance Loss", log))
    return record, lines


def plan_record(trace, target, stem, compiles):
    graph, guards, signature = trace
    if target.is_gpu:
        graph = replace(graph, inputs=tuple(replace(x, alignment=16) for x in graph.inputs))
    start = time.process_time()
    plan = build.build_plan(graph, guards.fork(), target, signature)
    record = {"plan s": time.process_time() - start, "kernels": []}
    for number, kernel in enumerate(plan.kernels):
        Path(f"{stem}.{number}.cpp").write_text(kernel.source)
        record["kernels"].append({"pattern": kernel._pattern, "source": digest(kernel.source)})
        if compiles:
            figures, lines = compiled_record(kernel._code)
            record["kernels"][-1] |= figures
            Path(f"{stem}.{number}.s").write_text("\n".join(lines))
    Path(f"{stem}.json").write_text(json.dumps(record))


def take(options):
    torch.set_grad_enabled(False)
    for is_gpu in (True, False):
        names = [name for name in options.targets.split(",") if TARGETS[name].is_gpu == is_gpu]
        for case, traced in cases(is_gpu) if names else ():
            if not re.search(options.only, case):
                continue
            trace = traced()
            for name in names:
                (options.folder / name).mkdir(parents=True, exist_ok=True)
                stem = options.folder / name / "_".join(case.split())
                plan_record(trace, TARGETS[name], stem, not options.source_only)


def change(old, new):
    """What differs in one kernel, if anything."""
    if "machine code" not in old or "machine code" not in new:
        return "" if old["source"] == new["source"] else "source"
    if old["machine code"] == new["machine code"]:
        return ""
    keys = ("pattern", "instructions", "registers", "spilled bytes", "warnings")
    return ", ".join(f"{key} {old[key]} -> {new[key]}" for key in keys if old[key] != new[key]) or "machine code"


def compare(options):
    changed, totals = 0, {"plan s": [0, 0], "compile s": [0, 0]}
    paths = [path.relative_to(options.after) for path in sorted(options.after.glob("*/*.json"))]
    for path in paths:
        old, new = records = [json.loads((folder / path).read_text()) for folder in (options.before, options.after)]
        for side, record in enumerate(records):
            totals["plan s"][side] += record["plan s"]
            totals["compile s"][side] += sum(kernel.get("compile s", 0) for kernel in record["kernels"])
        if len(old["kernels"]) == len(new["kernels"]):
            changes = list(filter(None, map(change, old["kernels"], new["kernels"])))
        else:
            changes = [f"{len(old['kernels'])} -> {len(new['kernels'])} kernels"]
        if changes:
            changed += 1
            print(f"{path.with_suffix('')}: {'; '.join(changes)}")
    times = ", ".join(f"{key} {before:.1f} -> {after:.1f}" for key, (before, after) in totals.items())
    print(f"{changed} of {len(paths)} plans changed; {times}")
    sys.exit(bool(changed))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    taking, comparing = commands.add_parser("take"), commands.add_parser("compare")
    taking.add_argument("folder", type=Path)
    taking.add_argument("--targets", default="sm_80,sm_90,cpu", help=f"some of {','.join(TARGETS)}")
    taking.add_argument("--only", default="", help="a regular expression that the benchmarks' names must contain")
    taking.add_argument("--source-only", action="store_true", help="compile nothing")
    taking.set_defaults(run=take)
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    comparing.set_defaults(run=compare)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["FUSEWRIGHT_CACHE_DIR"] = empty_cache
        options.run(options)


if __name__ == "__main__":
    main()
