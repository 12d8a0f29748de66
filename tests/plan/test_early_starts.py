"""With PDL, which launches load before their wait. The emulator tracks what may still run, and knows no proof."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.backends.cuda import codegen, nvrtc
from fusewright.backends.emulator import backend as emulator
from fusewright.kernel import ir
from fusewright.plan import build
from fusewright.torch.runtime.program import Program
from tests.plan.test_plans import DISASSEMBLER
from tests.support import HAS_NVRTC, call, cuda_plan, normal
from tests.torch.support import compiled

WIDTH = 128
RACE = "reads what a running kernel may write"


def operands():
    return normal(2, WIDTH), *(normal(WIDTH, WIDTH, seed=seed, scale=WIDTH**-0.5) for seed in (1, 2))


def two_layers(x, a, b):
    return x @ a.T @ b.T


def writes_a_weight(x, a, b):
    """The last kernel reads `b` as it was, but a proof that ignored writes could not know that."""
    y = two_layers(x, a, b)
    b *= 0.5
    return y


def halve(w):
    w *= 0.5


@pytest.fixture
def starts(monkeypatch):
    """For each of the emulator's launches that has early loads, whether it was told to start early."""
    found, launch = [], emulator._launch

    def recorded(code, entry, stream, blocks, *arguments):
        if "starts_early" in code.source and code.early_loads != ():  # a saved kernel does not list them
            found.append(bool(arguments[len(code.buffers)]))
        launch(code, entry, stream, blocks, *arguments)

    monkeypatch.setattr(emulator, "_launch", recorded)
    return found


@pytest.mark.parametrize(("function", "want"), [(two_layers, [False, True]), (writes_a_weight, [False, False])])
def test_a_later_kernel_starts_early_unless_the_plan_writes_its_weight(starts, function, want):
    x, a, b = operands()
    np.testing.assert_allclose(call("emulator", fw.jit(function), x, a, b.copy()), x @ a.T @ b.T, atol=1e-5)
    assert starts == want


def test_a_weight_that_is_also_a_written_argument_is_not_loaded_early(starts):
    def function(x, a, b, other):
        y = two_layers(x, a, b)
        other += 1
        return y

    x, a, b = operands()
    want = x @ a.T @ b.T
    np.testing.assert_allclose(call("emulator", fw.jit(function), x, a, b, b), want, atol=1e-5)
    assert starts == [False, False]


def test_a_saved_plan_starts_early_too(starts, tmp_path):
    x, a, b = operands()
    cuda_plan(two_layers, x, a, b).save(tmp_path / "plan", target="sm_90")
    np.testing.assert_allclose(call("emulator", fw.load(tmp_path / "plan"), x, a, b), x @ a.T @ b.T, atol=1e-5)
    assert starts == [False, True]


@pytest.mark.parametrize("written", [1, 2])
def test_the_emulator_catches_a_proof_that_forgets_the_plan_before(monkeypatch, written):
    """The second weight is read two kernels after its write, which the first kernel's early trigger lets overlap."""

    def all_start_early(launches, _):
        flags = ((x, x.code.early_loads is not None) for x in launches)
        return [replace(x, code=x.code.with_early_start(1)) if has_flag else x for x, has_flag in flags], None

    def run():
        arrays = operands()
        call("emulator", halving, arrays[written])
        call("emulator", fw.jit(two_layers), *arrays)

    halving = fw.jit(halve)
    run()
    monkeypatch.setattr(build, "with_early_starts", all_start_early)
    with pytest.raises(fw.MismatchError, match=RACE):
        run()


def test_the_emulator_catches_a_store_before_the_wait(monkeypatch):
    def last(program):
        return replace(program, body=(*program.body, ir.WaitForEarlier()))

    monkeypatch.setattr(codegen, "place_wait", last)
    with pytest.raises(fw.MismatchError, match="writes before its wait"):
        call("emulator", fw.jit(lambda x: x + 1), normal(64))


def test_the_emulator_catches_a_block_that_never_waits(monkeypatch):
    def in_the_first_block(program):
        is_first = (fw.ir.index.open_variable("bx") - 1,)
        return replace(program, body=(ir.If(is_first, (ir.WaitForEarlier(), *program.body)),))

    monkeypatch.setattr(codegen, "place_wait", in_the_first_block)
    with pytest.raises(fw.MismatchError, match="ends without a wait"):
        call("emulator", fw.jit(lambda x: x + 1), normal(8192))


def blocks(x, weights):
    for a, b in weights:
        x = x + torch.relu(x @ a.T) @ b.T
    return x


