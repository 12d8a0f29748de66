"""The saved format: its flat tables, the migration from format 1, and that no string in a file becomes code."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cpu import levels
from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.guards import Guards
from fusewright.plan.saved import archive, expressions, files, tables
from fusewright.runtime import host_program
from fusewright.runtime.executable import Executable, Signature
from fusewright.runtime.memory import HOST
from tests.plan import flat_runtime
from tests.support import HAS_NVRTC, assert_same, call, integers, normal

DATA = Path(__file__).parents[1] / "data"
WEIGHT = integers(64, 64, seed=5, dtype=np.float32) % 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.fwplan"


def chained(x, state, n, scale):
    """It writes an input early, so its later temporaries reuse each other's memory."""
    state += 1
    y = state[n:]
    for _ in range(4):
        y = (y @ WEIGHT) % 3
    return y * (scale / 2), x.T + x.shape[0] // n, y.shape[0] * n, scale**2


def chained_arguments(rows, n):
    return integers(rows, 24), integers(rows, 64, seed=1, dtype=np.float32) % 5, n, 1.5


def test_the_tables_alone_run_a_plan(path):
    fw.jit(chained).plan(*chained_arguments(90, 3)).save(path)
    file = flat_runtime.File(path)
    assert file.tables["Reuse"] and any(op == expressions.Op.DEFINE for op, *_ in file.tables["expressions"])
    for rows, n in ((90, 3), (77, 5)):
        given, wanted = chained_arguments(rows, n), chained_arguments(rows, n)
        for got, want in zip(file.run(given[:2], given[2:]), chained(*wanted), strict=True):
            np.testing.assert_array_equal(got, want)
        assert_same(given[1], wanted[1])
    assert file.run((given[0], given[1][:, :60]), given[2:]) is None


@pytest.mark.skipif(not HAS_NVRTC, reason="needs NVRTC")
def test_a_gpu_s_host_program_comes_back_from_the_tables(path, monkeypatch):
    """With tensor maps, a cleared scratch buffer and freed temporaries. The emulator runs it with no planning."""

    def function(q):
        return fw.attention(q, q, q, causal=True) @ q[0, 0, :64]

    q = normal(2, 2, 200, 64).astype(np.float16)
    fw.jit(function).plan(q).save(path, target="sm_90")
    with files.reading(path, "plan") as (entry,):
        executable = entry.builds[0].executable
    assert any(launch.code.maps and launch.code.scratch for launch in executable.launches)
    assert host_program.Free in map(type, executable.steps)
    want = call("emulator", fw.jit(function), q)
    monkeypatch.setattr("fusewright.api.specializations.build_plan", None)
    assert_same(call("emulator", fw.load(path), q), want)


def test_numbers_beyond_int64_and_special_floats(path):
    def function(x, n, zero):
        return x + (n * 3 + 2**64) % (2**64 - 59), n - 2**70, 1 / np.copysign(1, float(zero))

    x = np.arange(40, dtype=np.uint64)
    fw.jit(function).plan(x, 2**61, -0.0).save(path)
    loaded = fw.load(path)
    for got, want in zip(loaded(x, 2**62 + 1, -0.0), function(x, 2**62 + 1, -0.0), strict=True):
        np.testing.assert_array_equal(got, want)
    with pytest.raises(fw.ShapeError, match=r"identical\(numbers\[1\], -0.0\)"):
        loaded(x, 5, 0.0)


def test_equal_plans_give_equal_files(path, tmp_path):
    for place in (path, tmp_path / "again"):
        fw.jit(chained).plan(*chained_arguments(90, 3)).save(place)
    assert path.read_bytes() == (tmp_path / "again").read_bytes()
    assert zipfile.ZipFile(path).testzip() is None


def opened(path):
    """The document's text and the blobs by name. `archive.write` gives any change to them right checksums."""
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist() if name != "index"}
    return members.pop(archive.DOCUMENT), members


def test_records_out_of_bounds_are_refused(path, request):
    """A changed field may still make a valid program, which is not run. Any other is refused when it is loaded."""
    (document, blobs), random = (
        opened(DATA / "plan-2.fwplan"),
        np.random.default_rng(request.config.getoption("fuzz_seed")),
    )
    names, refused = ["programs", *(x for x in blobs if x.startswith("tables/") and not x.endswith("text"))], 0
    for _ in range(count := 10 * request.config.getoption("examples")):
        name = random.choice([name for name in names if blobs[name]])
        words = np.frombuffer(blobs[name], np.int64).copy()
        words[random.integers(len(words))] += random.choice([-(2**40), -(2**32), -9999, -1, 1, 9999, 2**32, 2**62])
        archive.write(path, document, blobs | {name: words.tobytes()})
        try:
            with files.reading(path, "plan") as (entry,):
                executables = [build.executable for build in entry.builds]
        except fw.ArgumentError as refusal:
            refused += "is damaged" in str(refusal)
        else:
            assert all(callable(executable.match) for executable in executables)
    assert refused > count // 2


