"""The axes in another order. Without strides of its own, the output would have those of the view."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x = rng.standard_normal((2, 3, 4), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.transpose(x, [2, 0, 1]).set_stride([6, 3, 1])
    graph.set_io_tuples([x], [Y.set_output(True)])

y = graph(x)
np.testing.assert_allclose(y, x.transpose(2, 0, 1))
