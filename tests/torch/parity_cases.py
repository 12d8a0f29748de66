"""Small programs on which tensor compilers have been reported to depart from eager PyTorch.

CASES maps a name to a function of the device that returns (fn, args). Eager is the reference:
where it raises, the compiled call must raise the same class, bare or wrapped by Dynamo. Args
that require grad have their gradients compared. CPU_ONLY names the cases that eager cannot
judge on a GPU, where a bad index aborts the context, integer division by zero is undefined,
and a float32 variance is inexact for a large mean.
"""

import torch
import torch.nn.functional as F

INF, NAN = float("inf"), float("nan")
CASES = {}
CPU_ONLY = {"embedding_negative_index", "integer_remainder_by_zero", "variance_far_from_zero"}


def case(build):
    CASES[build.__name__] = build
    return build


@case
def negative_zero_plus_zero(device):
    """Signed zero: -0.0 + 0.0 is +0.0, so adding zeros is not a no-op."""

    def fn(x):
        whole = x.trunc() + torch.zeros_like(x)
        return whole, torch.copysign(x, whole)

    return fn, (torch.linspace(-1.5, 1.5, 21, device=device),)


@case
def non_finite_times_zero(device):
    """NaN and inf: multiplying by zero must not be folded to zero."""

    def fn(x, y):
        return x * 0 + y

    x = torch.tensor([2.0, INF, NAN, -INF, -3.0], device=device).repeat(7)
    return fn, (x, torch.rand(35, device=device))


@case
def matmul_mixed_dtypes(device):
    """Rejected dtype: a matrix product does not promote its operands."""

    def fn(a, b):
        return (a @ b).relu()

    a = torch.randn(1, 1, 6, device=device, dtype=torch.bfloat16)
    return fn, (a, torch.randn(6, 2, device=device))


@case
def addmm_bias_too_large(device):
    """Rejected shape: the bias may broadcast to the product, but not the other way round."""

    def fn(bias, a, b):
        return torch.addmm(bias, a, b).tanh()

    return fn, tuple(torch.randn(s, device=device) for s in [(6, 1), (1, 4), (4, 1)])


@case
def embedding_negative_index(device):
    """Out-of-range index: a negative row number is an error here, not a wrap-around."""

    def fn(ids, table):
        return F.embedding(ids, table).sum(1)

    ids = torch.tensor([[0, 6], [-3, 1]], device=device)
    return fn, (ids, torch.randn(7, 4, device=device))


@case
def integer_remainder_by_zero(device):
    """Integer divide by zero: one zero divisor raises, and the process survives."""

    def fn(a, b):
        return a % (b - 11)

    b = torch.arange(20, device=device, dtype=torch.int32)
    return fn, (b * 7 + 1, b)


@case
def index_select_layout(device):
    """Strides: selecting from a permuted tensor gives a contiguous result."""

    def fn(x, rows):
        return x.permute(2, 0, 1).exp().index_select(0, rows)

    return fn, (torch.randn(3, 4, 5, device=device), torch.tensor([4, 0], device=device))


@case
def neutral_scale_is_a_copy(device):
    """Aliasing: scaling by one returns new storage, never the input."""

    def fn(x, gain):
        return x * gain

    return fn, (torch.randn(5, 9, device=device), 1.0)


@case
def shift_columns_in_place(device):
    """Mutation: a clone that separates overlapping source and target must be kept."""

    def fn(history):
        history[:, 2:] = history[:, :-2].clone()
        return history.sum(0)

    return fn, (torch.rand(4, 50, device=device),)


@case
def snapshot_before_update(device):
    """Mutation: a copy taken before an in-place update holds the old values."""

    def fn(previous, state):
        previous[0:] = state[0:]
        state.mul_(0.5)
        return state + 1

    return fn, (torch.zeros(6, 5, device=device), torch.randn(6, 5, device=device))


@case
def uint8_wraps_before_widening(device):
    """Integer overflow: a narrow sum wraps before it is cast to a wider type."""

    def fn(a, b):
        return (a + b).to(torch.int32), (a - b) > 100

    a = torch.arange(0, 252, 7, device=device).to(torch.uint8)
    return fn, (a, torch.full_like(a, 190))


@case
def int64_positions_stay_wide(device):
    """Integer overflow: int64 arithmetic on positions must not be narrowed to 32 bits."""

    def fn(start):
        return start + torch.arange(start.numel(), device=start.device) * 900_000_007

    return fn, (torch.randint(0, 100, (19,), device=device),)


@case
def float_floor_division(device):
    """Rounding: a quotient just under an integer floors down, unlike floor(a / b)."""

    def fn(t, width):
        return t // width

    t = torch.arange(1.0, 25.0, device=device)
    return fn, (t, torch.tensor([0.1, 0.2, 0.05], device=device).repeat(8))


@case
def statistics_of_no_rows(device):
    """Empty tensor: the mean of nothing is NaN, while its sum is zero."""

    def fn(x):
        return *torch.var_mean(x, dim=0), *torch.std_mean(x), x.sum(0)

    return fn, (torch.empty(0, 3, device=device),)


@case
def scalar_scan_of_integers(device):
    """0-d tensor: a one-element fast_path must keep the operator's dtype check."""

    def fn(x):
        return x.logcumsumexp(-1)

    return fn, (torch.tensor(9, device=device, dtype=torch.int32),)


@case
def half_round_trip(device):
    """Half precision: an explicit cast down and back up rounds the value."""

    def fn(x):
        return x - x.half().float()

    return fn, (torch.rand(3, 37, device=device) * 900,)


@case
def variance_far_from_zero(device):
    """Variance cancellation: a large mean must not swamp a small spread."""

    def fn(x):
        return x.var(dim=1)

    return fn, (torch.randn(3, 512, device=device) + 8000,)


@case
def argmax_ties(device):
    """Argmax ties: the first of several equal maxima wins, along either axis."""

    def fn(x):
        capped = x.clamp(max=5)
        return capped.argmax(0), capped.argmax(1)

    return fn, (torch.randint(0, 8, (37, 70), device=device).float(),)


@case
def max_indices_mixed_layouts(device):
    """Argmax layout: indices are logical positions, whatever the operands' strides."""

    def fn(score, weight):
        return tuple((score * weight).max(dim=1))

    return fn, (torch.randn(16, 16, device=device).t(), torch.rand(16, 16, device=device))


@case
def ldexp_result_dtype(device):
    """Result dtype: both operands take part in type promotion."""

    def fn(mantissa, exponent):
        return mantissa.ldexp(exponent)

    exponent = torch.arange(-6.0, 6.0, device=device)
    return fn, (torch.rand(12, device=device, dtype=torch.bfloat16), exponent)


@case
def slice_scatter_gradient(device):
    """Gradient: only the overwritten part of the base gets a zero gradient."""

    def fn(base, patch):
        return base.slice_scatter(patch, dim=0, start=0, end=2).sum(0)

    return fn, tuple(torch.randn(n, 9, device=device, requires_grad=True) for n in (7, 2))


@case
def segment_minimum_gradient(device):
    """Gradient: tied extrema share the gradient, and none of it is NaN."""

    def fn(x, segment):
        return x.new_full((3,), INF).index_reduce(0, segment, x, "amin", include_self=False)

    x = torch.tensor([4.0, 1.0, 1.0, -2.0, 0.5, 7.0], device=device, requires_grad=True)
    return fn, (x, torch.tensor([0, 0, 0, 1, 1, 2], device=device))
