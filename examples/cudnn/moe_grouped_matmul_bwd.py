"""The gradient of each expert's matrix."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
dy, tokens = rng.standard_normal((1, 10, 4), np.float32), rng.standard_normal((1, 10, 8), np.float32)
starts = np.int32([0, 3]).reshape(2, 1, 1)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    DW = graph.moe_grouped_matmul_bwd(dy, tokens, starts)
    graph.set_io_tuples([dy, tokens, starts], [DW.set_output(True)])

dw = graph(dy, tokens, starts)
np.testing.assert_allclose(dw, [tokens[0, :3].T @ dy[0, :3], tokens[0, 3:].T @ dy[0, 3:]], atol=1e-4)
