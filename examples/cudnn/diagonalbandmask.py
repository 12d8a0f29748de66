"""A causal mask: a score stays where its row is at least its column."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x = rng.standard_normal((2, 3, 6, 6), np.float32)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.diagonal_band_mask(x, fill=0.0, comparison_mode=cudnn.comparison_mode.CMP_GE)
    graph.set_io_tuples([x], [Y.set_output(True)])

y = graph(x)
np.testing.assert_allclose(y, np.tril(x))
