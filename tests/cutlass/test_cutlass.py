"""The CUTLASS front end against PyTorch in float64. Cases share plans where they can, since each kernel costs time."""

import inspect
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright import cutlass
from fusewright.cutlass import DataType, LayoutType, Tensor, epilogue
from fusewright.cutlass.epilogue import maximum, multiply_add, permute, relu, reshape, trace
from tests.support import HAS_GPU

M, N, K = 19, 35, 27
half, single = torch.float16, torch.float32


def whole(*shape, dtype=single, device="cpu", seed=0, size=4):
    """Small whole numbers, whose products and sums are exact."""
    values = np.random.default_rng([seed, *shape]).integers(-size, size, shape)
    return torch.from_numpy(values).to(device, dtype)


def poison(*shape, dtype=single, device="cpu"):
    return torch.full(shape, torch.nan if dtype.is_floating_point else 99, dtype=dtype, device=device)


def wide(x):
    return x.cpu().double()


def assert_equal(got, want):
    torch.testing.assert_close(got.cpu(), want.to(got.dtype), rtol=0, atol=0)


def test_gemm_takes_its_numbers_at_run_time_and_reads_c_only_for_a_beta(hardware):
    A, B, C = (whole(*shape, device=hardware) for shape in ((M, K), (K, N), (M, N)))
    D = poison(M, N, device=hardware)
    plan = cutlass.Gemm(A.requires_grad_(), B, C, D, alpha=0.5, beta=2)
    product = wide(A.detach()) @ wide(B)
    plan.run()
    assert_equal(D, 0.5 * product + 2 * wide(C))
    plans = len(plan.construct()._function._specializations)
    plan.run(alpha=np.float16(-3), beta=0.25, sync=False).sync()
    assert_equal(D, -3 * product + 0.25 * wide(C))
    assert len(plan.construct()._function._specializations) == plans
    for unread in (poison(M, N, device=hardware), poison(2, dtype=half), D):
        D.fill_(torch.nan)
        plan.run(C=unread, beta=0)
        assert_equal(D, 0.5 * product)
    plan.run(C=D, alpha=1, beta=4)
    assert_equal(D, 3 * product)


def test_a_batch_stays_a_batch_and_half_sums_are_rounded_once(hardware):
    A, B = whole(2, 3, M, K, dtype=half, device=hardware, size=30), whole(3, K, N, dtype=half, device=hardware, size=30)
    C, D = whole(M, N, dtype=half, device=hardware), poison(2, 3, M, N, dtype=half, device=hardware)
    plan = cutlass.Gemm(element=DataType.f16, layout=LayoutType.ColumnMajor)
    plan.activation = "leaky_relu", 0.5
    plan.run(A, B, C, D, beta=3)
    assert_equal(D, F.leaky_relu(wide(A) @ wide(B) + 3 * wide(C), 0.5))


def add(accum, C):
    D = accum + C
    return D


@pytest.mark.parametrize("declared", [LayoutType.RowMajor, LayoutType.ColumnMajor])
@pytest.mark.parametrize("is_column_major", [False, True])
def test_integers_are_exact_whatever_layout_is_declared(hardware, declared, is_column_major):
    A, B = (whole(*shape, dtype=torch.int8, device=hardware, size=128) for shape in ((M, K), (K, N)))
    B = B.T.contiguous().T if is_column_major else B
    C, D = whole(M, N, dtype=torch.int32, device=hardware, size=2**30), poison(M, N, dtype=torch.int32, device=hardware)
    plan = cutlass.op.Gemm(element=torch.int8, element_C=torch.int32, element_D=torch.int32, layout_B=declared)
    accum = Tensor(element=single, shape=(M, N), layout_tag=LayoutType.RowMajor)
    plan.epilogue_visitor = trace(add, {"accum": accum, "C": C, "D": D})
    plan.run(A, B, C, D, visitor_args={"C": C, "D": D})
    assert_equal(D, wide(A) @ wide(B) + wide(C))


