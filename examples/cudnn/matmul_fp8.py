"""A product of float8 matrices with their scales, and its greatest size."""

import ml_dtypes
import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
a, b = rng.standard_normal((2, 16, 16), np.float32).astype(ml_dtypes.float8_e4m3fn)
descale, scale = np.float32([0.5]), np.float32([2])

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    C, Amax = graph.matmul_fp8(a, b, descale, descale, scale)
    graph.set_io_tuples([a, b, descale, scale], [C.set_output(True), Amax.set_output(True)])

c, amax = graph(a, b, descale, scale)
product = a.astype(np.float32) @ b.astype(np.float32) / 4
np.testing.assert_allclose(c, product * 2, atol=1e-4)
np.testing.assert_allclose(amax.item(), abs(product).max(), atol=1e-4)
