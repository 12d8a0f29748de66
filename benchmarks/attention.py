"""Times attention beside cuDNN, FlexAttention and PyTorch's own choice, and measures its memory."""

import argparse
import concurrent.futures
import functools
import gc
import json
import multiprocessing
import time
import tracemalloc
from pathlib import Path

import chains
import numpy as np
import peers
import timing
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewright as fw

BATCH, HEADS, LENGTH = 4, 16, 4096
VARIANTS = ("soft-capping", "ALiBi", "sliding window", "documents")


def randn(*shape, device="cuda", dtype=torch.bfloat16):
    return torch.randn(shape, device=device, dtype=dtype)


def with_gradients(function):
    def both(q, k, v, cotangent):
        out = function(q, k, v)
        return out.detach(), *torch.autograd.grad(out, (q, k, v), cotangent)

    return both


def compared(name, contenders, args, timer=timing.gpu_us):
    """Returns each contender's time, and its error relative to the last contender's results."""
    row, want = {"name": name}, list(contenders.values())[-1](*args)
    for label, function in contenders.items():
        start = time.perf_counter()
        got = function(*args)
        first = time.perf_counter() - start
        error = chains.error(*(x if isinstance(x, tuple) else (x,) for x in (got, want)))
        row[label] = {"us": timer(function, [args]), "error": error, "first_call_s": first}
    print(name, *(f"{x}: {row[x]['us']:.1f} us, error {row[x]['error']:.0e};" for x in contenders), flush=True)
    return row


def causal():
    rows = []
    for size in (128, 64):
        q, k, v, cotangent = (randn(BATCH, HEADS, LENGTH, size) for _ in range(4))
        forward, theirs = functools.partial(fw.attention, causal=True, return_lse=True), peers.cudnn_causal(q, k, v)
        contenders = {"fusewright": forward, "cudnn": lambda *args, run=theirs: ((x := run(*args))[0], x[1][..., 0])}
        rows.append(compared(f"forward, head size {size}", contenders, (q, k, v)))
        args = q, k, v, *forward(q, k, v), cotangent
        contenders = {"fusewright": functools.partial(fw.attention_backward, causal=True)}
        contenders["cudnn"] = peers.cudnn_causal_backward(*args, deterministic=False)
        contenders["deterministic"] = peers.cudnn_causal_backward(*args, deterministic=True)
        rows.append(compared(f"backward, head size {size}", contenders, args))
    return rows


def modifications(name, tanh, slopes, documents):
    score_mod = {
        "soft-capping": lambda score, b, h, i, j: 30 * tanh(score / 30),
        "ALiBi": lambda score, b, h, i, j: score + slopes[h] * (j - i),
    }.get(name)
    mask_mod = {
        "sliding window": lambda b, h, i, j: (j <= i) & (i - j < 1024),
        "documents": lambda b, h, i, j: (j <= i) & (documents[b, i] == documents[b, j]),
    }.get(name, lambda b, h, i, j: j <= i)
    return {"score_mod": score_mod, "mask_mod": mask_mod}


