"""Weights of few bits under torch.compile: unpacking code, PyTorch's packed matmuls, and torchao."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import quantized
from tests.torch.support import agrees, compiled, left

pytestmark = pytest.mark.usefixtures("fresh_torch")
aten = torch.ops.aten


def error(got, want):
    return float((got.double() - want).norm() / want.norm())


def assert_as_near_as_eager(got, eager, want):
    """Sums in another order round a few results the other way, which moves the error by a little."""
    assert got.dtype == eager.dtype
    assert error(got, want) <= 1.05 * error(eager, want) + 4 * torch.finfo(torch.float32).eps


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", quantized.FORMATS)
@pytest.mark.parametrize("rows", [1, 5, 16, 128, 300])
def test_each_format_is_as_near_to_float64_as_eager(name, rows, hardware):
    linear, tensors, weight = quantized.make(name, 352, 512, torch.bfloat16, hardware)
    x = torch.randn(rows, 512, dtype=torch.bfloat16, device=hardware)
    ours, explanation = compiled(linear, fullgraph=True)
    assert_as_near_as_eager(ours(x, *tensors), linear(x, *tensors), x.double() @ weight.T)
    assert left(explanation) <= (set() if rows <= 128 else {"mm"})


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("n", "group"), [(16, 32), (80, 64), (128, 256)])
def test_the_cpus_int4_weights_are_eagers_in_whole_blocks_and_in_the_tail(n, group, dtype):
    linear, tensors, _ = quantized.int4_op(n, 256, dtype, group)
    agrees(linear, torch.eye(256, dtype=dtype), *tensors)


@pytest.mark.gpu
@pytest.mark.parametrize(("k_tiles", "group"), [(2, 32), (4, 64), (8, 32), (8, 128), (2, 256)])
def test_the_gpus_int4_weights_have_eagers_bits(k_tiles, group):
    with torch.device("cuda"):
        linear, tensors, _ = quantized.int4_op(72, 1024, torch.bfloat16, group, k_tiles, on_gpu=True)
        agrees(linear, torch.eye(1024, dtype=torch.bfloat16), *tensors, tolerance=0)


def test_a_large_int8_weight_is_validated_at_its_own_size(hardware):
    """Eager's kernel crashes on the lengths that validation gives to other ops."""
    linear, tensors, _ = quantized.make("int8 op", 160, 512, torch.bfloat16, hardware)
    agrees(linear, torch.randn(3, 512, dtype=torch.bfloat16, device=hardware), *tensors)


def test_a_bad_group_index_is_eagers_error(fresh_torch):
    linear, tensors, _ = quantized.make("gptq act-order", 64, 256, torch.float32, "cpu")
    tensors[-1][77] = 2
    with pytest.raises(IndexError):
        compiled(linear)[0](torch.randn(3, 256), *tensors)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_ldexp_has_eagers_bits_at_the_ends_of_the_range(dtype, hardware):
    info = torch.finfo(dtype)
    edges = [0.0, -0.0, torch.inf, torch.nan, info.max, info.tiny, info.tiny * info.eps, -3 * info.tiny * info.eps]
    x = (
        torch.cat([torch.tensor(edges, dtype=dtype), torch.randn(24, dtype=dtype)])
        .to(hardware)[:, None]
        .repeat(1, 4400)
    )
    exponents = torch.arange(-2200, 2200, dtype=torch.int32, device=hardware)
    agrees(lambda x, e: (x.ldexp(e), x.ldexp(e.to(torch.uint8).int() - 127)), x, exponents, tolerance=0)


def test_views_as_other_dtypes_fuse(hardware):
    def viewed(x, codes):
        scales = codes.view(torch.float8_e8m0fnu)
        words = (x.view(torch.int32) & -65536).view(torch.float32)
        return words * scales.float(), x.view(torch.uint8) + 1, (codes + 1).view(torch.int16) >> 1, x.view(torch.int32)

    agrees(viewed, torch.randn(6, 8, device=hardware), torch.randint(99, 150, (6, 8), device=hardware).byte())


def test_a_write_through_a_view_of_another_dtype_reaches_the_input(hardware):
    def flipped(x):
        before = x.view(torch.int32) + 1
        x.view(torch.int16)[:, 1::2] ^= -32768
        return before, x + 1

    agrees(flipped, torch.randn(6, 8, device=hardware), theirs=None)


