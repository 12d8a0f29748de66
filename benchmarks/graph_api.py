"""Times the same programs on NVIDIA's cuDNN frontend and on `fusewright.cudnn`, in one process.

    python benchmarks/graph_api.py [--json FILE] [WORDS]

Each library runs its heuristics' first plan. Given words, it measures only the rows whose names contain one.
"""

import argparse
import functools
import json
import statistics
import time
from pathlib import Path

import torch
from timing import ceiling, gpu_us, hardware, size

from fusewright import cudnn as ours

HALF = torch.bfloat16
#: For each norm, the dims of its inputs. Images are channels-last.
SHAPES = {
    "layernorm": [(32768, 1024, 1, 1), (16384, 4096, 1, 1), (4096, 1600, 1, 1)],
    "rmsnorm": [(32768, 1024, 1, 1), (16384, 4096, 1, 1), (4096, 1600, 1, 1)],
    "adalayernorm": [(16, 1024, 1152), (8, 4096, 3072)],
    "instancenorm": [(16, 64, 128, 128), (32, 256, 32, 32)],
    "batchnorm": [(128, 64, 56, 56), (128, 256, 14, 14), (128, 512, 28, 28)],
}


@functools.cache
def handle_of(cudnn):
    return cudnn.create_handle()


def new_graph(cudnn, **options):
    types = cudnn.data_type
    return cudnn.pygraph("benchmark", types.BFLOAT16, types.FLOAT, types.FLOAT, handle_of(cudnn), **options)


def described(cudnn, describe, arrays, **options):
    """Builds a graph. `describe(cudnn, graph, *tensors)` pairs each output with an array of its dtype and layout."""
    graph = new_graph(cudnn, **options)
    inputs = [graph.tensor_like(x) for x in arrays]
    outputs = describe(cudnn, graph, *inputs)
    for item, like in outputs:
        item.set_output(True).set_data_type(like.dtype).set_dim(like.shape).set_stride(like.stride())
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return graph, inputs, outputs


def built(cudnn, describe, arrays):
    graph, inputs, outputs = described(cudnn, describe, arrays)
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device="cuda")

    def run(*arrays):
        results = {item: torch.empty_like(like) for item, like in outputs}
        cudnn.set_stream(handle_of(cudnn), torch.cuda.current_stream().cuda_stream)
        graph.execute(dict(zip(inputs, arrays, strict=True)) | results, workspace, handle_of(cudnn))
        return list(results.values())

    return run


def image(dim, dtype=HALF):
    x = torch.randn(dim, device="cuda", dtype=dtype)
    return x.to(memory_format=torch.channels_last) if len(dim) == 4 else x