def variant(name, is_trained):
    """All contenders get the same score_mod and mask_mod. FlexAttention's BlockMask is made before the timing."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.manual_seed(0)
    torch.compiler.reset()
    slopes = torch.exp2(torch.arange(1, HEADS + 1, device="cuda") * (-8 / HEADS))
    documents = (torch.rand(BATCH, LENGTH, device="cuda") < 1 / 1024).cumsum(1, dtype=torch.int32)

    contenders = {"fusewright": functools.partial(fw.attention, **modifications(name, fw.tanh, slopes, documents))}
    score_mod, mask_mod = modifications(name, torch.tanh, slopes, documents).values()
    blocks = create_block_mask(mask_mod, BATCH if name == "documents" else None, None, LENGTH, LENGTH)
    for label, backend in (("compiled", "fusewright"), ("flex", "inductor")):
        compiled = torch.compile(flex_attention, backend=backend, dynamic=False)
        contenders[label] = functools.partial(compiled, score_mod=score_mod, block_mask=blocks)
    args = [randn(BATCH, HEADS, LENGTH, 128).requires_grad_(is_trained) for _ in range(3)]
    if not is_trained:
        return contenders, args
    return {label: with_gradients(f) for label, f in contenders.items()}, [*args, torch.randn_like(args[0])]


def _compile_variant(name, is_trained):
    contenders, args = variant(name, is_trained)
    for function in contenders.values():
        function(*args)


def flex():
    cases = [(name, is_trained) for is_trained in (False, True) for name in VARIANTS]
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile_variant, *zip(*cases, strict=True)))
    return [compared(name, *variant(name, is_trained)) | {"trained": is_trained} for name, is_trained in cases]


def decode():
    rows, rate = [], timing.ceiling("cuda")
    for batch, keys, page in ((32, 8192, 16), (32, 8192, 256), (32, 8192, 1), (4, 8192, 16), (1, 131072, 16)):
        count = batch * keys // page
        q, k, v = randn(batch, 32, 1, 128), randn(count, 8, page, 128), randn(count, 8, page, 128)
        table = torch.randperm(count, device="cuda", dtype=torch.int32).view(batch, -1)
        lengths = torch.full((batch,), keys, device="cuda", dtype=torch.int32)
        ours = functools.partial(fw.attention, page_table=table, kv_lengths=lengths)
        unpaged = [x[table].transpose(1, 2).flatten(2, 3) for x in (k, v)]
        theirs = functools.partial(F.scaled_dot_product_attention, q, *unpaged, enable_gqa=True)
        contenders = {"fusewright": ours, "pytorch": lambda *_, run=theirs: run()}
        row = compared(f"batch {batch}, {keys} keys, pages of {page}", contenders, (q, k, v))
        rows.append(row | {"floor_us": timing.size((k, v)) / rate})
    return rows


#: Batch, query heads, KV heads, queries, keys, head size, dtype, and any of "causal", "bias" and "dropout".
SHAPES = [
    (8, 12, 12, 1024, 1024, 64, torch.bfloat16, "causal"),
    (2, 32, 8, 2048, 2048, 64, torch.bfloat16, "causal"),
    (1, 32, 8, 8192, 8192, 128, torch.bfloat16, "causal"),
    (1, 32, 8, 512, 512, 128, torch.bfloat16, "causal"),
    (2, 8, 8, 4096, 4096, 256, torch.bfloat16, "causal"),
    (64, 12, 12, 197, 197, 64, torch.float16, ""),
    (4, 24, 24, 4096, 4096, 128, torch.bfloat16, ""),
    (4, 8, 8, 4096, 77, 40, torch.float16, ""),
    (8, 20, 20, 1500, 1500, 64, torch.float16, ""),
    (32, 12, 12, 512, 512, 64, torch.bfloat16, "bias"),
    (2, 32, 32, 2048, 2048, 128, torch.bfloat16, "bias"),
    (2, 8, 8, 2048, 2048, 256, torch.bfloat16, "bias"),
    (8, 12, 12, 1024, 1024, 64, torch.bfloat16, "causal dropout"),
    (2, 32, 32, 2048, 2048, 128, torch.bfloat16, "causal dropout"),
    (32, 12, 12, 512, 512, 64, torch.bfloat16, "dropout"),
    (1, 32, 8, 1, 2048, 128, torch.bfloat16, ""),
    (16, 32, 8, 1, 4096, 128, torch.bfloat16, ""),
    (16, 32, 8, 1, 4096, 128, torch.bfloat16, "bias"),
    (8, 12, 12, 1024, 1024, 64, torch.float32, "causal"),
    (2, 16, 16, 2048, 2048, 128, torch.float32, ""),
]
CPU_SHAPES = [
    (1, 12, 12, 1024, 1024, 64, torch.float32, "causal"),
    (8, 12, 12, 128, 128, 64, torch.float32, "bias"),
    (1, 8, 8, 2048, 2048, 128, torch.float32, ""),
    (1, 8, 2, 1024, 1024, 128, torch.bfloat16, "causal"),
    (1, 32, 8, 1, 2048, 128, torch.float32, ""),
]


def _by_flash(*args, **options):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(*args, **options)


def _beside_pytorch(shape, device):
    """Yields a shape's forward case and, unless it is decoding, its forward and backward case."""
    batch, heads, kv_heads, queries, keys, size, dtype, kind = shape
    made = functools.partial(randn, device=device, dtype=dtype)
    args = [made(batch, n, count, size).transpose(1, 2) for n, count in ((queries, heads), *[(keys, kv_heads)] * 2)]
    bias = made(batch, 1, queries, keys) if kind == "bias" else None
    is_causal, dropout = "causal" in kind, 0.1 * ("dropout" in kind)
    ours = functools.partial(fw.attention, causal=is_causal, bias=bias, dropout=dropout, seed=1)
    options = {"attn_mask": bias, "is_causal": is_causal, "dropout_p": dropout, "enable_gqa": heads != kv_heads}
    contenders = {"fusewright": ours, "pytorch": functools.partial(F.scaled_dot_product_attention, **options)}
    if device == "cuda" and dtype != torch.float32 and bias is None:
        contenders = {"flash": functools.partial(_by_flash, **options)} | contenders
    name = f"{batch}x{heads}/{kv_heads}x{queries}/{keys}x{size} {str(dtype).removeprefix('torch.')} {kind}".strip()
    yield name, contenders, args
    if queries > 1:
        trained = [*(x.detach().requires_grad_() for x in args), torch.randn_like(args[0])]
        yield f"{name}, trained", {label: with_gradients(f) for label, f in contenders.items()}, trained


