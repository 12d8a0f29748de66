"""A layer norm, over the axes where the scale is longer than 1."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x, (scale, bias) = rng.standard_normal((6, 16), np.float32), rng.standard_normal((2, 1, 16), np.float32)
eps = np.float32([1e-3])

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y, Mean, _ = graph.layernorm(cudnn.norm_forward_phase.TRAINING, x, scale, bias, eps)
    graph.set_io_tuples([x, scale, bias, eps], [Y.set_output(True), Mean.set_output(True)])

y, mean = graph(x, scale, bias, eps)
np.testing.assert_allclose(mean, x.mean(1, keepdims=True), atol=1e-4)
np.testing.assert_allclose(y, (x - mean) / np.sqrt(x.var(1, keepdims=True) + eps) * scale + bias, atol=1e-4)
