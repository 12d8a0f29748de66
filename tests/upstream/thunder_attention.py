"""Lightning Thunder's cuDNN executor against PyTorch, forward and backward. It needs a GPU and lightning-thunder.

fusewright run tests/upstream/thunder_attention.py
"""

import cudnn
import thunder
import torch
from thunder.executors.cudnnex import cudnn_ex
from torch.nn.functional import scaled_dot_product_attention


def attend(q, k, v, mask, dropout, causal):
    return scaled_dot_product_attention(q, k, v, mask, dropout, causal)


def check(dtype, has_mask, dropout, causal):
    q, k, v, grad = (torch.randn(2, 4, 200, 64, device="cuda", dtype=dtype) for _ in range(4))
    arrays = [
        x.requires_grad_() for x in (q, k, v, *[torch.randn(1, 4, 200, 200, device="cuda", dtype=dtype)] * has_mask)
    ]
    compiled = thunder.jit(attend, executors=[cudnn_ex])
    out = compiled(*[*arrays, None][:4], dropout, causal)
    got = out, *torch.autograd.grad(out, arrays, grad)
    for traces, name in ((thunder.last_traces, "cudnn_sdpa_fwd"), (thunder.last_backward_traces, "cudnn_sdpa_bwd")):
        assert name in str(traces(compiled)[-1])
    if dropout:  # the output is linear in v, so these agree only if both passes dropped the same weights
        sums = [(a.double() * b.double()).sum((2, 3)) for a, b in ((out, grad), (got[3], v))]
        torch.testing.assert_close(*sums, atol=0.1, rtol=0)
        assert (out - attend(q, k, v, None, 0.0, causal)).abs().max() > 0.1
        return
    exact = [x.detach().double().requires_grad_() for x in arrays]
    want = attend(*[*exact, None][:4], dropout, causal)
    for found, right in zip(got, (want, *torch.autograd.grad(want, exact, grad.double())), strict=True):
        torch.testing.assert_close(
            found.double(), right, atol=4 * torch.finfo(dtype).eps * right.abs().max().item(), rtol=0
        )


if __name__ == "__main__":
    for case in [
        (torch.bfloat16, False, 0.0, True),
        (torch.float16, True, 0.0, False),
        (torch.float16, False, 0.2, True),
    ]:
        check(*case)
        print(f"Thunder {thunder.__version__} on {cudnn.__name__}: right for {case}")
