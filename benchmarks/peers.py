"""The hand-written peers: cuDNN, cuBLASLt, Liger and Triton.

Each builder takes a workload's inputs and returns a function of them.
"""

import functools

import torch


def _cudnn_graph():
    import cudnn

    handle = _handle()
    fp32 = cudnn.data_type.FLOAT
    return cudnn, cudnn.pygraph(intermediate_data_type=fp32, compute_data_type=fp32, handle=handle)


@functools.cache
def _handle():
    import cudnn

    return cudnn.create_handle()


def _built(cudnn, graph, inputs, outputs, constants=None):
    """Builds with the first heuristic choice. `outputs` maps a graph tensor to a tensor of its dtype and layout."""
    for tensor, like in outputs.items():
        tensor.set_output(True).set_data_type(like.dtype).set_dim(like.shape).set_stride(like.stride())
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(graph.get_workspace_size(), device="cuda", dtype=torch.uint8)

    def run(*args):
        results = {t: torch.empty_like(like) for t, like in outputs.items()}
        cudnn.set_stream(handle=_handle(), stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(
            {**dict(zip(inputs, args, strict=True)), **results, **(constants or {})}, workspace, handle=_handle()
        )
        return tuple(results.values())

    return run


def _rows(t):
    return t.view(-1, t.shape[-1], 1, 1)


def cudnn_mul_layernorm(x, mask, w, b):
    """Builds one fused graph if cuDNN accepts it, and otherwise multiplies in PyTorch before cuDNN's layernorm."""

    def build(fused):
        cudnn, g = _cudnn_graph()
        X, W, B = (g.tensor_like(_rows(t)) for t in (x, w, b))
        M = g.tensor_like(_rows(mask)) if fused else None
        eps = torch.full((1, 1, 1, 1), 1e-3)
        E = g.tensor_like(eps)
        Y, _, _ = g.layernorm(cudnn.norm_forward_phase.INFERENCE, g.mul(X, M) if fused else X, W, B, E)
        return _built(cudnn, g, [X, M, W, B] if fused else [X, W, B], {Y: _rows(x)}, {E: eps})

    try:
        return build(fused=True)
    except Exception as refusal:
        print(f"  (cuDNN refuses the fused graph: {str(refusal)[:120]!r})")
        norm = build(fused=False)
        return lambda x, mask, w, b: norm(x * mask, w, b)


def cudnn_layernorm_bwd(dy, x, mean, rstd, w, b):
    cudnn, g = _cudnn_graph()
    inputs = DY, X, MEAN, RSTD, W = [g.tensor_like(_rows(t)) for t in (dy, x, mean, rstd, w)]
    DX, DW, DB = g.layernorm_backward(grad=DY, input=X, scale=W, mean=MEAN, inv_variance=RSTD)
    run = _built(cudnn, g, inputs, {DX: _rows(x), DW: _rows(w), DB: _rows(w)})
    return lambda dy, x, mean, rstd, w, b: run(dy, x, mean, rstd, w)


def liger_add_rmsnorm(*_):
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction as Op

    return lambda x, residual, w: Op.apply(x, residual, w, 1e-6)


def liger_layernorm_bwd(*_):
    from liger_kernel.ops.layer_norm import layer_norm_backward

    return lambda dy, x, mean, rstd, w, b: layer_norm_backward(dy, x, w, b, mean.view(-1), rstd.view(-1))


def liger_softmax(*_):
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    return LigerSoftmaxFunction.apply


def cudnn_linear_gelu(x, w, b):
    cudnn, g = _cudnn_graph()
    inputs = X, W, B = [g.tensor_like(t) for t in (x[None], w.t()[None], b[None, None])]
    Y = g.gelu_approx_tanh(g.bias(g.matmul(X, W), B))
    return _built(cudnn, g, inputs, {Y: x.new_empty(1, x.shape[0], w.shape[0])})


def cudnn_conv_bias_relu(x, w, b):
    cudnn, g = _cudnn_graph()
    inputs = X, W, B = [g.tensor_like(t) for t in (x, w, b.view(1, -1, 1, 1))]
    Y = g.relu(g.bias(g.conv_fprop(X, W, padding=[1, 1], stride=[1, 1], dilation=[1, 1]), B))
    return _built(cudnn, g, inputs, {Y: torch.conv2d(x, w, padding=1)})


def cublaslt_linear_gelu(*_):
    return lambda x, w, b: torch._addmm_activation(b, x, w.t(), use_gelu=True)


def triton_matmul(*_):
    from triton_peer import matmul

    return matmul


def liger_linear_cross_entropy():
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Op

    return lambda x, w, targets: Op.apply(x, w, targets)[0]


def cudnn_causal(q, k, v):
    cudnn, g = _cudnn_graph()
    inputs = [g.tensor_like(t) for t in (q, k, v)]
    out, stats = g.sdpa(*inputs, generate_stats=True, attn_scale=q.shape[3] ** -0.5, use_causal_mask=True)
    return _built(cudnn, g, inputs, {out: q, stats: torch.empty((*q.shape[:3], 1), device="cuda")})


def cudnn_causal_backward(q, k, v, out, lse, cotangent, deterministic):
    cudnn, g = _cudnn_graph()
    inputs = [g.tensor_like(t) for t in (q, k, v, out, cotangent, lse[..., None])]
    options = {"attn_scale": q.shape[3] ** -0.5, "use_causal_mask": True, "use_deterministic_algorithm": deterministic}
    run = _built(cudnn, g, inputs, dict(zip(g.sdpa_backward(*inputs, **options), (q, k, v), strict=True)))
    return lambda q, k, v, out, lse, cotangent: run(q, k, v, out, cotangent, lse)
