"""Each channel's sum and sum of squares."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x = rng.standard_normal((3, 4, 10), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Sum, Squares = graph.genstats(x)
    graph.set_io_tuples([x], [Sum.set_output(True), Squares.set_output(True)])

total, squares = graph(x)
np.testing.assert_allclose(
    [total, squares], [x.sum(axis=(0, 2), keepdims=True), (x * x).sum(axis=(0, 2), keepdims=True)], atol=1e-4
)
