"""`plan.save` and `fw.load`."""

import collections
import contextlib
import dataclasses
import enum
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import torch

import fusewright as fw
from fusewright.api import specializations
from fusewright.backends.cpu import compiler
from fusewright.backends.cpu import levels as processors
from fusewright.backends.cuda import nvrtc
from fusewright.backends.cuda.targets import NAMED_GPUS
from fusewright.ir import host
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.ops.quick import VARIANTS
from fusewright.plan import build_plan
from fusewright.plan.saved import archive, encoding, expressions, tables
from fusewright.runtime import building
from fusewright.runtime.memory import Device
from tests.support import HAS_NVRTC, assert_same, call, integers, normal, output_of, plan, to_device, to_host, without

DATA = Path(__file__).parents[1] / "data"
needs_nvrtc = pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a plan.fwplan"


@pytest.fixture
def lose_compilers(monkeypatch):
    """After the call, nothing can be built or found in the cache, nor run on the reference."""

    def fail(*_):
        raise fw.ToolchainError("there is no compiler")

    def lose():
        monkeypatch.setattr(compiler, "compiler", lambda: None)
        monkeypatch.setattr(nvrtc, "is_usable", lambda: False)
        monkeypatch.setattr(building, "_submitted", fail)
        monkeypatch.setattr("fusewright.plan.plan.interpreted", fail)

    return lose


W, B = normal(64, 96, seed=1), normal(96, seed=2)


def layer(x, scale):
    return fw.softmax(fw.gelu(x @ W + B) * scale)


def layer_oracle(x, scale):
    y = x.astype(np.float64) @ W + B
    return scipy.special.softmax(y * scipy.special.ndtr(y) * scale, axis=-1)


def assert_layer(function, x, device="cpu"):
    np.testing.assert_allclose(call(device, function, x, 0.25), layer_oracle(x, 0.25), rtol=2e-4)


def test_other_sizes_run_with_no_compiler(hardware, path, lose_compilers):
    fw.jit(layer).plan(normal(512, 64), 0.5).save(path, target="sm_90" if hardware == "cuda" else "cpu")
    lose_compilers()
    loaded = fw.load(path)
    for rows in (512, 300, 77, 2, 1, 0, 5000):
        assert_layer(loaded, normal(rows, 64), hardware)


PATTERNS = [
    lambda x: fw.softmax(x),
    lambda x: fw.layer_norm(x, x[0]) + fw.sum(x, axis=0),
    lambda x: fw.var_mean(x, axis=0)[0] * x,
    lambda x: fw.sum(x * x) + fw.max(x),
    lambda x: (x.T * 2, fw.exp(x) + x[0]),
    lambda x: fw.vjp(fw.rms_norm, x, x[0])[1](x),
    lambda x: fw.relu(fw.astype(x, fw.float16)[:, :200] @ fw.astype(x, fw.float16)[:40, :200].T),
]


