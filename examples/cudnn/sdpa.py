"""Causal attention, with a function of the scores."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 2, 3, 10, 16), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Out, _ = graph.sdpa(q, k, v, generate_stats=False, use_causal_mask=True, score_mod=lambda g, s: g.tanh(s))
    graph.set_io_tuples([q, k, v], [Out.set_output(True)])

out = graph(q, k, v)
weights = np.tril(np.exp(np.tanh(q @ k.swapaxes(2, 3))))
np.testing.assert_allclose(out, weights / weights.sum(3, keepdims=True) @ v, atol=1e-4)
