"""A reduction over the axes that the output's dim makes 1."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x = rng.standard_normal((3, 4, 10), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.reduction(x, cudnn.reduction_mode.AMAX).set_dim([1, 4, 1])
    graph.set_io_tuples([x], [Y.set_output(True)])

y = graph(x)
np.testing.assert_allclose(y, abs(x).max(axis=(0, 2), keepdims=True))