@needs_nvrtc
def test_with_no_compiler_kernels_are_right_for_any_smaller_size_that_they_take(device, path, monkeypatch, request):
    """Such calls fail the guards that only speed depends on."""
    random = np.random.default_rng(request.config.getoption("fuzz_seed"))
    monkeypatch.setattr(Device(device).backend, "has_compiler", lambda: False)
    monkeypatch.setattr(specializations, "build_plan", lambda *_, **__: next(iter(())))
    examples, served = max(1, request.config.getoption("examples") // (1 if device == "cuda" else 5)), 0
    for number in random.permutation(np.arange(max(examples, len(PATTERNS))) % len(PATTERNS))[:examples]:
        rows = int(2 ** random.uniform(6, 13))
        shape = np.array([rows, int(2 ** random.uniform(8, max(9, 21 - np.log2(rows)))) // 8 * 8])
        with monkeypatch.context() as saving:
            saving.setattr("fusewright.api.specializations.build_plan", build_plan)
            fw.jit(PATTERNS[number]).plan(normal(*shape)).save(path, target="cpu" if device == "cpu" else "sm_90")
        loaded = fw.load(path)
        for _ in range(6):
            smaller = np.ceil(shape ** random.uniform(0, 1, 2) / [1, 8]).astype(int) * [1, 8]
            smaller = np.maximum(smaller, [41, 208]) if number == 6 else smaller
            with contextlib.suppress(StopIteration):  # it needs another plan
                fw.check(loaded, to_device(normal(*smaller), device))
                served += 1
    assert served


@needs_nvrtc
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_gemv_s_file_also_serves_smaller_weights_with_no_compiler(hardware, dtype, path, lose_compilers):
    def arguments(n, k):
        return normal(1, k), normal(n, k, scale=9).astype(dtype)

    linear = fw.jit(lambda x, w: x @ fw.astype(w, fw.float32).T)
    planned = plan(hardware, linear, *arguments(256, 512))
    assert "GEMV" in str(planned)
    planned.save(path)
    lose_compilers()
    loaded = fw.load(path)
    for x, w in (arguments(256, 512), arguments(192, 384)):
        np.testing.assert_allclose(call(hardware, loaded, x, w), x.astype(float) @ w.astype(float).T, atol=1e-3)


def test_a_process_with_no_compiler_and_no_framework(hardware, path, tmp_path):
    fw.jit(layer).plan(normal(512, 64), 0.5).save(path, target=["cpu", "sm_80", "sm_90"])
    np.save(tmp_path / "x.npy", x := normal(333, 64))
    program = f"""
import numpy as np, fusewright as fw
from tests.support import call
np.save("y.npy", call({hardware!r}, fw.load({path.name!r}), np.load("x.npy"), 0.25))
"""
    bare = {"CXX": "absent", "FUSEWRIGHT_NVRTC": "absent", "PATH": "", "FUSEWRIGHT_CACHE_SIZE": "0"}
    output_of("-W", "error", "-c", without("torch", "triton", "jax") + program, cwd=tmp_path, **bare)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), layer_oracle(x, 0.25), rtol=2e-4)


@needs_nvrtc
def test_kernels_for_a_gpu_that_is_not_there(path, monkeypatch):
    """The emulator runs the saved sources and launches, with no planning."""
    fw.jit(layer).plan(normal(130, 64), 0.5).save(path, target="sm_90")
    monkeypatch.setattr(specializations, "build_plan", None)
    assert_layer(fw.load(path), normal(140, 64), "emulator")


@needs_nvrtc
def test_every_named_target_builds(path):
    targets = [*processors.buildable(), *NAMED_GPUS]
    fw.jit(fw.softmax).plan(normal(9, 700)).save(path, target=targets)
    assert sorted(repr(fw.load(path)).split("saved for ")[1].split(", ")) == sorted(targets)
    assert sum(name.startswith("binaries/") for name in zipfile.ZipFile(path).namelist()) == len(targets)


@needs_nvrtc
def test_other_hardware_rebuilds_from_the_graph(device, path):
    fw.jit(layer).plan(normal(70, 64), 0.5).save(path, target="sm_89")
    loaded = fw.load(path)
    assert_layer(loaded, normal(70, 64), device)
    assert "sm_89" not in repr(plan(device, loaded, normal(70, 64), 0.25))


def test_a_lesser_cpu_never_gets_a_greater_one_s_kernels(path, monkeypatch):
    if len(processors.levels()) < 2:
        pytest.skip("needs a CPU with levels")
    fw.jit(lambda x: x * 3).plan(integers(999)).save(path)
    built, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda code: built.append(code) or build(code))
    for levels, count in ((processors.levels(), 0), (processors.levels()[:-1], 1)):
        monkeypatch.setattr(processors, "levels", lambda levels=levels: levels)
        assert_same(fw.load(path)(integers(999)), integers(999) * 3)
        assert len(built) == count


def test_it_runs_where_no_folder_can_be_written(path, monkeypatch, lose_compilers):
    for number in (12345, 54321):
        fw.jit(lambda x, number=number: x + number).plan(integers(999)).save(f"{path}{number}")
    lose_compilers()
    monkeypatch.setattr("tempfile.tempdir", str(path / "absent"))
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(path / "absent"))
    for number in (12345, 54321):
        assert_same(fw.load(f"{path}{number}")(integers(999)), integers(999) + number)


