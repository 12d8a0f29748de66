"""From the sums of `genstats`, a batch norm as one scale and one bias."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x, (scale, bias) = rng.standard_normal((3, 4, 10), np.float32), rng.random((2, 1, 4, 1), np.float32)
eps, count = np.float32([1e-3]), np.int64([30])

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Slope, Shift, *_ = graph.bn_finalize(*graph.genstats(x), scale, bias, eps, count)
    graph.set_io_tuples([x, scale, bias, eps, count], [Slope.set_output(True), Shift.set_output(True)])

slope, shift = graph(x, scale, bias, eps, count)
normed = (x - x.mean(axis=(0, 2), keepdims=True)) / np.sqrt(x.var(axis=(0, 2), keepdims=True) + eps)
np.testing.assert_allclose(x * slope + shift, normed * scale + bias, atol=1e-4)
