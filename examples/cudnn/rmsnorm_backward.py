"""The gradients of `rmsnorm`, from the forward pass's statistic."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
(x, dy), scale = rng.standard_normal((2, 6, 16), np.float32), rng.standard_normal((1, 16), np.float32)
inverse = (x * x).mean(1, keepdims=True) ** -0.5

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    DX, DScale, _ = graph.rmsnorm_backward(dy, x, scale, inverse, has_dbias=False)
    graph.set_io_tuples([dy, x, scale, inverse], [DX.set_output(True), DScale.set_output(True)])

dx, dscale = graph(dy, x, scale, inverse)
normed, g = x * inverse, dy * scale
np.testing.assert_allclose(dx, (g - normed * (g * normed).mean(1, keepdims=True)) * inverse, atol=1e-4)
np.testing.assert_allclose(dscale, (dy * normed).sum(0, keepdims=True), atol=1e-4)