def _compile_shape(shape):
    for _, contenders, args in _beside_pytorch(shape, "cuda"):
        contenders["fusewright"](*args)


def shapes(device):
    if device == "cpu":
        timing.keep_freed_memory()
        return [compared(*case, timing.cpu_us) for shape in CPU_SHAPES for case in _beside_pytorch(shape, device)]
    with concurrent.futures.ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile_shape, SHAPES))
    timer = functools.partial(timing.gpu_us, replays=7)
    return [compared(*case, timer) for shape in SHAPES for case in _beside_pytorch(shape, device)]


@fw.jit
def _step(q, k, v, cotangent):
    out, pullback = fw.vjp(functools.partial(fw.attention, mask_mod=lambda b, h, i, j: j <= i), q, k, v)
    return out, pullback(cotangent)


def memory(device):
    """Measures the peak memory of a forward and a backward pass, not counting their arguments."""
    rows = []
    for length in (4096, 10240, 20480, 40960):
        args = [
            randn(1, 16 if device == "cuda" else 1, length, 64, device=device, dtype=torch.float16) for _ in range(4)
        ]
        if device == "cuda":
            gc.collect()  # garbage that is freed during the step would hide its memory
            torch.cuda.reset_peak_memory_stats()
            before, _ = torch.cuda.memory_allocated(), _step(*args)
            peak = torch.cuda.max_memory_allocated() - before
        else:
            args = list(map(np.asarray, args))
            _step.plan(*args), _step(*(x[:, :, :4096].copy() for x in args))
            tracemalloc.start()
            _step(*args)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        rows.append({"tokens": length, "mb": peak / 1e6})
        print(rows[-1], flush=True)
    return rows


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parts = {"causal": causal, "flex": flex, "decode": decode} if device == "cuda" else {}
    parts |= {"shapes": functools.partial(shapes, device), "memory": functools.partial(memory, device)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; all by default")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    found = {"hardware": timing.hardware(device)} | {name: parts[name]() for name in options.parts or parts}
    if options.json:
        options.json.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
