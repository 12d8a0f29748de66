"""Times scans, sorts, scatters, experts and hidden matmuls beside their peers. Other shapes follow the main ones."""

import chains
import torch
import torch.nn.functional as F
from workloads import Workload, f32, randn

aten = torch.ops.aten


def uniform(bound, count, device):
    return torch.randint(bound, (count,), device=device)


def zipf(bound, count, device):
    """Index i has a probability of about 1 / i, as the words of a text do."""
    return (bound ** torch.rand(count, device=device, dtype=torch.float64)).long() - 1


def top_p(logits):
    """The probabilities that nucleus sampling draws from, largest first."""
    p = logits.softmax(-1).sort(-1, descending=True).values
    return p * (p.cumsum(-1) - p < 0.9)


def router(logits):
    weights, chosen = logits.softmax(-1).topk(8)
    return weights / weights.sum(-1, keepdim=True), chosen


def expert_swiglu(x, w, ends):
    gate, up = torch._grouped_mm(x, w.transpose(1, 2), ends).chunk(2, -1)
    return F.silu(gate) * up


def on_floats(name, function, *shape):
    return Workload(f"{name} f32 {'x'.join(map(str, shape))}", function, randn(shape, dtype=f32))


def cumsum(*shape, axis=-1):
    return on_floats("cumsum" if axis == -1 else "cumsum_columns", lambda x: x.cumsum(axis), *shape)


def embedding_backward(rows, width, table, draw=uniform):
    return Workload(
        f"embedding_bwd f32 {rows}x{width} {draw.__name__}",
        lambda g, i: aten.embedding_dense_backward(g, i, table, -1, False),
        lambda device: (*randn((rows, width), dtype=f32)(device), draw(table, rows, device)),
    )


def gather_scatter(nodes, width, edges, draw=uniform):
    def inputs(device):
        return *randn((nodes, width), dtype=f32)(device), uniform(nodes, edges, device), draw(nodes, edges, device)

    name = f"gather_scatter f32 {nodes}x{width} {draw.__name__}"
    return Workload(name, lambda x, i, j: torch.zeros_like(x).index_add(0, j, x[i]), inputs)


def scatter_add(count, targets, draw=uniform):
    return Workload(
        f"scatter_add f32 {count} into {targets} {draw.__name__}",
        lambda x, i: x.new_zeros(targets).scatter_add(0, i, x),
        lambda device: (*randn((count,), dtype=f32)(device), draw(targets, count, device)),
    )


def embedding_bag(table, width, bags, length):
    return Workload(
        f"embedding_bag f32 {bags}x{length}x{width}",
        lambda weight, i: F.embedding_bag(i, weight, mode="sum"),
        lambda device: (
            *randn((table, width), dtype=f32)(device),
            uniform(table, bags * length, device).view(bags, -1),
        ),
    )


def searchsorted(length, count):
    def inputs(device):
        return torch.randn(length, device=device).sort().values, torch.randn(count, device=device)

    return Workload(f"searchsorted f32 {count} in {length}", lambda a, b: torch.searchsorted(a, b), inputs)


def experts(tokens, count, n, k):
    def inputs(device):
        ends = uniform(tokens, count, device).sort().values.int()
        ends[-1] = tokens
        return *randn((tokens, k), (count, 2 * n, k))(device), ends

    return Workload(f"expert_swiglu {count}x{tokens}x{n}x{k}", expert_swiglu, inputs)


def hidden_matmul(batch, length):
    name, shape = f"hidden_matmul f32 {batch}x{length}x{length}x{length}", (batch, length, length)
    return Workload(name, lambda a, b: (a[:, :, None] * b[:, None]).sum(-1), randn(shape, shape, dtype=f32))


def gpu_workloads() -> list[Workload]:
    return [
        cumsum(4096, 16384),
        cumsum(6 * 10**7),
        cumsum(16384, 4096, axis=0),
        on_floats("router_top8", lambda x: x.softmax(-1).topk(8).values, 262144, 128),
        on_floats("top50", lambda x: x.topk(50).values, 64, 128256),
        on_floats("top_p", top_p, 64, 128256),
        embedding_backward(16384, 768, 50257),
        gather_scatter(200000, 128, 4 * 10**6),
        experts(32768, 64, 768, 2048),
        cumsum(500000, 77),
        cumsum(300, 100003),
        cumsum(40000, 500, axis=0),
        on_floats("logcumsumexp", lambda x: x.logcumsumexp(-1), 4096, 8192),
        on_floats("router_with_indices", router, 65536, 256),
        on_floats("sort", lambda x: x.sort(stable=True), 16384, 1000),
        on_floats("sort", lambda x: x.sort(stable=True), 10**7),
        searchsorted(10**5, 10**7),
        embedding_backward(16384, 768, 50257, zipf),
        gather_scatter(200000, 100, 4 * 10**6, zipf),
        scatter_add(10**7, 10**5),
        embedding_bag(10**6, 64, 65536, 20),
        on_floats("histc", lambda x: x.histc(256, -4, 4), 3 * 10**7),
        experts(8192, 8, 3584, 4096),
        hidden_matmul(1536, 64),
    ]


def cpu_workloads() -> list[Workload]:
    return [
        cumsum(1024, 4096),
        cumsum(4 * 10**6),
        cumsum(4096, 1024, axis=0),
        on_floats("cumprod", lambda x: (1 + x / 100).cumprod(-1), 1024, 4096),
        on_floats("cummax", lambda x: x.cummax(-1), 1024, 4096),
        on_floats("logcumsumexp", lambda x: x.logcumsumexp(-1), 256, 4096),
        on_floats("router_top8", lambda x: x.softmax(-1).topk(8).values, 16384, 128),
        on_floats("top50", lambda x: x.topk(50), 16, 128256),
        on_floats("top_p", top_p, 4, 128256),
        on_floats("sort", lambda x: x.sort(stable=True), 16384, 40),
        on_floats("sort", lambda x: x.sort(stable=True), 10**6),
        searchsorted(10**4, 10**6),
        embedding_backward(4096, 256, 20000),
        gather_scatter(20000, 64, 200000),
        gather_scatter(20000, 64, 200000, zipf),
        scatter_add(4 * 10**6, 10**5),
        embedding_bag(10**5, 64, 8192, 20),
        on_floats("histc", lambda x: x.histc(256, -4, 4), 4 * 10**6),
        experts(512, 8, 128, 256),
        hidden_matmul(96, 64),
    ]


if __name__ == "__main__":
    chains.main(__doc__, gpu_workloads, cpu_workloads)
