"""Rotary position embeddings: the two halves of each head turn by an angle for each place."""

import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
x, angles = rng.standard_normal((2, 3, 5, 8), np.float32), rng.random((5, 4), np.float32)
freqs = np.tile(angles, 2).reshape(5, 1, 1, 8)

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    Y = graph.rope(x, freqs)
    graph.set_io_tuples([x, freqs], [Y.set_output(True)])

y = graph(x, freqs)
turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
np.testing.assert_allclose(y, np.concatenate([turned.real, turned.imag], 3), atol=1e-4)
