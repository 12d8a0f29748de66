"""float8 times the scales of its blocks, on the way into a matmul."""

import ml_dtypes
import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
a, scale = rng.standard_normal((4, 64), np.float32).astype(ml_dtypes.float8_e4m3fn), rng.random((4, 2), np.float32)
b = rng.standard_normal((64, 8), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    C = graph.matmul(graph.block_scale_dequantize(a, scale, block_size=[1, 32]), b)
    graph.set_io_tuples([a, scale, b], [C.set_output(True)])

c = graph(a, scale, b)
np.testing.assert_allclose(c, (a.astype(np.float32) * scale.repeat(32, 1)) @ b, atol=1e-4)
