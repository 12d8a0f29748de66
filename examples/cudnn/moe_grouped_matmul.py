"""Each run of tokens times its expert's matrix."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
tokens, weights = rng.standard_normal((1, 10, 8), np.float32), rng.standard_normal((2, 8, 4), np.float32)
starts = np.int32([0, 3]).reshape(2, 1, 1)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.moe_grouped_matmul(tokens, weights, starts)
    graph.set_io_tuples([tokens, weights, starts], [Y.set_output(True)])

y = graph(tokens, weights, starts)
np.testing.assert_allclose(y[0], np.vstack([tokens[0, :3] @ weights[0], tokens[0, 3:] @ weights[1]]), atol=1e-4)