@pytest.mark.parametrize(
    ("output", "alpha", "beta"),
    [
        (single, 0.125, 0),
        (torch.int8, 2**-7, 0),
        (torch.int8, 1, 0),
        (torch.int32, 3.0, 1.0),
        (torch.int32, 100000, -5),
    ],
)
def test_an_integer_product_keeps_fractions_and_is_rounded_to_the_nearest(hardware, output, alpha, beta):
    A, B = (whole(*shape, dtype=torch.int8, device=hardware, size=128) for shape in ((M, K), (K, N)))
    C, D = whole(M, N, dtype=torch.int32, device=hardware, size=2**30), poison(M, N, dtype=output, device=hardware)
    plan = cutlass.Gemm(A, B, C, D, alpha, beta)
    plan.activation = relu
    plan.run()
    want = (alpha * wide(A) @ wide(B) + beta * wide(C)).relu()
    assert_equal(D, want if output is single else want.round().clamp(max=torch.iinfo(output).max))


def test_activations_match_pytorch(hardware):
    """One epilogue has them all, on random data and in float64."""
    names = [function.__name__ for function in cutlass.Gemm(element=single).activations()] + ["exp"]
    source = "def every(accum):\n" + "".join(f"  {name}_ = {name}(accum)\n" for name in names)
    source += f"  D = -minimum(accum, 1) / 3\n  return D, {', '.join(f'{name}_' for name in names)}"
    A, B = (torch.from_numpy(np.random.default_rng(n).normal(size=(n, 5))).to(hardware) for n in (M, N))
    outputs = {name: poison(M, N, dtype=A.dtype, device=hardware) for name in ("D", *(f"{name}_" for name in names))}
    plan = cutlass.Gemm(element=np.float64)
    plan.epilogue_visitor = trace(source, {"accum": outputs["D"], **outputs})
    plan.run(A, B.T, visitor_args=outputs)
    x = wide(A) @ wide(B).T
    special = {"D": -x.clamp(max=1) / 3, "identity_": x, "leaky_relu_": F.leaky_relu(x, 0.2), "exp_": x.exp()}
    for name, got in outputs.items():
        want = special[name] if name in special else getattr(F, name[:-1])(x)
        torch.testing.assert_close(got.cpu(), want, rtol=1e-13, atol=1e-13)


def mixed(accum, alpha, C, row, column, scale):
    """Broadcasts of every kind, views, and reductions."""
    E = multiply_add(accum, alpha, permute(C, indices=(0, 2, 1))) + row
    peaks = max(E, dim=[0, 2])
    totals = sum(E, dim=[1])
    D = maximum(relu(E - reshape(column, new_shape=(-1, 1))) * scale, 0.5)
    return D, E, peaks, totals


def mixed_arguments(batch, m, n, device="cpu"):
    shapes = {"C": (batch, n, m), "row": (n,), "column": (1, m), "scale": (batch, 1, 1)}
    inputs = {name: whole(*shape, dtype=half, device=device, seed=1) for name, shape in shapes.items()}
    outputs = {"D": poison(batch, m, n, dtype=half, device=device), "E": poison(batch, m, n, device=device)}
    folded = {"peaks": whole(m, 1, device=device, size=99), "totals": whole(batch, 1, n, device=device)}
    return {"alpha": 0.25, **inputs, **outputs, **folded}


def mixed_plan():
    plan = cutlass.Gemm(element=half)
    plan.epilogue_visitor = trace(mixed, {"accum": Tensor(element=half, shape=(3, M, N)), **mixed_arguments(3, M, N)})
    return plan


def test_a_traced_epilogue_broadcasts_and_folds_at_any_size(hardware):
    plan = mixed_plan()
    for batch, m, n in (3, M, N), (5, 21, 33):
        A, B = whole(batch, m, K, dtype=half, device=hardware), whole(batch, K, n, dtype=half, device=hardware)
        given = mixed_arguments(batch, m, n, hardware)
        was = {name: wide(x) for name, x in given.items() if name != "alpha"}
        plan.run(A, B, visitor_args=given)
        E = 0.25 * wide(A) @ wide(B) + was["C"].mT + was["row"]
        assert_equal(given["E"], E)
        assert_equal(given["D"], ((E - was["column"].T).relu() * was["scale"]).clamp(min=0.5))
        assert_equal(given["peaks"], torch.maximum(was["peaks"], E.amax((0, 2))[:, None]))
        assert_equal(given["totals"], was["totals"] + E.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("dim", "shape", "axis"), [([0, 1], (N,), 0), ([0], (N,), 0), ([2], (M, 1), 1), ([1], (M, 1), 1), ([-1], (M, 1), 1)]
)
def test_dim_counts_a_batch_that_is_not_there_or_else_the_matrix_alone(dim, shape, axis):
    A, B, D = whole(M, K).numpy(), whole(K, N).numpy(), poison(M, N).numpy()
    source = f"def f(accum):\n  D = accum\n  total = sum(accum, dim={dim})\n  return D, total"
    plan = cutlass.Gemm(element=np.float32)
    plan.epilogue_visitor = trace(source, {"accum": D, "D": D, "total": Tensor(element=single, shape=shape)})
    product, total = cutlass.emit.pytorch(plan.construct(), "sums", plan.cc, jit=True).run(A, B)
    np.testing.assert_array_equal(product, A @ B)
    np.testing.assert_array_equal(total, (A @ B).sum(axis).reshape(shape), strict=True)