def test_other_layouts_and_frameworks(path):
    import jax

    function, x = fw.jit(lambda x: fw.sum(x * x, axis=0)[None] + x), integers(40, 60, dtype=np.int32)
    function.plan(x.T).save(path)
    loaded = fw.load(path)
    for given in (
        x.T,
        x,
        x[::-1, ::2],
        x[:1],
        np.broadcast_to(x[0], (7, 60)),
        torch.tensor(x).T,
        jax.numpy.asarray(x[:, :1]),
    ):
        got, want = loaded(given), np.asarray(given)
        assert type(got) is type(given)
        np.testing.assert_array_equal(got, (want * want).sum(0) + want)


Pair = collections.namedtuple("Pair", "total rows")


class Mode(enum.Enum):
    ADD, SUBTRACT = 1, 2


@dataclasses.dataclass(frozen=True)
class Config:
    times: int


@fw.jit(static="config")
def step(state, arrays, config, *, shift, mode=Mode.ADD):
    state += arrays["a"] * config.times - arrays["b"][0] + (shift if mode is Mode.ADD else -shift)
    return {"pair": Pair(fw.sum(state), state.shape[0] * 2), "rest": [state, "done", None, state.dtype]}


def test_arguments_results_and_writes_keep_their_form(device, path):
    state, a, b = (integers(9, 40, seed=seed) for seed in range(3))
    step.plan(state, {"a": a, "b": [b]}, Config(3), shift=1, mode=Mode.SUBTRACT).save(path)
    loaded, want = fw.load(path), state + a * 3 - b - 7
    moved, a, b = (to_device(x, device) for x in (state, a, b))
    got = loaded(mode=Mode.SUBTRACT, config=Config(3), shift=7, arrays={"b": (b,), "a": a}, state=moved)
    assert_same(to_host(got["rest"][0]), want)
    assert (to_host(got["pair"].total), got["pair"].rows, got["rest"][1:]) == (want.sum(), 18, ["done", None, np.int64])
    assert got["rest"][0] is (moved if device != "emulator" else state)


def test_the_order_of_a_dict_counts_if_the_function_saw_it(path):
    a, b = integers(9), integers(9, seed=1)
    fw.jit(lambda d, **named: fw.subtract(*d.values()) * fw.subtract(*named.values())).plan(
        {"a": a, "b": b}, a=a, b=b
    ).save(path)
    loaded = fw.load(path)
    assert_same(loaded({"a": b, "b": a}, a=a, b=b), (b - a) * (a - b))
    for d, named in [({"b": b, "a": a}, {"a": a, "b": b}), ({"a": a, "b": b}, {"b": b, "a": a})]:
        with pytest.raises(fw.ArgumentError, match="saved as"):
            loaded(d, **named)


def test_another_call_is_refused_with_nothing_written(path):
    state, arrays = integers(9, 40), {"a": integers(9, 40, seed=1), "b": [integers(9, 40, seed=2)]}
    step.plan(state, arrays, Config(3), shift=1).save(path)
    loaded, saved = fw.load(path), {"state": state, "arrays": arrays, "config": Config(3), "shift": 1}
    for changes, error, words in [
        ({"config": Config(4)}, fw.ArgumentError, r"saved as step\(state=<array>, .*Config\('times': 3\), shift=<int>"),
        ({"shift": 1.0}, fw.ArgumentError, "saved as"),
        ({"shift": True}, fw.ArgumentError, "saved as"),
        ({"mode": Mode.SUBTRACT}, fw.ArgumentError, "saved as"),
        ({"arrays": arrays | {"c": state}}, fw.ArgumentError, "saved as"),
        ({"state": state.astype(np.int32)}, fw.DTypeError, "declared as int64"),
        ({"state": state[None]}, fw.ShapeError, "got shape"),
        ({"state": state[:5]}, fw.ShapeError, r"needs in\d.shape\[0\] == in\d.shape\[0\]"),
        ({"arrays": arrays | {"a": state}}, fw.ArgumentError, "one array"),
        ({"arrays": arrays | {"a": state[::-1]}}, fw.ArgumentError, "overlap"),
    ]:
        with pytest.raises(error, match=words):
            loaded(**saved | changes)
    with pytest.raises(fw.ArgumentError, match="cannot be fused further"):
        fw.jit(lambda x: loaded(x))(state)
    assert_same(state, integers(9, 40))