def with_a_foreign_op(x, weights):
    return blocks(torch.special.bessel_j0(blocks(x, weights[:1])), weights[1:])


def with_an_update(x, weights):
    y = blocks(x, weights[:1])
    weights[1][0][0] = y[0]
    return blocks(y, weights[1:])


def tensors():
    return torch.randn(2, WIDTH), [[torch.randn(WIDTH, WIDTH) / WIDTH**0.5 for _ in range(2)] for _ in range(2)]


@pytest.mark.parametrize(
    ("function", "want"),
    [
        (blocks, [False, True, True, True]),
        (with_a_foreign_op, [False, True, False, True]),
        (with_an_update, [False, True, True]),
    ],
)
def test_a_graph_tells_its_regions_which_inputs_are_settled(emulated_torch, starts, function, want):
    ours, _ = compiled(function, fullgraph=True)
    for _ in range(2):  # the first call of each region takes the slow path, which assumes nothing
        starts.clear()
        x, weights = tensors()
        torch.testing.assert_close(ours(x, weights), function(x, weights), atol=1e-3, rtol=1e-3)
    assert starts == want


def test_the_emulator_catches_a_graph_that_calls_a_computed_weight_settled(emulated_torch, monkeypatch):
    def function(x, a, b):
        made = torch.softmax(b, -1)
        return blocks(x, [(made, a), (a, made)])

    def run():
        torch.compiler.reset()
        ours, _ = compiled(function, fullgraph=True)
        x, ((a, b), _) = tensors()
        for _ in range(2):
            torch.testing.assert_close(ours(x, a, b), function(x, a, b), atol=1e-3, rtol=1e-3)

    run()
    monkeypatch.setattr(Program, "_settled", lambda _, subgraph: frozenset(range(len(subgraph.inputs))))
    with pytest.raises(fw.MismatchError, match=RACE):
        run()


@pytest.mark.skipif(not HAS_NVRTC or not DISASSEMBLER, reason="needs NVRTC and nvdisasm")
def test_the_compiler_moves_no_load_across_a_wait(tmp_path):
    """The weights' loads bypass L1, which tells them from the others."""
    x, w = normal(1, 1024, dtype=np.float16), normal(256, 1024, dtype=np.float16)
    (kernel,) = cuda_plan(lambda x, gain, w, y: y + fw.rms_norm(x, gain) @ w.T, x, x[0], w, x[:, :256]).kernels
    (binary := tmp_path / "kernel.cubin").write_bytes(nvrtc.build(kernel._code))
    listing = subprocess.run([DISASSEMBLER, "-c", binary], capture_output=True, text=True, check=True).stdout
    first, early, late = (re.findall(r"\b(?:LDG|STG)\S*", part) for part in listing.split("ACQBULK"))
    _, written_early, _ = nvrtc.compile_source(kernel._code).ptx.split("griddepcontrol.wait")
    assert not first and late and all(".NA" in access for access in early)
    assert len(early) == written_early.count("ld.global.L1::no_allocate") > 0


@pytest.mark.gpu
@pytest.mark.parametrize("writer", ["eager", "library", "ours"])
@pytest.mark.parametrize("front_end", ["jit", "compile"])
def test_weights_may_be_rewritten_just_before_each_call(front_end, writer):
    """A CUDA graph leaves no gap between the writer and the call. Small integers make every sum exact."""
    shape, options = (1024, 1024), {"device": "cuda", "dtype": torch.float16}
    versions = [(torch.rand(4, *shape, device="cuda") < 0.002).to(**options) for _ in range(3)]
    x, weights, identity = torch.randint(3, (1, 1024), **options), versions[0].clone(), torch.eye(1024, **options)

    def chain(x, weights):
        for i in range(4):
            x = x - x @ weights[i].T
        return x

    def assign(weights, new):
        weights[...] = new

    write = {
        "eager": assign,
        "library": lambda weights, new: torch.mm(new.flatten(0, 1), identity, out=weights.flatten(0, 1)),
        "ours": fw.jit(assign),
    }[writer]
    ours = fw.jit(chain) if front_end == "jit" else compiled(chain, fullgraph=True)[0]
    wanted = [chain(x.double(), new.double()).half() for new in versions]
    for _ in range(2):
        write(weights, versions[0])
        ours(x, weights)
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for new in versions * 10:
            write(weights, new)
            results.append(ours(x, weights))
    for _ in range(50):
        graph.replay()
        assert torch.equal(torch.stack(results), torch.stack(wanted * 10))
