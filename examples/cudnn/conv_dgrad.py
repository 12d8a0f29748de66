"""The gradient of a convolution's image, whose dim must be given."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
dy, w = rng.standard_normal((2, 6, 8), np.float32), rng.standard_normal((6, 4, 3), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    DX = graph.conv_dgrad(dy, w, padding=[0], stride=[1], dilation=[1]).set_dim([2, 4, 10])
    graph.set_io_tuples([dy, w], [DX.set_output(True)])

dx = graph(dy, w)
want = np.zeros((2, 4, 10))
for tap in range(3):
    want[..., tap : tap + 8] += np.einsum("nkp,kc->ncp", dy, w[..., tap])
np.testing.assert_allclose(dx, want, atol=1e-4)
