"""A softmax along the last axis, and each row's log-sum-exp."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x = rng.standard_normal((2, 3, 4, 10), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y, Stats, _, _ = graph.softmax(x)
    graph.set_io_tuples([x], [Y.set_output(True), Stats.set_output(True)])

y, stats = graph(x)
np.testing.assert_allclose(stats, np.log(np.exp(x).sum(3, keepdims=True)), atol=1e-4)
np.testing.assert_allclose(y, np.exp(x - stats), atol=1e-4)
