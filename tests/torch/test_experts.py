"""`torch._grouped_mm` under torch.compile, and the sort and unsort around it in a mixture of experts."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.torch.support import agrees, compiled, left, trained

pytestmark = pytest.mark.usefixtures("fresh_torch")
OURS = {"options": {"library_calls": False}}


def randn(*shape, device, grad=True):
    return (torch.randn(shape, device=device) / 2).bfloat16().requires_grad_(grad)


def offsets(*ends, device):
    return torch.tensor(ends, dtype=torch.int32, device=device)


#: On a GPU, eager wants each group to start on 16 bytes in some of the forms.
FORMS = {
    "rows": ((48, 16), (4, 16, 24)),
    "K": ((16, 48), (48, 24)),
    "columns": ((4, 16, 24), (24, 48)),
    "batch": ((4, 16, 24), (4, 24, 8)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(2)
def test_each_form_and_its_gradients(hardware, form):
    a, b = (randn(*shape, device=hardware) for shape in FORMS[form])
    ends = None if form == "batch" else offsets(8, 8, 40, 48, device=hardware)
    agrees(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), a, b, ends, **OURS)


def test_rows_after_the_last_group_are_zeros(hardware):
    """Eager leaves them as they were allocated."""
    x, w, ends = randn(30, 16, device=hardware), randn(2, 16, 8, device=hardware), offsets(3, 20, device=hardware)
    got = compiled(torch._grouped_mm, **OURS)[0](x, w, ends)
    got.backward(torch.ones_like(got))
    torch.testing.assert_close(got[:20], torch._grouped_mm(x, w, ends)[:20])
    assert not got[20:].any() and not x.grad[20:].any() and w.grad.isfinite().all()


@pytest.mark.parametrize("ends", [(9, 3), (3, 31), (-1, 5)])
def test_bad_offsets_are_an_error(ends):
    x, w = randn(30, 16, device="cpu", grad=False), randn(2, 16, 8, device="cpu", grad=False)
    with pytest.raises(fw.OutOfRangeError, match="must not decrease"):
        compiled(torch._grouped_mm, **OURS)[0](x, w, offsets(*ends, device="cpu"))


def test_tokens_are_gathered_in_the_loads_of_both_passes(hardware):
    def gated(x, tokens, w, ends):
        gate, up = torch._grouped_mm(x[tokens], w.mT, ends).chunk(2, -1)
        return F.silu(gate) * up

    x, w = randn(20, 64, device=hardware, grad=False), randn(3, 32, 64, device=hardware)
    args = x, torch.randint(20, (200,), device=hardware), w, offsets(50, 50, 200, device=hardware)
    kernels = agrees(gated, *args, tolerance=0.1, **OURS).kernels
    large = [set(kernel.ops) for kernel in kernels if kernel.bytes_moved > 5000]
    gathering = [ops for ops in large if "index" in ops and "silu_backward" not in ops]  # that launch may check indices
    assert len(gathering) == 2 and gathering[0] >= {"grouped_mm", "silu", "mul"} and "grouped_mm" in gathering[1]


def test_dynamic_shapes(hardware):
    def gated(x, w, ends):
        gate, up = torch._grouped_mm(x, w.mT, ends).chunk(2, -1)
        return F.silu(gate) * up

    ours, explanation = compiled(gated, dynamic=True, **OURS)
    for rows, groups, columns in ((40, 3, 32), (77, 5, 48)):
        x, w = (randn(*shape, device=hardware, grad=False) for shape in ((rows, 16), (groups, columns, 16)))
        ends = offsets(*range(rows - groups + 1, rows + 1), device=hardware)
        torch.testing.assert_close(ours(x, w, ends), gated(x, w, ends), rtol=2e-2, atol=2e-2)
    assert any({"grouped_mm", "silu"} <= set(kernel.ops) for kernel in explanation.kernels)


def by_inverse(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return rows[inverse]


UNSORTS = {
    "inverse": by_inverse,
    "index_copy": lambda rows, order: torch.empty_like(rows).index_copy_(0, order, rows),
    "index_add": lambda rows, order: torch.ones_like(rows).index_add(0, order, rows),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", UNSORTS)
@pytest.mark.sampled(2)
def test_a_scatter_by_a_sorts_order_is_a_gather(hardware, name, dynamic):
    def function(x, keys):
        order = keys.argsort(stable=True)
        return UNSORTS[name](x[order].cumsum(0), order)

    x, keys = torch.randn(40, 6, device=hardware, requires_grad=True), torch.randint(5, (40,), device=hardware)
    kernels = agrees(function, x, keys, dynamic=dynamic).kernels
    ops = {op for kernel in kernels for op in kernel.ops}
    assert "index_select" in ops and ops.isdisjoint({"index_copy", "index_add"})


def test_a_scatter_into_more_rows_than_were_sorted_stays_one(hardware):
    x, keys = torch.randn(40, 6, device=hardware), torch.randint(5, (30,), device=hardware)
    agrees(lambda x, keys: x.index_copy(0, keys.argsort(stable=True), x[:30] * 2), x, keys)


def test_tokens_may_be_overwritten_after_their_gather(hardware):
    def function(x, tokens, w, ends):
        y = torch._grouped_mm(x[tokens], w, ends)
        return y, x.zero_(), tokens.zero_()

    x, w = randn(10, 16, device=hardware, grad=False), randn(2, 16, 8, device=hardware)
    agrees(function, x, torch.randint(10, (24,), device=hardware), w, offsets(8, 24, device=hardware), **OURS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", ["experts", pytest.param("model", marks=pytest.mark.sampled(0))])
def test_a_training_step_leaves_nothing_to_pytorch(hardware, part):
    """Each token goes to every expert, so that rounding cannot change its route."""
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3MoeConfig(
        vocab_size=64, hidden_size=32, moe_intermediate_size=16, num_experts=4, num_experts_per_tok=4,
        num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")
    model = trained(model).to(hardware, torch.bfloat16)
    model = model if part == "model" else model.model.layers[0].mlp
    words, x = torch.randint(64, (2, 24), device=hardware), randn(2, 24, 32, device=hardware)
    wide = copy.deepcopy(model).float()
    ours, explanation = compiled(model, **OURS)

    def gradients(runner, module):
        module.zero_grad()
        if part == "model":
            runner(input_ids=words, labels=words, use_cache=False).loss.backward()
        else:
            runner(x.to(module.gate.weight)).float().square().sum().backward()
        return [parameter.grad.float() for parameter in module.parameters()]

    got, again, eager, truth = (gradients(*pair) for pair in [(ours, model)] * 2 + [(model, model), (wide, wide)])
    assert not left(explanation), explanation
    assert all(map(torch.equal, got, again))
    for mine, theirs, want in zip(got, eager, truth, strict=True):
        assert (mine - want).norm() <= 4 * (theirs - want).norm()