def test_a_visitor_is_called_as_its_function():
    x, y = whole(M, N), whole(M, N, seed=1)
    for function in add, inspect.getsource(add):
        assert_equal(trace(function, {"accum": x, "C": x, "D": x})(x, C=y), x + y)


def test_grouped_gemm_checks_every_problem_before_it_writes(hardware):
    sizes = [(M, N, K), (21, 33, 29)]
    A, B, C = ([whole(size[i], size[j], device=hardware) for size in sizes] for i, j in ((0, 2), (2, 1), (0, 1)))
    D = [poison(m, n, device=hardware) for m, n, _ in sizes]
    plan = cutlass.GroupedGemm(element=single, layout=LayoutType.RowMajor)
    with pytest.raises(fw.DTypeError, match="in problem 1, B holds float16"):
        plan.run(A, [B[0], B[1].half()], C, D)
    with pytest.raises(fw.ArgumentError, match="C must be a list with one array for each"):
        plan.run(A, B, C[:1], D)
    assert D[0].isnan().all()
    plan.run(A, B, C, D, 2, -1)
    emitted = cutlass.emit.pytorch(plan.construct(), "grouped", plan.cc, jit=True).run(A, B, C, 2, -1)
    for a, b, c, written, returned in zip(A, B, C, D, emitted, strict=True):
        assert_equal(written, 2 * wide(a) @ wide(b) - wide(c))
        assert_equal(returned, wide(written))


def test_grouped_gemm_runs_experts_as_one_kernel(hardware, capsys):
    counts = [0, 7, 1, 0, 70]
    A, C = whole(78, K, device=hardware), whole(78, N, device=hardware)
    B, D = whole(5, N, K, device=hardware).mT, poison(79, N, device=hardware)
    want = torch.cat([2 * wide(a) @ wide(b) for a, b in zip(A.split(counts), B, strict=True)]) - wide(C)
    plan = cutlass.GroupedGemm(element=single, layout=LayoutType.RowMajor)
    plan.run(A.split(counts), list(B), C.split(counts), D[:78].split(counts), 2, -1, print_module=True)
    assert capsys.readouterr().out.count("found_row_end = 0") == 1
    assert_equal(D[:78], want)
    assert D[78].isnan().all()
    if hardware == "cpu":
        A, C, D = (np.split(x.numpy(), np.cumsum(counts)[:-1]) for x in (A, C, poison(78, N)))
        plan.run(A, list(B.numpy()), C, D, 2, -1)
        assert_equal(torch.from_numpy(np.concatenate(D)), want)


def test_grouped_gemm_tells_byte_swapped_matrices_apart():
    """Their temporary copies may all have one address."""
    A, D = whole(3 * M, K).numpy(), poison(3 * M, N).numpy()
    B = [b.numpy().astype(">f4") for b in whole(3, K, N)]
    cutlass.GroupedGemm(element=single, layout=LayoutType.RowMajor).run(np.split(A, 3), B, None, np.split(D, 3))
    np.testing.assert_array_equal(D, np.concatenate([a @ b for a, b in zip(np.split(A, 3), B, strict=True)]))


def test_grouped_gemm_keeps_the_order_of_problems_that_feed_each_other():
    rows, B = whole(3 * M, K), whole(2, K, K, size=2)
    want, parts = wide(rows[:M]) @ wide(B[0]) @ wide(B[1]), rows.split(M)
    cutlass.GroupedGemm(element=single, layout=LayoutType.RowMajor).run(parts[:2], list(B), None, parts[1:])
    assert_equal(parts[2], want)


GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}


def convolution(kind, device="cpu"):
    """A, B, and their product."""
    x, w = whole(2, 5, 9, 8).double().requires_grad_(), whole(6, 5, 3, 2).double().requires_grad_()
    y = F.conv2d(x, w, **GEOMETRY)
    y.backward(g := whole(*y.shape).double())
    A, B, want = {"fprop": (x, w, y), "dgrad": (g, w, x.grad), "wgrad": (g, x, w.grad)}[kind]
    return *(t.detach().to(device, single, memory_format=torch.channels_last) for t in (A, B)), want.detach()


@pytest.mark.parametrize("kind", ["fprop", "dgrad", "wgrad"])
def test_conv2d(hardware, kind):
    A, B, product = convolution(kind, hardware)
    C = whole(*product.shape, device=hardware).contiguous(memory_format=torch.channels_last)
    D = torch.full_like(C, torch.nan)
    plan = getattr(cutlass, f"Conv2d{kind.title()}")(element=single)
    plan.activation = "relu"
    plan.run(A, B, C, D, *GEOMETRY.values(), 0.5, 2, split_k=("parallel", 3))
    assert_equal(D, (0.5 * product + 2 * wide(C)).relu())


def test_conv2d_takes_numpy_arrays_as_nhwc():
    x, w, want = (t.permute(0, 2, 3, 1).numpy() for t in convolution("fprop"))
    size = cutlass.Conv2d.output_size(x.shape, w.shape, GEOMETRY["padding"], GEOMETRY["stride"], GEOMETRY["dilation"])
    y = np.full(size, np.nan, np.float32)
    plan = cutlass.Conv2dFprop(weight=w, element_input=np.float32, element_C=DataType.void, output=y)
    plan.run(input=x, **GEOMETRY)
    np.testing.assert_array_equal(y, want)
    with pytest.raises(fw.ArgumentError, match="NCHW, and other arrays NHWC"):
        plan.run(torch.from_numpy(x), **GEOMETRY)
    with pytest.raises(fw.ShapeError, match=r"D has shape \(2, 5, 10, 6\), but A and B give \(2, 7, 7, 6\)"):
        plan.run(x)


def written_module(plan, folder):
    assert cutlass.emit.pytorch(plan.construct(), "made", plan.cc, sourcedir=folder / "out") is None
    return runpy.run_path(str(folder / "out" / "made.py"))


def test_without_jit_the_module_is_written(hardware, tmp_path):
    A, B, product = convolution("dgrad", hardware)
    plan = cutlass.Conv2d("dgrad", element=single)
    plan.activation = epilogue.leaky_relu, 0.25
    run = written_module(plan, tmp_path)["run"]
    assert_equal(run(product.shape, A, B, **GEOMETRY, alpha=2), F.leaky_relu(2 * product, 0.25))
    assert written_module(mixed_plan(), tmp_path)["plan"].construct().emit() == mixed_plan().construct().emit()


def test_hints_the_profiler_and_printing_change_no_result(hardware, capsys):
    A, B, D = whole(M, K, device=hardware), whole(K, N, device=hardware), poison(M, N, device=hardware)
    plan = cutlass.Gemm(element=single, kernel_cc=80)
    plan.opclass, plan.math_operation = "simt", cutlass.MathOperation.multiply_add_fast_f32
    plan.swizzling_functor = cutlass.swizzle.ThreadblockSwizzleStreamK
    plan.tile_description = {"threadblock_shape": [64, 64, 8], "stages": 100, "instruction_shape": [1, 1, 1]}
    assert (plan.opclass, plan.tile_description.stages) == (cutlass.OpcodeClass.Simt, 100)
    plan.compile(plan.tile_descriptions()[0])
    profiler = cutlass.utils.profiler.CUDAEventProfiler(plan, 1, 2, A, B, None, D, 1, 0, True, print_module=True)
    assert "matmul" in capsys.readouterr().out
    D.fill_(torch.nan)
    assert 0 < profiler() < 1000 and not capsys.readouterr().out
    assert_equal(D, wide(A) @ wide(B))


