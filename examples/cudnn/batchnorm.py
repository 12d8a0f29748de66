"""A batch norm in training, with its running statistics."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x, (scale, bias, mean, var) = rng.standard_normal((3, 4, 10), np.float32), rng.random((4, 1, 4, 1), np.float32)
eps, momentum = np.float32([[1e-3], [0.1]])

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y, _, _, NextMean, _ = graph.batchnorm(x, scale, bias, mean, var, eps, momentum)
    graph.set_io_tuples([x, scale, bias, mean, var, eps, momentum], [Y.set_output(True), NextMean.set_output(True)])

y, next_mean = graph(x, scale, bias, mean, var, eps, momentum)
own_mean, own_var = x.mean(axis=(0, 2), keepdims=True), x.var(axis=(0, 2), keepdims=True)
np.testing.assert_allclose(y, (x - own_mean) / np.sqrt(own_var + eps) * scale + bias, atol=1e-4)
np.testing.assert_allclose(next_mean, 0.9 * mean + 0.1 * own_mean, atol=1e-4)
