"""A sequence of 6 tokens, out of pages of 4."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
pages, length = rng.standard_normal((5, 2, 4, 8), np.float32), np.int32([6])
table = np.int32([3, 1]).reshape(1, 1, 2, 1)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.paged_cache_load(pages, length, table).set_dim([1, 2, 6, 8])
    graph.set_io_tuples([pages, length, table], [Y.set_output(True)])

y = graph(pages, length, table)
np.testing.assert_allclose(y[0], np.concatenate([pages[3], pages[1, :, :2]], axis=1))