def test_lists_are_what_eager_makes_of_them(hardware):
    def made(x):
        order, table = torch.tensor([0, 2, 1, 3]), torch.tensor(quantized.FLOAT4, device=x.device)
        table[3] = 7
        return x[:, order], x[:, [0, 2, 4, 6]], x[:, [3, 1, 1]], order, table * x[0, 0]

    agrees(made, torch.randn(6, 8, device=hardware), theirs=() if hardware == "cpu" else {"index"})


def test_lists_and_assigned_numbers_have_gradients(hardware):
    def picked(x):
        y = x[:, [0, 2, 1, 3]].sin()
        y[y < 0] = -0.0
        return y * torch.tensor(quantized.FLOAT4, device=x.device)[4:8]

    x = torch.randn(6, 8, device=hardware, requires_grad=True)
    agrees(lambda x: picked(x) + torch.utils.checkpoint.checkpoint(picked, x + 1, use_reentrant=False), x, theirs=None)


@pytest.mark.parametrize("name", ["awq", "mxfp4"])
def test_a_frozen_quantised_layer_passes_gradients_on(name, hardware):
    linear, tensors, _ = quantized.make(name, 64, 256, torch.float32, hardware)
    agrees(linear, torch.randn(40, 256, device=hardware, requires_grad=True), *tensors, theirs=None)


def torchao_config(name):
    q = pytest.importorskip("torchao.quantization")
    if name == "int4 for the CPU":
        return pytest.importorskip("torchao.prototype.quantization.int4").Int4WeightOnlyOpaqueTensorConfig(
            group_size=32
        )
    if name == "nvfp4":
        return pytest.importorskip("torchao.prototype.mx_formats.inference_workflow").NVFP4WeightOnlyConfig()
    return {
        "int8": lambda: q.Int8WeightOnlyConfig(),
        "int8 by group": lambda: q.Int8WeightOnlyConfig(group_size=64),
        "intx": lambda: q.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=q.PerGroup(32)),
        "float8": lambda: q.Float8WeightOnlyConfig(),
        "int4 for GPUs": lambda: q.Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d"),
        "int8 activations": lambda: q.Int8DynamicActivationInt8WeightConfig(),
    }[name]()


WEIGHT_ONLY = ["int8", "int8 by group", "intx", "float8", "nvfp4", "int4 for the CPU", "int4 for GPUs"]


@pytest.mark.sampled(3)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*WEIGHT_ONLY, "int8 activations"])
@torch.no_grad()
def test_torchaos_linear_layers(name, hardware):
    if name == ("int4 for GPUs" if hardware == "cpu" else "int4 for the CPU"):
        pytest.skip("the other device's layout")
    config = torchao_config(name)
    model = nn.Sequential(nn.Linear(384, 256), nn.ReLU(), nn.Linear(256, 128, bias=False)).to(hardware, torch.bfloat16)
    pytest.importorskip("torchao.quantization").quantize_(model, config)
    x = torch.randn(2, 12, 384, dtype=torch.bfloat16, device=hardware)
    ours, explanation = compiled(model, fullgraph=True)
    assert error(ours(x), model(x).double()) < 2**-8
    if name in WEIGHT_ONLY:
        assert not left(explanation) and len(explanation.kernels) <= 3, explanation


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_torchaos_embedding_is_one_kernel(hardware):
    config, table = torchao_config("intx"), nn.Sequential(nn.Embedding(500, 64)).to(hardware)
    pytest.importorskip("torchao.quantization").quantize_(table, config, lambda x, _: isinstance(x, nn.Embedding))
    ids = torch.randint(500, (3, 7), device=hardware)
    ours, explanation = compiled(lambda ids: F.relu(table(ids)), fullgraph=True)
    assert torch.equal(ours(ids), F.relu(table(ids)))
    assert not left(explanation) and len(explanation.kernels) == 1, explanation


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_words_that_several_lanes_read_are_all_loaded(dtype):
    """g++ 12.2 gathered these wrongly."""
    agrees(lambda x: x.repeat_interleave(4, 1).int().byte() + 1, (torch.rand(6, 8) * 99).to(dtype))
