"""Max pooling, with the place of each maximum in its window."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x = rng.standard_normal((2, 3, 12), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y, Index = graph.resample(x, cudnn.resample_mode.MAXPOOL, window=[3], stride=[3], generate_index=True)
    Index.set_data_type(cudnn.data_type.INT8)
    graph.set_io_tuples([x], [Y.set_output(True), Index.set_output(True)])

y, index = graph(x)
np.testing.assert_allclose(y, x.reshape(2, 3, 4, 3).max(3))
np.testing.assert_allclose(index, x.reshape(2, 3, 4, 3).argmax(3))
