"""A batch norm's backward pass as an affine function of dy and x."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
(x, dy), scale = rng.standard_normal((2, 3, 4, 10), np.float32), rng.standard_normal((1, 4, 1), np.float32)
mean, inverse = x.mean(axis=(0, 2), keepdims=True), 1 / x.std(axis=(0, 2), keepdims=True)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    _, _, OfDy, OfX, Level = graph.dbn_weight(dy, x, mean, inverse, scale)
    graph.set_io_tuples(
        [dy, x, mean, inverse, scale], [OfDy.set_output(True), OfX.set_output(True), Level.set_output(True)]
    )

of_dy, of_x, level = graph(dy, x, mean, inverse, scale)
normed = (x - mean) * inverse
want = dy - dy.mean(axis=(0, 2), keepdims=True) - normed * (dy * normed).mean(axis=(0, 2), keepdims=True)
np.testing.assert_allclose(dy * of_dy + x * of_x + level, want * scale * inverse, atol=1e-4)
