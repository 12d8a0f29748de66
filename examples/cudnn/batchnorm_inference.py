"""A batch norm with given statistics."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x, (mean, inverse, scale, bias) = rng.standard_normal((3, 4, 10), np.float32), rng.random((4, 1, 4, 1), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.batchnorm_inference(x, mean, inverse, scale, bias)
    graph.set_io_tuples([x, mean, inverse, scale, bias], [Y.set_output(True)])

y = graph(x, mean, inverse, scale, bias)
np.testing.assert_allclose(y, (x - mean) * inverse * scale + bias, atol=1e-4)