def test_a_branch_that_was_not_traced_is_refused_until_its_plan_is_saved_too(path, lose_compilers):
    function, x = fw.jit(lambda x, n: x * n if x.shape[0] > n else -x), integers(50)
    function.plan(x, 3).save(path)
    with pytest.raises(fw.ShapeError, match=r"needs in0.shape\[0\] > numbers\[0\].*also="):
        fw.load(path)(x, 60)
    function.plan(x, 3).save(path, also=[function.plan(x, 60), function.plan(x * 0.5, 3), function.plan(x, 2.5)])
    lose_compilers()
    loaded = fw.load(path)
    for given, n in ((x, 4), (x, 70), (x * 0.25, 5), (x[:20], 30), (x[:20], 6)):
        assert_same(loaded(given, n), given * n if len(given) > n else -given)


def test_weights_are_saved_as_they_are_and_nothing_around_them(device, path):
    class Model:
        def __init__(self):
            self.table = integers(40, 60)
            self.table[:, 1::2] = int.from_bytes(b"private!", "little")
            self.weight, self.unused = self.table[::-1, ::2], np.full(9, self.table[0, 1])

        @fw.jit
        def forward(self, x):
            return x * self.weight if x.ndim else self.unused

    model, x = Model(), integers(40, 30, seed=1)
    model.forward.plan(x).save(path)
    want = x * model.weight
    model.table[...] = 0
    assert_same(call(device, fw.load(path), x), want)
    assert b"private!" not in path.read_bytes()


def test_a_schedule_and_batch_invariance_are_kept(path):
    fusion = fw.Fusion()
    fusion.output(fw.sum(fusion.input((None, None), fw.int64), axis=1))
    compiled, x = fw.Schedule(fusion).compile("cpu"), integers(9, 40)
    compiled.plan(x).save(path)
    assert "hand-written" in str(fw.load(path).plan(x))
    assert_same(fw.load(path)(x[1:]), x[1:].sum(1))
    norm, batch = fw.jit(fw.rms_norm, batch_invariant=True), normal(64, 5000)
    norm.plan(batch).save(path)
    assert_same(fw.load(path)(np.asfortranarray(batch)), norm(batch))


def test_a_loaded_function_is_checked_profiled_drawn_and_saved_again(path, tmp_path):
    x = normal(70, 64)
    fw.jit(layer).plan(x, 0.5).save(path)
    loaded = fw.load(path)
    assert fw.check(loaded, x, 0.3).error < 1e-5
    assert str(loaded.plan(x, 0.5)) == str(fw.jit(layer).plan(x, 0.5))
    (timed := fw.profile(loaded, x, 0.5)).write_html(tmp_path / "page.html")
    assert all(kernel.microseconds and kernel.name in (tmp_path / "page.html").read_text() for kernel in timed.kernels)
    loaded.plan(x, 0.5).save(tmp_path / "again")
    assert_layer(fw.load(tmp_path / "again"), normal(90, 64))


def test_what_cannot_be_saved_leaves_the_old_file(path, tmp_path):
    path.write_text("old")
    x, state, negate = integers(9), integers(9), fw.jit(fw.negative)
    for saving, words in [
        (lambda: negate.plan(x).save(path, target="sm_75"), "The targets are cpu, .*sm_90"),
        (lambda: negate.plan(x).save(path, target=[]), "The targets are"),
        (lambda: negate.plan(x).save(path, target=90), "The targets are"),
        (lambda: negate.plan(x).save(path, also=[fw.jit(fw.abs).plan(x)]), "same compiled function"),
        (lambda: fw.jit(lambda v: state.__iadd__(v)).plan(x).save(path), "Pass that array as an argument"),
        (lambda: fw.jit(lambda v, w: v.__iadd__(w)).plan(x, x).save(path), "passed twice"),
        (lambda: fw.jit(lambda v, f: f(v), static="f").plan(x, abs).save(path), "builtin_function"),
        (lambda: fw.jit(lambda v: (v, Mode.ADD)).plan(x).save(path), "holds a Mode"),
    ]:
        with pytest.raises(fw.ArgumentError, match=words):
            saving()
    with pytest.raises(FileNotFoundError, match=r"absent/plan'"):
        negate.plan(x).save(tmp_path / "absent" / "plan")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_names_stay_text(path):
    name = "*/\n\"'); import os #\\ <script>{0}\0é"

    def function(**arrays):
        return {name: arrays[name] * 2}

    function.__name__ = name
    fw.jit(function).plan(**{name: integers(9)}).save(path)
    assert_same(fw.load(path)(**{name: integers(9)})[name], integers(9) * 2)
    assert fw.load(path).__name__ == name


