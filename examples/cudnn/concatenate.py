"""Tensors joined along an axis."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
a, b = rng.standard_normal((4, 3), np.float32), rng.standard_normal((4, 5), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.concatenate([a, b], axis=1)
    graph.set_io_tuples([a, b], [Y.set_output(True)])

y = graph(a, b)
np.testing.assert_allclose(y, np.hstack([a, b]))
