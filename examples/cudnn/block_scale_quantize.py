"""float8 with a scale for each block of 32."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x = rng.standard_normal((4, 64), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y, Scale = graph.block_scale_quantize(x, block_size=32)
    Y.set_data_type(cudnn.data_type.FP8_E4M3)
    graph.set_io_tuples([x], [Y.set_output(True), Scale.set_output(True)])

y, scale = graph(x)
np.testing.assert_allclose(y.astype(np.float32) * scale.repeat(32, 1), x, rtol=1 / 16, atol=1e-4)
