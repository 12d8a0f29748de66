"""A convolution along one axis. Two and three axes work alike."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x, w = rng.standard_normal((2, 4, 10), np.float32), rng.standard_normal((6, 4, 3), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.conv_fprop(x, w, padding=[0], stride=[1], dilation=[1])
    graph.set_io_tuples([x, w], [Y.set_output(True)])

y = graph(x, w)
windows = np.lib.stride_tricks.sliding_window_view(x, 3, axis=2)
np.testing.assert_allclose(y, np.einsum("ncpt,kct->nkp", windows, w), atol=1e-4)
