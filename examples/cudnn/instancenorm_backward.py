"""The gradients of `instancenorm`, from the forward pass's statistics."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
(x, dy), scale = rng.standard_normal((2, 2, 4, 5, 6), np.float32), rng.standard_normal((1, 4, 1, 1), np.float32)
mean, inverse = x.mean((2, 3), keepdims=True), 1 / x.std((2, 3), keepdims=True)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    DX, DScale, _ = graph.instancenorm_backward(dy, x, scale, mean, inverse)
    graph.set_io_tuples([dy, x, scale, mean, inverse], [DX.set_output(True), DScale.set_output(True)])

dx, dscale = graph(dy, x, scale, mean, inverse)
normed, g = (x - mean) * inverse, dy * scale
want = g - g.mean((2, 3), keepdims=True) - normed * (g * normed).mean((2, 3), keepdims=True)
np.testing.assert_allclose(dx, want * inverse, atol=1e-4)
np.testing.assert_allclose(dscale, (dy * normed).sum((0, 2, 3), keepdims=True), atol=1e-4)
