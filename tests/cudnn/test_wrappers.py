"""The short forms of the cuDNN front end: its decorators, `Graph`, and the ops on arrays."""

import pytest
import torch
import torch.nn.functional as F

from fusewright import cudnn
from tests.cudnn.support import (
    T,
    close,
    gradients,
    ints,
    moved,
    new_handle,
    randn,
)


def test_jit_graph_and_graph_cache(hardware):
    calls = []

    @cudnn.jit(heur_modes=cudnn.heur_mode.A)
    @cudnn.graph_cache(key_fn=lambda x: x.shape, maxsize=2)
    def negation(x):
        calls.append(len(x))
        with cudnn.graph(new_handle(hardware)) as (g, _):
            return g, [a := g.tensor_like(x), g.neg(a).set_output(True)]

    for n in (8, 16, 8, 24, 16, 8):
        x = moved(randn(n, dtype=torch.float16), hardware)
        graph, uids = negation(x)
        graph.execute(dict(zip(uids, (x, y := torch.zeros_like(x)), strict=True)), 0)
        assert torch.equal(y, -x)
    assert calls == [8, 16, 24, 8]


def test_the_wrapper_takes_arrays_and_allocates_outputs(hardware):
    x, w = (moved(randn(*shape, dtype=torch.float16), hardware) for shape in ((1, 24, 16), (1, 16, 8)))
    options = {"io_data_type": torch.float16, "intermediate_data_type": T.FLOAT, "compute_data_type": T.FLOAT}
    with cudnn.Graph(handle=new_handle(hardware), inputs=["matmul.0::0", w], outputs=["y"], **options) as graph:
        product = graph.matmul(x, B=w)
        graph.relu(product, name="last").set_output(True).set_name("y")
        with pytest.raises(ValueError, match="named 'last'"):
            graph.neg(product, name="last")
        with pytest.raises(RuntimeError, match="builds and runs itself"):
            graph.validate()
        with pytest.raises(RuntimeError, match="end of its"):
            graph(x, w)
    want = (x.double() @ w.double()).relu()
    close(graph(x, w), want)
    close(graph({"matmul.0::0": x, "matmul.0::B": w})["last::OUT_0"], want)
    for call, words in [
        (lambda: graph(x), "2 arrays"),
        (lambda: graph({"matmul.0::0": x}), "no array"),
        (lambda: graph.set_io_tuples([x], ["y"]), "must be among"),
        (lambda: graph.set_io_tuples([x, w], [product]), "virtual"),
        (lambda: cudnn.Graph(inputs="x"), "list"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def causal(x, w, bias):
    return F.silu(F.conv1d(F.pad(x, (w.shape[1] - 1, 0)), w[:, None], bias, groups=len(w)))


def test_causal_conv1d(hardware):
    x, w, bias, grad = arrays = [moved(randn(*shape), hardware) for shape in ((2, 6, 40), (6, 4), (6,), (2, 6, 40))]
    outputs = [torch.full_like(like, torch.nan) for like in (x, x, w, bias)]
    given, made = ([item.data_ptr() for item in items] for items in (arrays, outputs))
    cudnn.causal_conv1d_forward(0, *given[:3], made[0], 2, 6, 40, 4, 0, 1)
    cudnn.causal_conv1d_backward(0, *given, *made[1:], 2, 6, 40, 4, 0, 0, 1)
    want = [causal(x.double(), w.double(), bias.double()), *gradients(causal, grad, x, w, bias)]
    close(outputs, want)
    y = cudnn.ops.causal_conv1d(*(item.requires_grad_() for item in arrays[:3]), activation="silu")
    close([y.detach(), *torch.autograd.grad(y, arrays[:3], grad)], want)
    with pytest.raises(ValueError, match="data types"):
        cudnn.causal_conv1d_forward(0, *given[:3], made[0], 2, 6, 40, 4, 5, 1)
    with pytest.raises(ValueError, match="takes shapes"):
        cudnn.ops.causal_conv1d(x, w[:3])


def test_the_experimental_ops(hardware):
    ops, (token, weight) = (
        cudnn.experimental.ops,
        (moved(randn(*shape), hardware) for shape in ((1, 12, 16), (2, 16, 8))),
    )
    got = ops.moe_grouped_matmul(token, weight, moved(ints(0, 5, rank=3), hardware))
    close(got, torch.cat([token[:, :5].double() @ weight[0].double(), token[:, 5:].double() @ weight[1].double()], 1))
    q = moved(randn(1, 2, 12, 16), hardware)
    close(
        ops.scaled_dot_product_attention(q, q, q, is_causal=True),
        F.scaled_dot_product_attention(*[q.double()] * 3, is_causal=True),
    )
