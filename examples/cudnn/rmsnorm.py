"""A layer norm that subtracts no mean."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x, scale = rng.standard_normal((6, 16), np.float32), rng.standard_normal((1, 16), np.float32)
eps = np.float32([1e-3])

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y, _ = graph.rmsnorm(cudnn.norm_forward_phase.INFERENCE, x, scale, epsilon=eps)
    graph.set_io_tuples([x, scale, eps], [Y.set_output(True)])

y = graph(x, scale, eps)
np.testing.assert_allclose(y, x / np.sqrt((x * x).mean(1, keepdims=True) + eps) * scale, atol=1e-4)
