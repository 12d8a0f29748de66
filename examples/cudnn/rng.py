"""Random numbers from a seed and an offset."""

import numpy as np

from fusewright import cudnn

seed, offset = np.int64([[7], [0]])

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.rng(seed, offset, cudnn.rng_distribution.NORMAL, dim=[100, 100])
    graph.set_io_tuples([seed, offset], [Y.set_output(True)])

y = graph(seed, offset)
assert abs(y.mean()) < 0.05 and abs(y.std() - 1) < 0.05
assert (graph(seed, offset) == y).all() and (graph(seed, offset + 1) != y).any()
