"""The gradient of a convolution's filters, whose dim must be given."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x, dy = rng.standard_normal((2, 4, 10), np.float32), rng.standard_normal((2, 6, 8), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    DW = graph.conv_wgrad(x, dy, padding=[0], stride=[1], dilation=[1]).set_dim([6, 4, 3])
    graph.set_io_tuples([x, dy], [DW.set_output(True)])

dw = graph(x, dy)
windows = np.lib.stride_tricks.sliding_window_view(x, 3, axis=2)
np.testing.assert_allclose(dw, np.einsum("ncpt,nkp->kct", windows, dy), atol=1e-4)
