"""The gradients of an attention on float8. The weights and the scores' gradients are rounded to it too."""

import ml_dtypes
import numpy as np

from fusewright import cudnn

rng = np.random.default_rng(0)
narrow = list(rng.standard_normal((4, 2, 3, 10, 16), np.float32).astype(ml_dtypes.float8_e4m3fn))
q, k, v, dout = (x.astype(np.float32) for x in narrow)
weights = np.exp(q @ k.swapaxes(2, 3) / 4)
total = weights.sum(3, keepdims=True)
weights, stats = weights / total, np.log(total)
out, (one, up, down) = weights @ v, np.float32([[1], [64], [1 / 64]])

FLOAT, cpu = cudnn.data_type.FLOAT, cudnn.create_handle(device="cpu")
with cudnn.Graph(handle=cpu, io_data_type=FLOAT, intermediate_data_type=FLOAT, compute_data_type=FLOAT) as graph:
    descales, scales = [*[one] * 5, down, down], [up, one, one, one, up]
    _, _, DV, *_ = graph.sdpa_fp8_backward(*narrow[:3], out, narrow[3], stats, *descales, *scales, attn_scale=0.25)
    graph.set_io_tuples([*narrow, out, stats, one, up, down], [DV.set_output(True)])

dv = graph(*narrow, out, stats, one, up, down)
np.testing.assert_allclose(dv, weights.swapaxes(2, 3) @ dout, atol=0.2)
