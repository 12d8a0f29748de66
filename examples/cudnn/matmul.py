"""A batch of matrices times one matrix."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
a, b = rng.standard_normal((3, 8, 16), np.float32), rng.standard_normal((1, 16, 4), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    C = graph.matmul(a, b)
    graph.set_io_tuples([a, b], [C.set_output(True)])

c = graph(a, b)
np.testing.assert_allclose(c, a @ b, atol=1e-4)
