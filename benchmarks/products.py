"""Times matmuls and convolutions: our kernels beside hand-written ones, models' layers, and the fused loss."""

import argparse
import concurrent.futures
import json
import multiprocessing
import statistics
import time
from pathlib import Path

import chains
import peers
import timing
import torch
import torch.nn.functional as F
from workloads import NHWC, Workload, bf16, f32, randn

import fusewright as fw

OURS = {"library_calls": False}


def linear_gelu(x, w, b):
    return F.gelu(F.linear(x, w, b), approximate="tanh")


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def int8_inputs(m, n, k, is_row_major):
    def make(device):
        a, b = (torch.randint(-4, 4, shape, device=device, dtype=torch.int8) for shape in ((m, k), (k, n)))
        return (
            a,
            b if is_row_major else b.t().contiguous().t(),
            torch.randint(-9, 9, (m, n), device=device, dtype=torch.int32),
        )

    return make


def images(n, c, size, k, taps):
    def make(device):
        x, w, b = randn((n, c, size, size), (k, c, taps, taps), (k,))(device)
        return x.contiguous(memory_format=NHWC), w.contiguous(memory_format=NHWC), b

    return make


def conv_relu(x, w, b):
    return F.relu(F.conv2d(x, w, b, padding=w.shape[-1] // 2))


def gpu_workloads() -> list[Workload]:
    gelu = {"cudnn": peers.cudnn_linear_gelu, "cublaslt": peers.cublaslt_linear_gelu, "triton": peers.triton_matmul}
    return [
        *(
            Workload(f"linear_gelu {m}x{n}x{k}", linear_gelu, randn((m, k), (n, k), (n,)), gelu)
            for m, n, k in ((8192, 4096, 4096), (16384, 3072, 768))
        ),
        Workload(
            "swiglu_gemm 8192x5632x2048",
            swiglu,
            randn((8192, 2048), *[(5632, 2048)] * 2),
            {"triton": peers.triton_matmul},
        ),
        *(
            Workload(
                f"int8_gemm_add {name} 16384x16384x512",
                lambda a, b, c: torch._int_mm(a, b) + c,
                int8_inputs(16384, 16384, 512, name == "b_row"),
            )
            for name in ("b_col", "b_row")
        ),
        Workload(
            "conv3x3_bias_relu nhwc 128x128x28x28",
            conv_relu,
            images(128, 128, 28, 128, 3),
            {"cudnn": peers.cudnn_conv_bias_relu},
        ),
    ]


def cpu_workloads() -> list[Workload]:
    return [
        Workload(
            f"linear_gelu f32 {m}x{n}x{k}",
            lambda x, w, b: F.gelu(F.linear(x, w, b)),
            randn((m, k), (n, k), (n,), dtype=f32),
        )
        for m, n, k in ((1024, 3072, 768), (2048, 1024, 1024), (128, 3072, 768), (16, 4096, 1024))
    ]


#: Each layer's function, and its inputs' shapes for an M x N x K matmul.
LAYERS = {
    "linear": (F.linear, lambda m, n, k: ((m, k), (n, k), (n,))),
    "gelu": (linear_gelu, lambda m, n, k: ((m, k), (n, k), (n,))),
    "relu": (lambda x, w: F.relu(F.linear(x, w)), lambda m, n, k: ((m, k), (n, k))),
    "residual": (lambda x, w, r: F.linear(x, w) + r, lambda m, n, k: ((m, k), (n, k), (m, n))),
    "swiglu": (swiglu, lambda m, n, k: ((m, k), (n, k), (n, k))),
    "gelu backward": (
        lambda g, w, x: torch.ops.aten.gelu_backward(g @ w, x, approximate="tanh"),
        lambda m, n, k: ((m, k), (k, n), (m, n)),
    ),
}
#: A model, its layer, N and K, and the values of M.
MODELS = [
    ("GPT-2", "gelu", 3072, 768, (1, 64, 1024, 32768)),
    ("GPT-2", "residual", 768, 3072, (8, 1024, 16384)),
    ("GPT-2", "linear", 2304, 768, (8192,)),
    ("GPT-2", "linear", 50257, 768, (4096,)),
    ("GPT-2", "gelu backward", 3072, 768, (16384,)),
    ("Llama 3 8B", "swiglu", 14336, 4096, (1, 16, 128, 512, 4096)),
    ("Llama 3 8B", "residual", 4096, 14336, (1, 32, 256, 4096)),
    ("Llama 3 8B", "residual", 4096, 4096, (4, 128, 2048)),
    ("Qwen2 0.5B", "swiglu", 4864, 896, (2, 256, 32768)),
    ("BERT large", "gelu", 4096, 1024, (384, 4096)),
    ("BERT large", "residual", 1024, 1024, (512, 16384)),
    ("ViT-B", "gelu", 3072, 768, (197, 12608)),
    ("T5 small", "relu", 2048, 512, (100, 8192)),
    ("Whisper large", "residual", 1280, 5120, (1500,)),
]
#: ResNet-50's convolutions: batch, input channels, image size, output channels and filter size.
IMAGES = [(64, 64, 56, 64, 3), (64, 256, 56, 64, 1), (64, 256, 14, 256, 3), (1, 512, 7, 512, 3)]


def model_workloads() -> list[Workload]:
    found = [
        Workload(f"{model} {layer} {m}x{n}x{k}", LAYERS[layer][0], randn(*LAYERS[layer][1](m, n, k)))
        for model, layer, n, k, rows in MODELS
        for m in rows
    ]
    return found + [
        Workload(f"ResNet-50 conv {'x'.join(map(str, sizes))}", conv_relu, images(*sizes)) for sizes in IMAGES
    ]


def _share_of_layers(numbers, compiled, gpu) -> list[dict]:
    """Times one worker's layers. The workers compile in parallel, and then use the GPU one at a time."""
    torch.set_grad_enabled(False)
    torch._dynamo.config.recompile_limit = 64
    ready = []
    try:
        for number in numbers:
            work = model_workloads()[number]
            settings = {
                "apart": {"options": {"pattern_matcher": False, "shape_padding": False}},  # keeps eager's library call
                "inductor": {},
                "fusewright": {"backend": "fusewright", "options": OURS},
            }
            functions = {label: torch.compile(work.fn, dynamic=False, **given) for label, given in settings.items()}
            args = work.inputs("cuda")
            assert all(chains.error(function(*args), work.fn(*args)) < 2e-2 for function in functions.values()), (
                work.name
            )
            ready.append(({"name": work.name, "number": number}, work, functions))
        torch.cuda.synchronize()
    finally:
        compiled.wait()
    with gpu:
        for row, work, functions in ready:
            sets = [work.inputs("cuda")]
            sets += (work.inputs("cuda") for _ in range(min(24, max(1, int(2e8 // timing.size(sets))))))
            turns = [
                {label: timing.gpu_us(function, sets, replays=3) for label, function in functions.items()}
                for _ in range(3)
            ]
            row |= {label: statistics.median(turn[label] for turn in turns) for label in functions}
            print(row, flush=True)
    return [row for row, *_ in ready]


def layers(workers: int) -> list[dict]:
    context, numbers = multiprocessing.get_context("spawn"), range(len(model_workloads()))
    with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        shared = manager.Barrier(workers), manager.Lock()
        shares = [pool.submit(_share_of_layers, numbers[first::workers], *shared) for first in range(workers)]
        return sorted((row for share in shares for row in share.result()), key=lambda row: row["number"])


def loss(tokens: int = 8192, width: int = 2048, classes: int = 128256) -> dict:
    """Times the loss's forward and backward passes, and measures their peak memory beyond the inputs."""
    x, weight = (
        torch.randn(rows, width, device="cuda", dtype=bf16).mul_(0.2).requires_grad_() for rows in (tokens, classes)
    )
    targets = torch.randint(classes, (tokens,), device="cuda")
    contenders = {
        "eager": lambda x, w, targets: F.cross_entropy(F.linear(x, w).float(), targets),
        "liger": peers.liger_linear_cross_entropy(),
        "fusewright": fw.linear_cross_entropy,
    }
    rows, want = {}, None
    for label, function in contenders.items():
        seconds = []
        for _ in range(8):
            x.grad = weight.grad = None
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            before, start = torch.cuda.memory_allocated(), time.perf_counter()
            (value := function(x, weight, targets)).backward()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
            peak = torch.cuda.max_memory_allocated() - before
            time.sleep(0.1)
        got = value.detach(), x.grad, weight.grad
        want = want or got
        rows[label] = {
            "ms": statistics.median(seconds[1:]) * 1e3,
            "mb": peak / 1e6,
            "first_call_s": seconds[0],
            "error": chains.error(got, want),
        }
        print(label, rows[label], flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["kernels", "layers", "loss"])
    parser.add_argument("--tuned", action="store_true", help="add Inductor's max-autotune to the kernels' peers")
    parser.add_argument("--workers", type=int, default=10, help="how many processes compile the layers")
    parser.add_argument("--turns", type=int, default=101, help="how many times each contender is timed on a CPU")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.part == "kernels":
        found = chains.measure_all(gpu_workloads() if options.device == "cuda" else cpu_workloads(), options, OURS)
    else:
        found = {
            "hardware": timing.hardware("cuda"),
            "rows": layers(options.workers) if options.part == "layers" else loss(),
        }
    if options.json:
        options.json.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
