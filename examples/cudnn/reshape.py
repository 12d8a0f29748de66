"""A reshape to the output's dim, in row-major order."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x = rng.standard_normal((4, 6), np.float32).T

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.reshape(x, reshape_mode=cudnn.reshape_mode.LOGICAL).set_dim([3, 8])
    graph.set_io_tuples([x], [Y.set_output(True)])

y = graph(x)
np.testing.assert_allclose(y, x.reshape(3, 8))
