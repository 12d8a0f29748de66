"""Pointwise nodes broadcast, and a chain of them is one kernel."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x, bias = rng.standard_normal((4, 16), np.float32), rng.standard_normal((1, 16), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.relu(graph.bias(x, bias), upper_clip=1.0)
    graph.set_io_tuples([x, bias], [Y.set_output(True)])

y = graph(x, bias)
np.testing.assert_allclose(y, np.clip(x + bias, 0, 1), atol=1e-4)