def with_squares(records):
    """Forty records that would print as 2**40 terms."""
    squares = ([host.multiply.code, 1, at, at] for at in range(len(records), len(records) + 40))
    return [*records, [expressions.Op.CONSTANT, 1, 0, 0], *squares]


def with_field(position, value):
    return lambda records: [[*record[:position], value, *record[position + 1 :]] for record in records]


@pytest.mark.parametrize(
    ("table", "change", "words"),
    [
        ("expressions", lambda records: records[::-1], "refers to item"),
        ("expressions", with_field(1, 0), "wrong type"),
        ("expressions", with_squares, "too long"),
        ("expressions", lambda records: [*records, [expressions.Op.LENGTH, 0, 0, 9]], "not an input's"),
        ("expressions", lambda records: [*records, [expressions.Op.NUMBER, 0, 9, 0]], "out of order"),
        ("expressions", lambda records: [*records, [expressions.Op.CHECK, 2, 0, 1]], "no condition"),
        ("Target", with_field(2, 0), "is supported"),
        ("Buffer", with_field(0, 0), "out of order"),
        ("Buffer", with_field(2, 0), "no layout"),
        ("Buffer", with_field(5, 0), "not a size"),
        ("TensorMap", with_field(4, 0), "no layout"),
        ("Argument", with_field(1, tables.DTYPE_CODES[dt.int8]), "cannot be an argument"),
        ("KernelCode", with_field(3, 2**31 << 31), "does not fit"),
        ("KernelCode", with_field(9, 0), "no threads"),
        ("Allocate", with_field(0, 0), "wrong table"),
        ("Allocate", with_field(0, tables.NONE), "wrong table"),
        ("Weight", with_field(0, 0), "wrong number of bytes"),
    ],
)
def test_a_record_that_makes_no_sense_is_refused(table, change, words, path):
    document, blobs = opened(DATA / "plan-2.fwplan")
    name = f"tables/1/{table}"  # the GPU's
    records = np.frombuffer(blobs[name], "<i8").reshape(-1, flat_runtime.FIELDS[table]).tolist()
    archive.write(path, document, blobs | {name: np.array(change(records), "<i8").tobytes()})
    with pytest.raises(fw.ArgumentError, match=words):
        fw.load(path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: [step for step in x.steps if not isinstance(step, host_program.Allocate)], "has no memory"),
        (lambda x: [*x.steps, host_program.Allocate(x.outputs[0])], "gets memory twice"),
        (lambda x: [*x.steps, host_program.Free(x.inputs[0])], "not a temporary"),
        (lambda x: [host_program.Free(x.temporaries[0]), *x.steps], "has no memory"),
        (lambda x: [host_program.Reuse(*x.temporaries[:2]), *x.steps], "has no memory"),
    ],
)
def test_steps_that_misuse_memory_are_refused(change, words, path):
    with files.reading(DATA / "plan-2.fwplan", "plan") as (entry,):
        build = entry.builds[1]
    changed = build._replace(executable=replace(build.executable, steps=tuple(change(build.executable))))
    files.write(path, "plan", [entry._replace(builds=[changed])])
    with pytest.raises(fw.ArgumentError, match=words):
        fw.load(path)


def test_a_kernel_for_another_back_end_is_refused(path):
    with files.reading(DATA / "plan-2.fwplan", "plan") as (entry,):
        cpu, gpu = entry.builds
    files.write(path, "plan", [entry._replace(builds=[gpu._replace(target=cpu.target)])])
    with pytest.raises(fw.ArgumentError, match="another back end"):
        fw.load(path)


def attacks(marker):
    touch = f"__import__('pathlib').Path({str(marker)!r}).touch()"
    return [touch, f"x = {touch}; y", f"x\n{touch}\ny", f"'] or {touch} or ['", "symbols", "empty", "x0", "c12"]


def test_no_name_reaches_the_launcher_s_code(tmp_path):
    for name in attacks(marker := tmp_path / "ran"):
        length, number, half = ix.symbol(name), host.FloatSymbol(f"{name} "), ix.symbol(f"{name}  ")
        steps = [host.Check(host.less(number, length)), host.Define(f"{name}  ", host.floor_divide(length, 2))]
        output = Buffer(name, dt.int8, (half,), (1,))
        signature = Signature((number.name,), (host.add(number, half),))
        guards = Guards(dict.fromkeys(steps, True))
        executable = Executable(guards, signature, (), (output,), (), (host_program.Allocate(output),))
        run = executable.load(HOST)(executable.match({name: 10, number.name: 0.0}))
        assert run((), [0.5], lambda shape, *_: (shape, 0), 0) == ((5,), 5.5)
        assert run((), [10.5], None, 0) is None
    assert not marker.exists()