@pytest.mark.gpu
@pytest.mark.parametrize("spelled", [lambda stream: stream, lambda stream: stream.cuda_stream])
def test_a_run_waits_its_turn_on_the_stream(spelled):
    A, B, D = whole(M, K, device="cuda"), whole(K, N, device="cuda"), poison(M, N, device="cuda")
    plan, late, stream = cutlass.Gemm(element=single), torch.zeros_like(A), torch.cuda.Stream()
    plan.run(late, B, None, D, stream=0)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        late.copy_(A)
    arguments = plan.run(late, B, None, D, sync=False, stream=spelled(stream))
    arguments.sync()
    assert stream.query()
    assert_equal(D, wide(A) @ wide(B))


@pytest.mark.gpu
def test_cupy_arrays_run_on_the_stream():
    cupy = pytest.importorskip("cupy")
    A, B = whole(M, K).numpy(), whole(K, N).numpy()
    arrays = cupy.asarray(A), cupy.asarray(B), None, cupy.asarray(poison(M, N).numpy())
    plan, stream = cutlass.Gemm(element=cupy.float32), cupy.cuda.Stream(non_blocking=True)
    plan.run(*arrays, alpha=0)
    stream.begin_capture()  # only what is launched on this stream is captured
    plan.run(*arrays, sync=False, stream=stream)
    graph = stream.end_capture()
    assert not arrays[3].get().any()
    graph.launch(stream)
    stream.synchronize()
    np.testing.assert_array_equal(arrays[3].get(), A @ B)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"A": whole(M, K, dtype=half)}, fw.DTypeError, "A holds float16, but the plan says float32"),
        ({"C": whole(M, N, dtype=half)}, fw.DTypeError, "C holds float16"),
        ({"D": poison(M, N, dtype=half)}, fw.DTypeError, "D holds float16"),
        ({"B": whole(N, K)}, fw.ShapeError, r"A has shape \(19, 27\) and B \(35, 27\)"),
        ({"B": whole(K)}, fw.ShapeError, r"B has shape \(27,\)"),
        ({"C": whole(N, M)}, fw.ShapeError, r"C has shape \(35, 19\)"),
        ({"C": whole(1, N)}, fw.ShapeError, r"C has shape \(1, 35\)"),
        ({"D": poison(N, M)}, fw.ShapeError, r"D has shape \(35, 19\), but A and B give \(19, 35\)"),
        ({"A": whole(2, M, K), "B": whole(2, K, N)}, fw.ShapeError, r"D has shape .* give \(2, 19, 35\)"),
        ({"A": whole(2, M, K), "B": whole(3, K, N)}, fw.ShapeError, r"A has shape \(2, 19, 27\) and B \(3, 27, 35\)"),
        ({"D": poison(1, N).expand(M, N)}, fw.ArgumentError, "share memory"),
        ({"C": None}, fw.ArgumentError, "C must be an array"),
        ({"alpha": "1"}, fw.ArgumentError, "alpha must be a number"),
        ({"stream": "fast"}, fw.ArgumentError, "stream must be"),
        ({"visitor_args": {"D": 0}}, fw.ArgumentError, "the plan has no visitor"),
    ],
)
def test_a_run_is_refused_by_name_before_it_writes(changes, error, words):
    given = {"A": whole(M, K), "B": whole(K, N), "C": whole(M, N), "D": poison(M, N), "beta": 1} | changes
    with pytest.raises(error, match=words):
        cutlass.Gemm(element=single).run(**given)
    assert given["D"].isnan().all()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"row": whole(N)}, fw.DTypeError, "row holds float32, but its example says float16"),
        ({"row": whole(M, 1, dtype=half)}, fw.ShapeError, r"row has shape \(19, 1\)"),
        ({"totals": whole(3, M, 1)}, fw.ShapeError, r"totals has shape \(3, 19, 1\)"),
        ({"E": poison(M, N)}, fw.ShapeError, r"E has shape \(19, 35\)"),
        ({"scale": None}, fw.ArgumentError, "nothing for scale"),
        ({"scale": 2.0}, fw.ArgumentError, "scale must be an array"),
        ({"alpha": whole(1)}, fw.ArgumentError, "alpha must be a number"),
    ],
)
def test_a_visitors_arguments_must_be_like_its_examples(changes, error, words):
    given = mixed_arguments(3, M, N) | changes
    with pytest.raises(error, match=words):
        mixed_plan().run(whole(3, M, K, dtype=half), whole(K, N, dtype=half), visitor_args=given)
    assert given["D"].isnan().all()


