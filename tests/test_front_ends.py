"""The cuDNN and CUTLASS front ends at their limits, with hostile names, and on many threads."""

import concurrent.futures
import json
import math
import runpy
import subprocess
import sys
import threading

import numpy as np
import pytest

import fusewright as fw
from fusewright import cudnn, cutlass
from fusewright.cudnn import instances, packs, saving
from fusewright.ir.limits import MOST_AXES, MOST_GRAPH_BYTES, MOST_OPS
from fusewright.system.bounded import BoundedCache
from tests.cudnn.support import A, NotSupported, T, kernels, new_graph, new_handle
from tests.support import integers, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*compiler")

BEYOND = """
import itertools, json, resource
import fusewright as fw
from fusewright import cudnn, cutlass
from fusewright.ir.limits import *

def graph():
    return cudnn.pygraph("", *[cudnn.data_type.FLOAT] * 3, cudnn.create_handle(device="cpu"))

def trace(body):
    example = cutlass.Tensor(element=fw.float32, shape=(2, 3))
    cutlass.epilogue.trace(f"def f(accum):\\n{body}\\n return D", {"accum": example, "D": example})

def load(part, item, count):
    graph().deserialize(repr(graph()).replace(f'"{part}": []', f'"{part}": [{f"{item}," * count}{item}]'))

def grown(step):
    y = (g := graph()).tensor([2], [1])
    for _ in range(1000):
        y = step(g, y)
    y.set_output(True), g.validate()

x = (g := graph()).tensor([2], [1])
g.neg(x)
g._nodes *= MOST_OPS
with open("/proc/self/status") as status:
    used = 1024 * int(next(line for line in status if line.startswith("VmData")).split()[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + 4 * MOST_GRAPH_BYTES,) * 2)
for case in json.loads(input()):
    try:
        eval(case)
    except fw.FusewrightError as error:
        print(error)
"""
#: Each with the limit that its refusal states.
TOO_LARGE = {
    "graph().tensor([1] * (MOST_AXES + 1), [1])": MOST_AXES,
    "graph().tensor([1], itertools.count())": MOST_AXES,
    "graph().rng(1, dim=range(10**12))": MOST_AXES,
    "graph().concatenate(itertools.repeat(x), 0)": MOST_OPS,
    "g.neg(x)": MOST_OPS,
    "grown(lambda g, y: g.concatenate([y, y], 0))": 2**48,
    "grown(lambda g, y: g.slice(y, [slice(0, 1, 2**40)]))": 2**48,
    "graph().deserialize(bytes(MOST_GRAPH_BYTES + 1))": MOST_GRAPH_BYTES,
    "cudnn.create_kernel_cache().deserialize(bytes(MOST_GRAPH_BYTES + 1))": MOST_GRAPH_BYTES,
    "load('nodes', '{}', MOST_OPS)": MOST_OPS,
    "load('tensors', '0', 4 * MOST_OPS)": 4 * MOST_OPS,
    "load('nodes', '[]', MOST_GRAPH_BYTES // 8)": 40 * MOST_OPS,
    "load('tensors', json.dumps({'dim': [1] * 10**5}), 0)": MOST_AXES,
    "cutlass.Tensor(element=fw.float32, shape=itertools.count())": MOST_AXES,
    "trace(f' D = reshape(accum, {[1] * (MOST_AXES + 1)})')": MOST_AXES,
    "trace(' \"#\"; D = ' + '-' * (MOST_OPS + 1) + 'accum')": MOST_OPS,
    "trace(' D = ' + 'x,' * 10**6)": 8 * MOST_OPS,
    "trace(' ' * MOST_GRAPH_BYTES)": 64 * MOST_OPS,
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_what_is_beyond_the_limits_is_refused_in_little_memory():
    done = subprocess.run(
        [sys.executable, "-c", BEYOND], input=json.dumps(list(TOO_LARGE)), capture_output=True, text=True
    )
    assert not done.returncode, done.stderr
    for (case, limit), message in zip(TOO_LARGE.items(), done.stdout.splitlines(), strict=True):
        assert f"exceeds {limit}" in message and len(message) < 500, case


def test_a_refusal_quotes_from_a_very_long_line():
    with pytest.raises(SyntaxError, match=r"cannot have `accum \*\* 2`"):
        cutlass.epilogue.trace(f"def f(accum):\n é = accum ** 2  # {'x' * 10**6}\n return D", {})


def test_a_graph_that_could_not_be_read_back_is_not_saved(monkeypatch):
    graph, *_ = affine_graph()
    monkeypatch.setattr(saving, "MOST_GRAPH_BYTES", len(graph.serialize()) - 1)
    with pytest.raises(NotSupported, match="bytes, which exceeds"):
        graph.serialize()


@pytest.mark.usefixtures("compiled_if_thorough")
@pytest.mark.parametrize("is_diamond", [False, True])
def test_a_cudnn_graph_may_be_deeper_than_python_s_stack(is_diamond):
    graph, x = new_graph(), normal(3, 3)
    item = graph.tensor_like(x, "x")
    for _ in range(1001):
        item = graph.max(item, item) if is_diamond else graph.transpose(item, [1, 0])
    graph.neg(item).set_output(True).set_name("y")
    (again := new_graph()).deserialize(repr(graph))
    again.build(A)
    again.execute({"x": x, "y": (y := np.full(9, np.nan, np.float32))}, None)
    np.testing.assert_array_equal(y.reshape(3, 3), -x)  # a transpose changes only the strides


@pytest.mark.usefixtures("compiled_if_thorough")
def test_a_ragged_offset_may_be_made_later_by_a_long_chain_but_may_not_be_ragged():
    graph = new_graph(intermediate=T.INT32)
    x, offsets = graph.tensor([2, 1, 3, 4], [12, 4, 4, 1]), graph.tensor([3, 1, 1, 1], [1] * 4, T.INT32)
    y, made = graph.neg(x).set_output(True), offsets
    for _ in range(200):
        made = graph.identity(made, compute_data_type=T.INT32)
    x.set_ragged_offset(made)
    graph.build(A)
    rows, got = normal(5, 1, 4), np.full((2, 1, 3, 4), np.nan, np.float32)
    graph.execute({x: rows, offsets: np.int32([0, 8, 20]), y: got}, None)
    np.testing.assert_array_equal(got.reshape(6, 1, 4), -np.insert(rows, 2, 0, axis=0))
    made.set_ragged_offset(made)
    with pytest.raises(NotSupported, match="ragged themselves"):
        graph.validate()


DEEP = {
    "sum": ("    t = accum" + " + C" * 1200, lambda accum, C: accum + 1200 * C),
    "diamond": (
        "    t0 = accum - C\n"
        + "".join(f"    t{at + 1} = maximum(t{at}, t{at})\n" for at in range(1100))
        + "    t = t1100",
        np.subtract,
    ),
}


@pytest.mark.usefixtures("compiled_if_thorough")
@pytest.mark.parametrize("name", DEEP)
def test_an_epilogue_may_be_deeper_than_python_s_stack(name):
    (body, want), x, C = DEEP[name], integers(3, 3, dtype=np.float32), integers(3, 3, dtype=np.float32, seed=1)
    plan = cutlass.Gemm(element=np.float32)
    plan.epilogue_visitor = cutlass.epilogue.trace(
        f"def f(accum, C):\n{body}\n    D = t\n    return D", {"accum": x, "C": C, "D": x}
    )
    plan.run(x, x, C, got := np.full_like(x, np.nan))
    np.testing.assert_array_equal(got, want(x @ x, C))


@pytest.mark.usefixtures("compiled_if_thorough")
@pytest.mark.parametrize(
    ("value", "declared", "want"),
    [(2.7, T.INT32, 3), (300, T.INT8, 127), (math.nan, T.INT64, 0), (1e9, T.FP8_E4M3, 448), (1e9, T.HALF, math.inf)],
)
def test_a_scalar_s_value_is_converted_alike_whenever_it_is_given(value, declared, want):
    for when in cudnn.scalar_type:
        graph, got = new_graph(), np.full(1, np.nan, np.float32)
        y = graph.identity(graph.tensor_scalar(value, when).set_data_type(declared)).set_output(True)
        graph.build(A)
        graph.execute({y: got}, None)
        assert got[0] == want


@pytest.mark.usefixtures("compiled_if_thorough")
def test_whole_numbers_do_not_wrap_among_floats_and_are_refused_if_integers_cannot_hold_them():
    source, x = "def f(accum, n):\n D = accum * (n * n) + 100000 * 100000\n return D", integers(3, 3, dtype=np.float32)
    plan, D = cutlass.Gemm(element=np.float32), np.empty_like(x)
    plan.epilogue_visitor = cutlass.epilogue.trace(source, {"accum": x, "n": 1, "D": D})
    plan.run(x, x, visitor_args={"n": 10**5, "D": D})
    np.testing.assert_allclose(D, np.float64(x @ x + 1) * 1e10, rtol=0, atol=1e-6 * abs(D).max())
    with pytest.raises(fw.ArgumentError, match="too many even for a float"):
        plan.run(x, x, visitor_args={"n": 10**400, "D": D})
    with pytest.raises(RuntimeError, match=r"`100000 \* 100000` does not fit the int32"):
        cutlass.epilogue.trace(source, {"accum": np.int32(x), "n": 1, "D": D})


#: Each has a mark to search for.
NAMES = [
    f"mark{text}mark"
    for text in (
        '"',
        "'",
        "'''",
        "\n#error\n",
        "*/",
        "//",
        "\\",
        "/../",
        "<script>",
        "{0}",
        "}",
        "%s",
        "é名",
        "\0",
        "\ud800",
    )
]


def affine_graph(name="n", device="cpu", rows=4):
    """tanh(x @ w) * scale, where the name is on everything."""
    graph = cudnn.pygraph(name, T.FLOAT, T.FLOAT, T.FLOAT, new_handle(device))
    x, w = graph.tensor([rows, 8], [8, 1], name=f"x{name}"), graph.tensor([8, 8], [8, 1], name=f"w{name}")
    scale = graph.tensor([1, 1], [1, 1], is_pass_by_value=True, name=f"scale{name}")
    y = graph.mul(graph.tanh(graph.matmul(x, w, name=name), name=name), scale, name=name)
    y.set_output(True).set_name(f"y{name}")
    graph.build(A)
    return graph, x, w, scale, y


def assert_affine(graph, keys, seed, rows=4, **overrides):
    x, w, y = normal(rows, 8, seed=seed), normal(8, 8, seed=seed), np.full((rows, 8), np.nan, np.float32)
    graph.execute(dict(zip(keys, (x, w, np.float32([seed + 1]), y), strict=True)), None, **overrides)
    np.testing.assert_allclose(y / (seed + 1), np.tanh(np.float64(x) @ w), rtol=0, atol=1e-5)


def test_names_in_a_cudnn_graph_stay_text(tmp_path):
    name = "".join(NAMES)
    instances._translations.cache_clear()  # or another graph's plan would serve
    graph, *_ = affine_graph(name)
    (again := new_graph()).deserialize(graph.serialize())
    for one in (graph, again):
        assert_affine(one, [prefix + name for prefix in ("x", "w", "scale", "y")], 0)
        assert {node.get_name() for node in one.get_nodes()} == {json.loads(repr(one))["name"]} == {name}
    graph._ready(0)[0].plan.write_html(tmp_path / "plan.html")
    assert "markmark" not in (tmp_path / "plan.html").read_text() + "".join(kernel.source for kernel in kernels(graph))
    with pytest.raises(ValueError, match="no array for tensor 'xmark") as refusal:
        graph.execute({}, None)
    assert str(refusal.value).isprintable()


def test_a_module_s_name_cannot_leave_its_folder(tmp_path):
    operation = cutlass.Gemm(element=np.float32).construct()
    for name in {*NAMES, "", "..", "../up", str(tmp_path / "other"), "a.b", "x" * 300, None} - {"marké名mark"}:
        with pytest.raises(fw.ArgumentError, match="name"):
            cutlass.emit.pytorch(operation, name, sourcedir=tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("compiled_if_thorough")
def test_names_and_comments_in_an_epilogue_stay_text_in_its_module(tmp_path):
    text = "".join(NAMES[:-2])  # Python takes no NUL and no surrogate
    source = f"""def 名(accum, self, A, float, é):
        {text!r}  # {text.replace(chr(10), " ")}\\
        in0 = accum * self + A  # ''' \"\"\"
        D = in0 - float * é
        return D"""
    x, C = integers(3, 3, dtype=np.float32), integers(3, 3, dtype=np.float32, seed=1)
    plan = cutlass.Gemm(element=np.float32)
    examples = {"accum": x, "self": 1.0, "A": C, "float": C, "é": 1.0, "D": x}
    plan.epilogue_visitor = cutlass.epilogue.trace(source, examples)
    cutlass.emit.pytorch(plan.construct(), "é名", sourcedir=tmp_path)
    got = runpy.run_path(str(tmp_path / "é名.py"))["run"](x, x, self=2.0, A=C, float=x, é=3.0)
    np.testing.assert_array_equal(got, x @ x * 2 + C - x * 3)
    assert "markmark" not in plan.construct()._function.plan(x, x, 2.0, C, x, 3.0).kernels[0].source
    plan.activation = "leaky_relu", -math.inf
    cutlass.emit.pytorch(plan.construct(), "class", sourcedir=tmp_path)
    assert runpy.run_path(str(tmp_path / "class.py"))["plan"].construct() == plan.construct()


def at_once(work, count=8):
    """Each thread gets its number. Python switches between them as often as it can."""
    barrier, usual = threading.Barrier(count), sys.getswitchinterval()

    def start(number):
        barrier.wait()
        return work(number)

    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            return list(pool.map(start, range(count)))
    finally:
        sys.setswitchinterval(usual)


def test_threads_execute_one_graph_while_its_memos_overflow(monkeypatch):
    monkeypatch.setattr(BoundedCache, "capacity", 2)
    graph, *tensors = affine_graph()

    def work(number):
        for step in range(6):
            rows = 4 * (1 + (number + step) % 3)
            shapes = {"override_uids": [1], "override_shapes": [[rows, 8]], "override_strides": [[8, 1]]}
            assert_affine(graph, tensors, number * 10 + step, rows, **shapes if rows > 4 else {})

    at_once(work)


def test_threads_build_graphs_at_once_and_share_those_of_a_cache():
    instances._translations.cache_clear()

    @cudnn.jit()
    @cudnn.graph_cache(key_fn=lambda rows: rows, maxsize=1)
    def described(rows):
        (graph := new_graph()).deserialize(repr(affine_graph(rows=rows)[0]))
        return graph, [graph.query_tensor_attributes_of_uid(uid) for uid in (1, 2, 3, 6)]

    def work(number):
        for rows in (4, 4 + 4 * (number % 3)):
            assert_affine(*described(rows), number, rows)

    at_once(work)


def test_each_thread_has_its_own_last_error_default_stream_and_workspace(monkeypatch):
    with cudnn.Graph(handle=(handle := new_handle("cpu")), io_data_type=T.FLOAT, compute_data_type=T.FLOAT) as graph:
        graph.neg(graph.tensor([4], [1])).set_output(True)
    monkeypatch.setattr(graph._inner, "get_workspace_size", lambda _: 256)
    device, like, barrier = cudnn.handles.placement_of(handle).device, normal(4), threading.Barrier(8)

    def work(number):
        with pytest.raises(ValueError, match="not a live handle"):
            cudnn.get_stream(-number)
        own = cudnn.wrapper.get_default_handle(number)
        barrier.wait()
        assert cudnn.get_stream(own) == number and cudnn.get_last_error_string().startswith(f"{-number} is")
        return graph._own_workspace(handle, device, like)

    assert len(set(map(id, at_once(work)))) == 8


def test_threads_run_one_cutlass_plan():
    plan, example = cutlass.Gemm(element=np.float32), normal(4, 8)
    source = "def f(accum, scale):\n D = tanh(accum) * scale\n return D"
    plan.epilogue_visitor = cutlass.epilogue.trace(source, {"accum": example, "scale": 1.0, "D": example})

    def work(number):
        for seed in range(number * 10, number * 10 + 6):
            x, w = normal(4 + 4 * (seed % 3), 8, seed=seed), normal(8, 8, seed=seed)
            plan.run(x, w, visitor_args={"scale": seed + 1.0, "D": (y := np.full_like(x, np.nan))})
            np.testing.assert_allclose(y / (seed + 1), np.tanh(np.float64(x) @ w), rtol=0, atol=1e-5)

    at_once(work)


def test_what_is_remembered_of_packs_and_overrides_is_bounded(monkeypatch):
    monkeypatch.setattr(BoundedCache, "capacity", 4)
    graph, *tensors = affine_graph()
    for seed in range(12):
        packs.view_of(type("Address", (int,), {})(seed), "an address")
        shapes = {"override_uids": [1] * seed, "override_shapes": [[4, 8]] * seed, "override_strides": [[8, 1]] * seed}
        assert_affine(graph, tensors, seed, **shapes)
    assert len(packs.VIEW_GETTERS) <= 4 and len(graph._executions) <= 4