def test_a_file_with_code_for_a_name_is_refused(path, tmp_path):
    with files.reading(DATA / "plan-2.fwplan", "plan") as (entry,):
        build = entry.builds[0]
    for name in attacks(marker := tmp_path / "ran")[:4]:
        in_tables = build._replace(executable=build.executable.with_constants({name: 1}))
        graph = entry.details["graph"]
        inputs = (replace(graph.inputs[0], shape=(ix.symbol(name), 16)), *graph.inputs[1:])
        in_graph = entry.details | {"graph": replace(graph, inputs=inputs)}
        for changed in (entry._replace(builds=[in_tables]), entry._replace(details=in_graph)):
            files.write(path, "plan", [changed])
            with pytest.raises(fw.ArgumentError, match="is not a name"):
                fw.load(path)
    assert not marker.exists()


# Format 1


def records(item, tag):
    """The contents of each object with this tag in a JSON document."""
    if isinstance(item, dict) and tag in item:
        yield item[tag]
    elif isinstance(item, dict | list):
        for child in item.values() if isinstance(item, dict) else item:
            yield from records(child, tag)


def test_format_1_s_python_is_never_run(path, tmp_path):
    text, members = opened(DATA / "plan-1.fwplan")
    places = [
        lambda document: (next(records(document, "Argument")), "source"),
        lambda document: (next(records(document, "KernelCode")), "uses_scratch"),
        lambda document: (next(records(document, "Assumptions"))["steps"][0], 1),
    ]
    others = ["n0_0.__class__", "[n0_0][0]", "(lambda: 1)()", "'1'", "min(1, 2, key=abs)", "(y := 1)"]
    for find in places:
        for attack in [*attacks(tmp_path / "ran")[:4], *others]:
            holder, key = find(document := json.loads(text))
            holder[key] = attack
            with zipfile.ZipFile(path, "w") as file:
                for name, content in (members | {archive.DOCUMENT: json.dumps(document)}).items():
                    file.writestr(name, content)
            with pytest.raises(fw.ArgumentError, match=r"not an expression that format 1 allows|SyntaxError"):
                fw.load(path)
    assert not (tmp_path / "ran").exists()


def test_format_1_s_kernel_arguments_keep_their_values(path):
    """Python's `eval` of the kept file's text is the oracle, for the GPU's kernels too, and after saving it again."""
    document = json.loads(opened(DATA / "plan-1.fwplan")[0])
    texts = [argument["source"] for argument in records(document["table"], "Argument")]
    texts = [document["table"][text["at"]] if isinstance(text, dict) else text for text in texts]
    with files.reading(DATA / "plan-1.fwplan", "plan") as entries:
        files.write(path, "plan", entries)
    for place in (DATA / "plan-1.fwplan", path):
        with files.reading(place, "plan") as (entry,):
            executables = [build.executable for build in entry.builds]
        symbols = {name: hint for executable in executables for name, hint in executable.guards.hints.items()}
        arguments = [x for executable in executables for launch in executable.launches for x in launch.code.arguments]
        assert [host.evaluate(x.value, symbols) for x in arguments] == [eval(text, dict(symbols)) for text in texts]


def with_numbers(arrays, step, n, limit, **others):
    """tests/data/plan-1-numbers.fwplan is its plan in format 1, with each form of argument and number that that had."""
    first, second = arrays.values()
    scaled = (first - second)[n // 2 :] * (step * 0.1) + 2 ** (-n) + others["shift"]
    return scaled if float(limit) > 1 else -scaled, first.shape[0] % n, limit / n


@pytest.mark.parametrize("has_binaries", [True, False])
def test_format_1_s_numbers_and_forms(has_binaries, monkeypatch):
    if has_binaries and "x86-64-v2" not in levels.levels():
        pytest.skip("its kernels are for x86-64")
    if has_binaries:
        monkeypatch.setattr("fusewright.api.specializations.build_plan", None)
    else:
        monkeypatch.setattr(levels, "levels", lambda: ("another CPU",))
    loaded, arrays = fw.load(DATA / "plan-1-numbers.fwplan"), {"a": normal(44, 8), "b": normal(44, 8, seed=1)}
    given = arrays, np.float32(0.7), 5, 2.5
    for got, want in zip(loaded(*given, shift=3), with_numbers(*given, shift=3), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)
    with pytest.raises(fw.ShapeError, match=r"needs numbers\[2\] == 2.5"):
        loaded(*given[:3], 3.5, shift=3)
    with pytest.raises(fw.ArgumentError, match="saved as"):
        loaded(dict(reversed(arrays.items())), *given[1:], shift=3)