def test_a_visitor_refuses_a_batch_that_it_was_not_traced_for_and_outputs_that_are_one():
    plan, D = cutlass.Gemm(element=single), poison(M, N)
    source = "def f(accum):\n  E = accum\n  D = -E\n  return D, E"
    plan.epilogue_visitor = trace(source, dict.fromkeys(["accum", "D", "E"], D))
    with pytest.raises(fw.ShapeError, match="an example of accum that has a batch"):
        plan.run(whole(2, M, K), whole(K, N), None, D, visitor_args={"E": poison(M, N)})
    with pytest.raises(fw.ArgumentError, match="D, E are the same array"):
        plan.run(whole(M, K), whole(K, N), None, D, visitor_args={"E": D})
    assert D.isnan().all()


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("(C): D = C; return D", SyntaxError, "Cannot find 'accum'"),
        ("(accum): E = accum; return E", SyntaxError, "'D' is not found"),
        ("(accum): D = accum; D = accum; return D", SyntaxError, "'D' cannot be defined twice"),
        ("(accum): D = C; return D", SyntaxError, "'C' is undefined"),
        ("(accum): return accum + 1", SyntaxError, "cannot be an expression"),
        ("(accum): D = accum", SyntaxError, "must end by returning"),
        ("(accum): D = accum; return D, accum", SyntaxError, "names that it has assigned"),
        ("(accum): D = accum; D += 1; return D", SyntaxError, "assigns to one name"),
        ("(accum): D = accum ** 2; return D", SyntaxError, r"cannot have `accum \*\* 2`"),
        ("(accum): D = exit(3); return D", SyntaxError, r"cannot have `exit\(3\)`"),
        ("(accum): D = accum; return D\nexit(3)", SyntaxError, "one `def`, and nothing else"),
        ("(accum, C): D = max(accum, C); return D", SyntaxError, "literal numbers"),
        ("(accum): D = relu(accum, 1); return D", SyntaxError, "too many positional"),
        ("(accum): D = accum - max(accum, dim=[2]); return D", SyntaxError, "only returned"),
        ("(accum): E = sum(accum, dim=[2]); D = accum / E; return D", SyntaxError, "only returned"),
        ("(accum, other): D = accum; return D", RuntimeError, "Example input for other is not provided"),
        ("(accum, row): D = accum + row; return D", RuntimeError, r"between accum\(19, 35\), row\(19,\)"),
        ("(accum): D = permute(accum, indices=(1, 0)); return D", RuntimeError, r"D has shape \(19, 35\), but"),
        ("(accum): D = reshape(accum, (2, 3)); return D", RuntimeError, "cannot reshape"),
        ("(accum): D = accum; row = sum(accum, dim=[2]); return D, row", RuntimeError, "does not give row's shape"),
        ("(accum): D = accum; E = D + 1; return D, E", RuntimeError, "0 users .* but got 1"),
    ],
)
def test_trace_refuses(text, error, words):
    examples = dict.fromkeys(["accum", "C", "D", "E"], whole(M, N)) | {"row": whole(M)}
    with pytest.raises(error, match=words) as refusal:
        trace(f"def f{text}", examples, cc=90)
    assert isinstance(refusal.value, fw.FusewrightError)
    if "0 users" in words:
        trace(f"def f{text}", examples, cc=80)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: cutlass.Gemm(element_A=half), "B has no element type"),
        (lambda: cutlass.Gemm(element=torch.int64), "A's element cannot be int64"),
        (lambda: cutlass.Gemm(element=half, element_D=DataType.void), "D's element cannot be"),
        (lambda: cutlass.Gemm(element=half, element_C=DataType.void).run(D=whole(1), beta=1), "C is void"),
        (lambda: cutlass.Conv2d("backward", element=half), "'backward' is no ConvKind"),
        (lambda: setattr(cutlass.Gemm(element=half), "activation", "swish"), "no activation"),
        (lambda: setattr(cutlass.Gemm(element=half), "activation", ("relu", 6)), "no activation"),
        (lambda: setattr(cutlass.Gemm(element=half), "tile_description", {"stage": 3}), "a dict of"),
        (lambda: setattr(cutlass.Gemm(element=half), "epilogue_visitor", add), "must come from epilogue.trace"),
        (lambda: setattr(cutlass.Conv2d(element=half), "epilogue_visitor", mixed_plan().epilogue_visitor), "a Gemm"),
        (lambda: Tensor(element=half), "both an element and a shape"),
        (lambda: trace(len, {}), "cannot be found"),
        (lambda: cutlass.emit.pytorch(cutlass.Gemm(element=half), "made", 80, jit=True), "construct"),
        (lambda: cutlass.backend.compiler.add_module([]), "C[+][+] kernels"),
    ],
)
def test_settings_are_refused(misuse, words):
    with pytest.raises(fw.FusewrightError, match=words):
        misuse()


