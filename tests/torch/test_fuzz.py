"""Random programs of views, writes and ops, some of them left to PyTorch, against eager."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support import fuzz_seeds
from tests.torch.support import assert_alike, compiled, observe

pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore::UserWarning")]

# Every value is 4 by 4, so that any may meet any other.
VIEWS = [
    "{a}.T",
    "{a}[:]",
    "{a}[None].squeeze(0)",
    "{a}.unsqueeze(1).select(1, 0)",
    "{a}.detach()",
    "{a}[1].expand(4, 4)",
]
MAKERS = [
    "{a} + {b}", "{a} * 0.5", "{a}.sin() - {b}[1]", "{a}.clone()", "{a}.contiguous()", "{a}.softmax({d})",
    "{a} - {b}.mean({d}, True)", "{a}.cumsum({d})", "torch.cat([{a}[:1], {b}[1:]]).flip({d})", "{a}[i]",
    "{a}.reshape(2, 8).T.reshape(4, 4)", "torch.zeros_like({a})", "torch.where({a} > {b}, {a}, 0.25)",
    "F.layer_norm({a}, [4], {b}[0], eps=0.1)", "F.pad({a}[1:, ::2], (1, 1, 0, 1))", "{a}.roll(1, {d})",
    "({a} @ {b}).tanh()", "{a}.mm({b}) / 4", "torch.linalg.matrix_exp({a}.tanh() / 4)", "{a}.float().double()",
    "(({a} + 1) * w).sin()", "{a}.cos().T * w + {b}",
    "{a}.index_select({d}, i)", "{a}.clone().slice_scatter({b}[:2], 0, 1, 3)",
    "torch.full((4, 4), 2.0, dtype=x0.dtype, device=i.device)",
    "{a}.cummax({d}).values", "{a}.logcumsumexp({d})", "{a}.cos().cumprod({d})", "{a}.sort(dim={d}, stable=True)[0]",
    "{b}.gather({d}, x2.detach().argsort(dim={d}, stable=True))", "{a}.index_add({d}, i // 2, {b})",
    "{a}.scatter_reduce({d}, (i // 3).expand(4, 4), {b}, 'mean')", "{a}.index_put((i % 3,), {b}, accumulate=True)",
    "F.embedding_bag(i.repeat(2), {a}, i.sort().values * 2)", "({a}[:, None] * {b}).sum(-1).tanh()",
]  # fmt: skip
WRITES = [
    "{a}.add_({b} * 0.5)", "{a}.mul_(0.75)", "{a}.copy_({b}.clone())", "{a}[1] = {b}[:, 2] + 1",
    "{a}[i[:2]] = {b}[2:] * 2", "{a}.relu_()",
    "{a}[:, 1:3].zero_()", "{a}[::2].sub_({b}.sum(0))", "{a}.diagonal().fill_(3)", "{a}.index_copy_({d}, i, {b} + 1)",
    "{a}[2:, i[:1]] = 0.5", "{a}.tanh_()", "{a}.copy_({a}.mm({b}).sin())", "{a}.masked_fill_({b} > 0, -1.0)",
    "{a}.index_add_({d}, i // 2, {b} * 0.5)", "{a}.cumsum_({d})",
    "{a}[1:].scatter_add_(1, (i % 3).expand(3, 4), {b} / 2)",
]  # fmt: skip


def program(rng, writes):
    names, lines, fixed = ["x0", "x1", "x2"], [], set()
    for _ in range(rng.randint(4, 14)):
        form = rng.choice(rng.choices([VIEWS, MAKERS, WRITES], [2, 5, 4 * writes])[0])
        a = rng.choice([name for name in names if name not in fixed] if form in WRITES else names)
        lines.append(form.format(a=a, b=rng.choice(names), d=rng.randint(0, 1)))
        if form not in WRITES:
            names.append(f"x{len(names)}")
            lines[-1] = f"{names[-1]} = {lines[-1]}"
            if "expand" in form or (a in fixed and (form in VIEWS or "contiguous" in form)):
                fixed.add(names[-1])
    results = ", ".join(
        dict.fromkeys([names[-1], *rng.sample(names, 2), f"({' + '.join(names[3:] or names)}).sin().sum()"])
    )
    return "\n    ".join(["def function(x0, x1, x2, i, w):", *lines, f"return {results}"])


def test_random_programs(hardware, request, fresh_torch):
    for seed in fuzz_seeds(request, request.config.getoption("--examples") // 2):
        rng, scope = random.Random(seed), {"torch": torch, "F": F}
        exec(source := program(rng, writes=seed % 4 != 0), scope)
        torch.manual_seed(seed)
        x0, x1, x2 = (torch.randn(shape, device=hardware).double() for shape in [(4, 4), (4, 4), (9, 5)])
        w = torch.randn(4, device=hardware).double().requires_grad_(seed % 4 < 3)
        args = [x0.requires_grad_(seed % 4 == 0), x1.T, x2[1::2, :4], torch.randperm(4, device=hardware), w]
        want, function = observe(scope["function"], args), scope["function"]
        if isinstance(want, Exception):  # it overwrote what its backward needs
            continue
        torch.compiler.reset()
        ours, _ = compiled(function, {"library_calls": seed % 3 != 0}, fullgraph=True, dynamic=seed % 5 == 0)
        try:
            assert_alike(observe(ours, args), want, 1e-6)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}:\n{source}") from error
    fresh_torch[:] = [warning for warning in fresh_torch if "whole graph" not in warning[0]]  # AOTAutograd's limit


@torch.no_grad()
def test_random_programs_are_replayed(hardware, request, fresh_torch):
    """Each call has new values. Some inputs stay where they are, and the others move."""
    for seed in fuzz_seeds(request, request.config.getoption("--examples") // 8):
        rng, scope = random.Random(seed), {"torch": torch, "F": F}
        exec(source := program(rng, writes=seed % 2), scope)
        torch.manual_seed(seed)
        torch.compiler.reset()
        options = {"library_calls": False, "cuda_graphs": True}
        ours, _ = compiled(scope["function"], options, fullgraph=True, dynamic=seed % 5 == 0)
        x0, x1, x2 = (torch.empty(shape, device=hardware).double() for shape in [(4, 4), (4, 4), (9, 5)])
        kept = []  # so that no address comes back
        for _ in range(4):
            moving = torch.randperm(4, device=hardware), torch.randn(4, device=hardware).double()
            args = [x0.normal_(), x1.normal_().T, x2.normal_()[1::2, :4], *moving]
            want = observe(scope["function"], args)
            got = observe(ours, args, copies=False)
            kept.append(got)
            try:
                assert_alike(got, want, 1e-6)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}:\n{source}") from error
    limits = "whole graph", "capturing it failed"  # as for matrix_exp, which reads its norms on the host
    fresh_torch[:] = [warning for warning in fresh_torch if not any(limit in warning[0] for limit in limits)]
