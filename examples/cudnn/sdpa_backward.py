"""Attention's gradients, from the forward pass's output and statistics."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
q, k, v, dout = rng.standard_normal((4, 2, 3, 10, 16), np.float32)
weights = np.exp(q @ k.swapaxes(2, 3) / 4)
total = weights.sum(3, keepdims=True)
weights, stats = weights / total, np.log(total)
out = weights @ v

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    DQ, _, DV = graph.sdpa_backward(q, k, v, out, dout, stats, attn_scale=0.25)
    graph.set_io_tuples([q, k, v, out, dout, stats], [DQ.set_output(True), DV.set_output(True)])

dq, dv = graph(q, k, v, out, dout, stats)
slopes = weights * (dout @ v.swapaxes(2, 3) - (dout * out).sum(3, keepdims=True))
np.testing.assert_allclose(dq, slopes @ k / 4, atol=1e-4)
np.testing.assert_allclose(dv, weights.swapaxes(2, 3) @ dout, atol=1e-4)