PROGRAM = """
import sys
assert not {"fusewright.cutlass", "fusewright.cudnn"} & set(sys.modules)
from cutlass.backend.utils.device import device_cc
import cutlass, cutlass.utils.profiler, cutlass_cppgen.backend.evt, cutlass_cppgen.emit.pytorch, cutlass_library
from cutlass_cppgen.backend import *
assert cutlass is cutlass_cppgen and callable(cutlass.emit.pytorch) and cutlass_library.DataType is DataType
assert not {"fusewright.cudnn", "torch", "cupy"} & set(sys.modules)
print(cutlass.__name__, np.__name__, device_cc())
"""


def test_run_resolves_every_name_of_cutlass_and_loads_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = subprocess.run(
        [sys.executable, "-m", "fusewright", "run", "program.py"], capture_output=True, text=True, cwd=tmp_path
    )
    cc = "{}{}".format(*torch.cuda.get_device_capability()) if HAS_GPU else 80
    assert done.stdout == f"fusewright.cutlass numpy {cc}\n", done.stderr


def growing(accum, C, n):
    D = accum * accum + C
    cubes = multiply_add(accum * accum, accum, 0.5) * n
    huge = -C * C * C * n
    clamped = C * 3 - accum
    totals = sum(accum * C, dim=[1])
    return D, cubes, huge, clamped, totals


@pytest.mark.parametrize("element_compute", [DataType.f32, DataType.s32])
def test_an_epilogue_s_integers_wrap_only_if_it_computes_in_integers(hardware, element_compute):
    A, B = (whole(*shape, dtype=torch.int8, device=hardware, size=128) for shape in ((M, K), (K, N)))
    C = whole(M, N, dtype=torch.int32, device=hardware, size=2**31)
    outputs = {name: poison(M, N, device=hardware) for name in ("D", "cubes", "huge")}
    outputs |= {"clamped": poison(M, N, dtype=torch.int32, device=hardware), "totals": torch.zeros(N, device=hardware)}
    arguments = {"C": C, "n": 70000, **outputs}
    plan = cutlass.Gemm(element=torch.int8, element_C=torch.int32, element_D=single)
    plan.epilogue_visitor = trace(growing, {"accum": C, **arguments}, element_compute=element_compute)
    plan.run(A, B, visitor_args=arguments)
    x, c = wide(A) @ wide(B), wide(C)
    if element_compute is DataType.s32:
        assert_equal(outputs["D"], x.int() * x.int() + c.int())
        return
    assert_equal(outputs["clamped"], (c * 3 - x).clamp(-(2**31), 2**31 - 1))
    want = {"D": x * x + c, "cubes": (x**3 + 0.5) * 70000, "huge": -(c**3) * 70000, "totals": (x * c).sum(0)}
    for name, right in want.items():
        torch.testing.assert_close(wide(outputs[name]), right, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("dtype", "length", "least"), [(torch.int32, 9, 2**20), (torch.uint8, 40000, 240)])
def test_integers_do_not_wrap_in_an_accumulator_of_floats(hardware, dtype, length, least):
    A, B = ((whole(*shape, device=hardware) + least).to(dtype) for shape in ((3, length), (length, 5)))
    D = poison(3, 5, device=hardware)
    cutlass.Gemm(element=dtype, element_C=single, element_D=single).run(A, B, None, D)
    assert_equal(D, wide(A) @ wide(B))
    plan, D = (
        cutlass.Conv2dWgrad(element=dtype, element_C=single, element_D=single),
        poison(3, 5, 1, 1, device=hardware),
    )
    plan.run(A.T[:, :, None, None], B[:, :, None, None], None, D)
    assert_equal(D[:, :, 0, 0], wide(A) @ wide(B))