def test_saved_kernels_report_their_failures(path, lose_compilers):
    x, rows = integers(9) + 1000, np.array([1, 8, 3])
    fw.jit(lambda x, rows: 7000 // fw.take(x, rows)).plan(x, rows).save(path)
    lose_compilers()
    loaded = fw.load(path)
    assert_same(loaded(x, rows), 7000 // x[rows])
    with pytest.raises(fw.OutOfRangeError, match="an index is out of range"):
        loaded(x, rows + 1)
    with pytest.raises(fw.DivisionError, match="divided an integer by zero"):
        loaded(x * 0, rows)


def test_a_deep_graph(path):
    def chain(x):
        for number in range(600):
            x = x * 3 + number
        return x

    fw.jit(chain).plan(np.arange(40)).save(path)
    assert_same(fw.load(path)(np.arange(50)), chain(np.arange(50)))


def rewritten(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    document = json.loads(members["document.json"])
    change(document)
    with zipfile.ZipFile(path, "w") as new:
        for name, content in (members | {"document.json": json.dumps(document)}).items():
            new.writestr(name, content)


def test_a_later_format_or_another_file_is_named(path):
    fw.jit(fw.negative).plan(integers(9)).save(path)
    rewritten(path, lambda document: document.update(version=99))
    with pytest.raises(fw.ArgumentError, match=r"format 99.*Upgrade"):
        fw.load(path)
    for content in (b"", b"{}", np.random.default_rng(0).bytes(999)):
        path.write_bytes(content)
        with pytest.raises(fw.ArgumentError, match="is not a saved plan"):
            fw.load(path)


def test_damaged_files(path, request):
    """Each is refused, unless only what is never read has changed."""
    weight, x = integers(300, seed=1), integers(300)
    fw.jit(lambda v: v * weight).plan(x).save(path)
    whole, random = path.read_bytes(), np.random.default_rng(request.config.getoption("fuzz_seed"))
    refused = 0
    for _ in range(count := 20 * request.config.getoption("examples")):
        # Half of them in the directory at the end, which has no checksum.
        at, size = random.integers(len(whole) - 300 if random.integers(2) else 0, len(whole)), random.integers(1, 9)
        kept = [whole[at + size :], whole[at:], b""][random.choice(3, p=[0.8, 0.1, 0.1])]
        path.write_bytes(whole[:at] + random.bytes(size) + kept)
        try:
            loaded = fw.load(path)
        except fw.ArgumentError:
            refused += 1
        else:
            assert_same(loaded(x), x * weight)
    assert refused > count // 2


# The kept files. Nothing from here on may change for a format that was released.

TABLE = np.arange(60, dtype=np.float32).reshape(10, 6) / 7


def everything(x, rows, cache, scale, offset):
    """It has each kind of node that a trace can make."""
    cache[rows] = fw.astype(x[: rows.shape[0], :6] > 0, fw.int32) + offset
    heads = fw.reshape(x, (1, 1, x.shape[0], 16))
    return {
        "norm": fw.layer_norm(fw.concat([x[::-1], x.T[:16, :16]]) * scale),
        "taken": fw.gelu(fw.take(TABLE, rows, axis=0)) + fw.arange(6, dtype=fw.float32),
        "product": fw.softmax(x @ x.T),
        "conv": fw.conv(heads, fw.reshape(x[:3, :3], (1, 1, 3, 3))),
        "attention": fw.attention(heads, heads, heads, causal=True, score_mod=lambda s, b, h, i, j: s + x[j, 0]),
        "gradient": fw.vjp(lambda v: fw.sigmoid(v) * fw.nextafter(x, 0), x)[1](x)[0],
    }


def everything_s_arguments(rows):
    return normal(rows, 16), np.array([7, 0, 3]), np.zeros((10, 6), np.int32), 0.5, 3


def expected(x, rows, cache, scale, offset):
    t, table = torch.tensor(x).double(), torch.tensor(TABLE).double()
    heads, functional = t[None, None], torch.nn.functional
    cache[rows] = (x[:3, :6] > 0) + offset
    bias = t[:, 0].expand(len(t), -1).masked_fill(torch.ones(len(t), len(t)).triu(1) > 0, -np.inf)
    return {
        "norm": functional.layer_norm(torch.cat([t.flip(0), t.T[:16, :16]]) * scale, (16,)),
        "taken": functional.gelu(table[rows]) + torch.arange(6),
        "product": (t @ t.T).softmax(-1),
        "conv": functional.conv2d(heads, t[None, None, :3, :3]),
        "attention": functional.scaled_dot_product_attention(heads, heads, heads, bias),
        "gradient": t * t * t.sigmoid() * (1 - t.sigmoid()),
    }


def assert_everything(loaded, device, rows):
    given, wanted = everything_s_arguments(rows), everything_s_arguments(rows)
    got, want = call(device, loaded, *given), expected(*wanted)
    assert_same(given[2], wanted[2])
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("version", range(1, archive.VERSION + 1))
def test_a_kept_file_runs_its_own_binaries(version, hardware, lose_compilers):
    if hardware == "cpu" and "x86-64-v2" not in processors.levels():
        pytest.skip("its kernels are for x86-64")
    lose_compilers()
    assert_everything(fw.load(DATA / f"plan-{version}.fwplan"), hardware, 44)


@pytest.mark.parametrize("version", range(1, archive.VERSION + 1))
def test_a_kept_file_rebuilds(version, monkeypatch):
    monkeypatch.setattr(processors, "levels", lambda: ("another CPU",))
    assert_everything(fw.load(DATA / f"plan-{version}.fwplan"), "cpu", 75)


def format_s_names():
    records = {tag: keys.split() for tag, (_, keys) in encoding.RECORDS.items()}
    records |= {f"tables/{kind.__name__}": list(fields) for kind, fields in tables.RECORDS.items()}
    codes = {x.name.strip(): code for code, x in host.OPERATORS.items()} | {
        str(k): x for k, x in tables.DTYPE_CODES.items()
    }
    codes |= {op.name: op.value for op in expressions.Op} | {x.__name__: at for at, x in enumerate(expressions.TYPES)}
    codes |= {error.__name__: code for error, code in tables.ERROR_CODES.items()}
    return {"records": list(map(list, records.items())), "codes": codes, "primitives": [*PRIMITIVES, *VARIANTS]}


def test_the_format_s_names_are_all_still_read():
    """Another field in a record, or another code, needs a new version and a reader for the old one."""
    kept = [json.loads((DATA / f"plan-{n}-names.json").read_text()) for n in range(1, archive.VERSION + 1)]
    now = format_s_names()
    assert (now["records"], now["codes"]) == (kept[-1]["records"], kept[-1]["codes"])
    assert all(set(names["primitives"]) <= set(now["primitives"]) for names in kept)
    for tag, (kind, keys) in encoding.RECORDS.items():
        assert len(keys.split()) == len(kind.__match_args__), tag


if __name__ == "__main__":  # writes the files of a new format
    stem = f"{DATA}/plan-{archive.VERSION}"
    assert not os.path.exists(f"{stem}.fwplan"), "a kept file never changes"
    fw.jit(everything).plan(*everything_s_arguments(48)).save(f"{stem}.fwplan", target=["x86-64-v2", "sm_90"])
    Path(f"{stem}-names.json").write_text(json.dumps(format_s_names()) + "\n")