class Norm:
    def __init__(self, name, dim):
        self.name, self.dim, is_image = name, dim, name in ("instancenorm", "batchnorm")
        self.x = image(dim)
        own = (dim[0], 1, dim[2]) if name == "adalayernorm" else (1, dim[1], 1, 1)
        self.scale = image(own, torch.float32 if is_image else HALF)
        axes = {"adalayernorm": (2,), "instancenorm": (2, 3), "batchnorm": (0, 2, 3)}.get(name, (1, 2, 3))
        mean = self.x.float().mean(axes, keepdim=True)
        self.stats = [mean, mean * 0 + 1][name == "rmsnorm" :]
        self.eps = torch.full([1] * len(dim), 1e-5)

    def node(self, cudnn, graph, x, scale, bias, eps):
        if self.name == "batchnorm":
            return graph.batchnorm(x, scale, bias, None, None, eps, None)[:3]
        return getattr(graph, self.name)(
            cudnn.norm_forward_phase.TRAINING, x, scale, None if self.name == "rmsnorm" else bias, eps
        )

    def forward(self, cudnn, graph, *tensors):
        return list(zip(self.node(cudnn, graph, *tensors), [self.x, *self.stats], strict=True))

    def backward(self, _, graph, *tensors):
        found = getattr(graph, f"{self.name}_backward")(*tensors, *[False] * (self.name == "rmsnorm"))
        return [(item, like) for item, like in zip(found, (self.x, self.scale, self.scale), strict=True) if item]

    def between(self, before, after):
        """Describes the norm, with a multiply before it if `before` and a GELU after it if `after`."""

        def describe(cudnn, graph, x, other, *others):
            y, *stats = self.node(cudnn, graph, graph.mul(x, other) if before else x, *others)
            return list(zip([graph.gelu_approx_tanh(y) if after else y, *stats], [self.x, *self.stats], strict=True))

        return describe

    def sets(self, count, *others):
        """Returns enough input sets to overflow the L2 cache."""
        return [
            (*(image(self.dim) for _ in range(count)), *others) for _ in range(max(2, min(8, 2**29 // size(self.x))))
        ]


def fused_times(cudnn, norm, sets):
    """Times each split of mul + norm + GELU that the library accepts. The ops that are split off run in PyTorch."""
    for before, after in ((True, True), (True, False), (False, True), (False, False))[: 1 if cudnn is ours else 4]:
        try:
            inner = built(cudnn, norm.between(before, after), sets[0])
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
            continue

        def run(x, other, *others, inner=inner, before=before, after=after):
            y, *stats = inner(x if before else x * other, other, *others)
            return y if after else torch.nn.functional.gelu(y, approximate="tanh"), *stats

        yield gpu_us(run, sets), run(*sets[0])


def compared(name, sets, results, rate):
    (mine, got), (theirs, want) = results
    for a, b in zip(got, want, strict=True):
        assert (a.float() - b.float()).abs().max() <= 0.03 * b.float().abs().max(), f"{name} disagrees"
    share = (size(sets[0]) + size(got)) / rate / mine
    print(f"| {name} | {mine:.1f} | {share:.0%} | {theirs:.1f} | {theirs / mine:.2f} |", flush=True)
    return {"name": name, "fusewright": mine, "share": share, "cudnn": theirs}


def norms(real, wanted):
    rate, rows = ceiling("cuda"), []
    print("| | fusewright, us | of the ceiling | cuDNN, us | ratio |\n|---|--:|--:|--:|--:|")
    for name, dim in ((name, dim) for name, dims in SHAPES.items() for dim in dims):
        norm, shape = Norm(name, dim), "x".join(str(n) for n in dim if n != 1)
        parameters = norm.scale, norm.scale + 1, norm.eps
        for way, count, others in (("forward", 1, parameters), ("backward", 2, (norm.scale, *norm.stats))):
            if wanted(row := f"{name} {way} {shape}"):
                sets = norm.sets(count, *others)
                runs = (built(cudnn, getattr(norm, way), sets[0]) for cudnn in (ours, real))
                rows.append(compared(row, sets, [(gpu_us(run, sets), run(*sets[0])) for run in runs], rate))
        if dim == SHAPES[name][0] and wanted(row := f"mul, {name}, gelu {shape}"):
            sets = norm.sets(2, *parameters)
            fastest = [min(fused_times(cudnn, norm, sets), key=lambda x: x[0]) for cudnn in (ours, real)]
            rows.append(compared(row, sets, fastest, rate))
    return rows


def execute_us(cudnn, describe, arrays, fresh):
    """Returns the median host time of `execute`. With `fresh`, each call gets arrays at new addresses."""
    graph, inputs, outputs = described(cudnn, describe, arrays)
    workspace, handle = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device="cuda"), handle_of(cudnn)
    cudnn.set_stream(handle, 0)
    packs = [
        {item: x.clone() for item, x in (*zip(inputs, arrays, strict=True), *outputs)}
        for _ in range(3000 if fresh else 1)
    ]
    samples = []
    for at in range(0, 3000, 100):
        batch = [packs[(at + step) % len(packs)] for step in range(100)]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for pack in batch:
            graph.execute(pack, workspace, handle)
        samples.append((time.perf_counter() - start) * 1e4)
    return statistics.median(samples)


def rebuild_ms(cudnn, program, batches):
    """Times creating and building a pygraph with a kernel cache, for each batch size but the first."""
    cache, samples = cudnn.create_kernel_cache(), []
    for batch in batches:
        describe, arrays = program(batch)
        start = time.perf_counter()
        described(cudnn, describe, arrays, kernel_cache=cache)
        samples.append((time.perf_counter() - start) * 1e3)
    return samples[1:]


def layernorm(batch, columns=1024):
    norm = Norm("layernorm", (batch * 128, columns, 1, 1))
    return norm.forward, (norm.x, norm.scale, norm.scale + 1, norm.eps)


def linear(batch, columns=1024):
    x, w, bias = image((1, batch * 128, columns)), image((1, columns, columns)), image((1, 1, columns))
    return lambda _, g, *t: [(g.relu(g.bias(g.matmul(*t[:2]), t[2])), x)], (x, w, bias)


def attention(batch, columns=1024):
    q, k, v = (torch.randn(batch, 8, columns // 2, 64, device="cuda", dtype=HALF) for _ in range(3))
    return lambda _, g, *t: [(g.sdpa(*t, generate_stats=False, attn_scale=0.125, use_causal_mask=True)[0], q)], (
        q,
        k,
        v,
    )


def host(real):
    programs, libraries = (layernorm, linear, attention), {"fusewright": ours, "cudnn": real}
    found = {"execute": [], "rebuild": []}
    print("\n| execute, us on the host | fusewright | cuDNN |\n|---|--:|--:|")
    for program, fresh in ((program, fresh) for program in programs for fresh in (False, True)):
        name = f"{program.__name__}, {'new' if fresh else 'the same'} arrays"
        times = {label: execute_us(cudnn, *program(1, 128), fresh) for label, cudnn in libraries.items()}
        found["execute"].append({"name": name} | times)
        print(f"| {name} | {times['fusewright']:.1f} | {times['cudnn']:.1f} |", flush=True)
    print("\n| a new batch size, ms | median | slowest | cuDNN's median | slowest |\n|---|--:|--:|--:|--:|")
    for program in programs:
        row, cells = {"name": program.__name__}, []
        for label, cudnn in libraries.items():
            try:
                samples = rebuild_ms(cudnn, program, [16, 8, 24, 32, 17, 3, 48, 64, 5, 100, 12, 2])
                row[label] = {"median": statistics.median(samples), "slowest": max(samples)}
                cells += (f"{ms:.1f}" for ms in row[label].values())
            except real.cudnnGraphNotSupportedError:
                row[label] = {}
                cells += "refused", ""
        found["rebuild"].append(row)
        print(f"| {program.__name__} | {' | '.join(cells)} |", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    import cudnn as real

    def wanted(row):
        return not options.words or any(word in row for word in options.words)

    found = {"hardware": f"{hardware('cuda')}, cuDNN {real.backend_version_string()}, frontend {real.__version__}"}
    print(f"{found['hardware']}\n")
    if wanted("host"):
        found |= host(real)
    found["norms"] = norms(real, wanted)
    if options.json:
        options.json.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
