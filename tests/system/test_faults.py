"""Threads, forks, interrupts, and what is missing or runs out. Each ends in the right result or a clear error."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright import cudnn
from fusewright.backends.cpu import compiler
from fusewright.ir import limits
from fusewright.runtime.adapters import numpy as numpy_adapter
from tests.cudnn.support import new_graph
from tests.support import HAS_GPU, assert_same, call, integers, output_of, python, to_device, to_host, without

SUMS = """
import numpy as np, fusewright as fw
x = np.random.default_rng(0).integers(-9, 9, (50, 70))
want, function = x + 1, fw.jit(lambda v: (v.__iadd__(1), fw.sum(v, axis=0)))
"""


def two_kernels(x, n):
    totals = fw.sum(x * n, axis=0)
    return fw.sum(x * totals, axis=1)


def oracle(x, n):
    return (x * (x * n).sum(0)).sum(1)


def test_eight_threads_share_a_function_from_its_first_call(device):
    function, start = fw.jit(two_kernels), threading.Barrier(8)

    def work(n):
        start.wait()
        for turn in range(4 if device == "emulator" else 60):
            x = integers(60 + n + turn % 3, 600, seed=turn)
            assert_same(call(device, function, x, n), oracle(x, n))

    if device == "cuda":
        pytest.skip("the next test gives each thread a stream")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.gpu
def test_eight_threads_on_streams_of_their_own():
    def program(x, w, q):
        attended = fw.attention(q, q, q, causal=True)
        return two_kernels(x, 3), fw.astype(x[:, :64], fw.float16) @ w, attended

    function, start = fw.jit(program), threading.Barrier(8)

    def work(number):
        random = torch.Generator("cuda").manual_seed(number)
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            found = []
            for turn in range(100):
                x, w = (
                    torch.randint(-3, 4, size, device="cuda", generator=random)
                    for size in ((500 + turn % 7, 600), (64, 128))
                )
                q = torch.randn((1, 2, 256, 64), device="cuda", generator=random, dtype=torch.float16)
                torch.cuda._sleep(20_000 * number)  # what is made next is late, unless the call is on this stream
                found.append((x + 1, w, q))
                found[-1] += function(found[-1][0], w.half(), q)
            for x, w, q, sums, product, attended in found:
                assert torch.equal(sums, oracle(x, 3)) and torch.equal(
                    product.double(), x[:, :64].double() @ w.double()
                )
                want = torch.nn.functional.scaled_dot_product_attention(*[q.double()] * 3, is_causal=True)
                torch.testing.assert_close(attended.double(), want, atol=4e-3, rtol=2e-3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def in_child(work):
    """Whether the work ends well in a fork."""
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        try:
            signal.alarm(120)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def test_a_forked_child_runs_old_plans_and_compiles_new_ones():
    function, x = fw.jit(two_kernels), integers(1000, 1000)
    function(x, 2)
    narrow = x.astype(np.int32)[:, ::2]
    assert in_child(
        lambda: (assert_same(function(x, 2), oracle(x, 2)), assert_same(function(narrow, 3), oracle(narrow, 3)))
    )


@pytest.mark.parametrize("during", ["tracing", "building"])
def test_a_fork_while_another_thread_compiles(during, monkeypatch):
    parent, reached, forked, build = os.getpid(), threading.Event(), threading.Event(), compiler.build

    def pause(stage):
        if stage == during and os.getpid() == parent:
            reached.set()
            forked.wait()

    monkeypatch.setattr(compiler, "build", lambda code: pause("building") or build(code))
    function, x = fw.jit(lambda v, hook=[pause].__getitem__: hook(0)("tracing") or v * 3), integers(50, 70)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(function, x)
        reached.wait()
        is_fine = in_child(lambda: assert_same(function(x), x * 3))
        forked.set()
        assert_same(result.result(), x * 3)
    assert is_fine


def test_a_fork_while_another_thread_builds_a_cudnn_graph(monkeypatch):
    parent, reached, forked, build = os.getpid(), threading.Event(), threading.Event(), cudnn.pygraph.build

    def paused(*args):
        if os.getpid() == parent:
            reached.set()
            forked.wait()
        build(*args)

    @cudnn.jit()
    def described():
        graph = new_graph()
        x = graph.tensor([5, 8], [8, 1]).set_uid(1)
        return graph, [x, graph.relu(x).set_output(True).set_uid(2)]

    def work():
        (graph, uids), x, y = described(), np.float32(integers(5, 8)), np.full((5, 8), np.nan, np.float32)
        graph.execute(dict(zip(uids, (x, y), strict=True)), None)
        assert_same(y, np.maximum(x, 0))

    monkeypatch.setattr(cudnn.pygraph, "build", paused)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        is_fine = reached.wait(60) and in_child(work)
        forked.set()
        result.result()
    assert is_fine


@pytest.mark.gpu
def test_a_forked_child_is_told_that_it_has_no_gpu():
    function, x = fw.jit(two_kernels), to_device(integers(50, 70), "cuda")
    function(x, 2)

    def work():
        with pytest.raises(fw.ToolchainError, match="spawn"):
            function(x, 2)
        assert_same(function(integers(50, 70), 2), oracle(integers(50, 70), 2))

    assert in_child(work)
    assert_same(to_host(function(x, 2)), oracle(integers(50, 70), 2))


def test_ctrl_c_while_the_compiler_runs(tmp_path):
    """A terminal sends it to the whole group, and so to the compiler too."""
    started, slow = tmp_path / "started", tmp_path / "c++"
    slow.write_text(
        f'#!/bin/sh\ncase "$*" in *kernel.so*) [ -e {started} ] || {{ touch {started}; exec sleep 600; }};; esac\n'
        f'exec {compiler.compiler().command[0]} "$@"\n'
    )
    slow.chmod(0o700)
    program = f"""import signal; signal.signal(signal.SIGINT, signal.default_int_handler){SUMS}
try:
    function(x)
except KeyboardInterrupt:
    assert (x == want - 1).all()
    print((function(x)[1] == want.sum(0)).all(), (x == want).all())
"""
    process = subprocess.Popen(
        [sys.executable, "-c", program],
        env=os.environ | {"CXX": str(slow), "FUSEWRIGHT_CACHE_DIR": str(tmp_path)},
        start_new_session=True,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    while not started.exists() and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=300)[0] == "True True\n"


def test_an_interrupt_at_any_point_of_a_first_call_leaves_the_function_sound(request):
    x, package = integers(9, 40), os.path.dirname(fw.__file__)

    def calls_made(function, interrupt_at=None):
        count = 0

        def tracer(frame, *_):
            nonlocal count
            # A generator that is being closed would swallow it.
            count += frame.f_code.co_filename.startswith(package) and not frame.f_code.co_flags & 0x20
            if count == interrupt_at:
                raise KeyboardInterrupt

        sys.settrace(tracer)
        try:
            function(x, 2)
        finally:
            sys.settrace(None)
        return count

    total = min(calls_made(fw.jit(two_kernels)) for _ in range(3))
    random = np.random.default_rng(request.config.getoption("fuzz_seed"))
    count = request.config.getoption("examples")
    interrupts = 0
    for point in {*random.integers(1, total * 0.9, count // 2), *(total - random.integers(0, 400, count // 2))}:
        function = fw.jit(two_kernels)
        try:
            calls_made(function, point)  # what the algebra remembers can shorten a call, and a finaliser swallows it
        except KeyboardInterrupt:
            interrupts += 1
        assert_same(function(x, 2), oracle(x, 2))
    assert interrupts > count // 4


def writes_early(state, x):
    for _ in range(3):
        state += fw.sum(x, axis=0)
        x = x - fw.sum(x * state, axis=1, keepdims=True) % 5
    return x


def test_running_out_of_memory_at_any_allocation_leaves_the_arrays_alone(monkeypatch):
    allowed, empty = [0], numpy_adapter.empty

    def scarce(*args):
        if (left := allowed.pop()) == 0:
            raise MemoryError
        allowed.append(left - 1)
        return empty(*args)

    monkeypatch.setattr(numpy_adapter, "empty", scarce)
    function, x = fw.jit(writes_early), integers(300, 200)
    for count in range(99):
        allowed[:], state = [count], integers(200)
        try:
            got = function(state, x)
            break
        except MemoryError:
            assert_same(state, integers(200))
    want = integers(200)
    for _ in range(3):
        want += x.sum(0)
        x = x - (x * want).sum(1, keepdims=True) % 5
    assert count > 1
    assert_same(got, x), assert_same(state, want)


def test_a_result_larger_than_memory(hardware):
    function = fw.jit(lambda state, x: state.__iadd__(1)[:, None] * x[:, None, None] + x)
    state = torch.zeros(2**14, device=hardware)
    with pytest.raises((RuntimeError, MemoryError), match="alloc"):
        function(state, torch.ones(2**12 if hardware == "cuda" else 2**17, device=hardware))  # a TiB, or a PiB
    assert not state.any()
    assert (function(state, torch.ones(3, device=hardware)) == 2).all() and (state == 1).all()


def test_without_a_compiler_the_reference_runs_with_one_warning():
    program = SUMS + "print((function(x)[1] == want.sum(0)).all(), (fw.negative(x) == -want).all())"
    done = python("-W", "always", "-c", program, CXX="no-such-compiler")
    assert done.stdout == "True True\n" and done.stderr.count("Install g++ or clang++") == 1


def test_a_missing_extra_is_named():
    program = """
import numpy as np, fusewright as fw
from fusewright.backends.cuda import libnvrtc
from fusewright.runtime.memory import find_device
libnvrtc._candidates = lambda major: ()
plan = fw.jit(fw.exp).plan(np.ones(3))
for work in (lambda: fw.torch, lambda: find_device("cuda"), lambda: plan.save("never written", target="sm_90")):
    try:
        work()
    except (fw.ToolchainError, ImportError) as error:
        print(str(error).partition("pip install ")[2])
"""
    lines = output_of("-c", without("torch", "cuda") + program, FUSEWRIGHT_NVRTC="").splitlines()
    assert [line.split(">")[0] for line in lines] == ['"torch', '"cuda-bindings', '"cuda-bindings']


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_missing_driver_is_named():
    done = python("-m", "fusewright", "demo", "--device", "cuda")
    assert done.returncode == 1 and done.stderr.startswith("error: ") and "Install NVIDIA's driver" in done.stderr


LEAKS = """
import ctypes, gc, os, sys, numpy as np, fusewright as fw
class Heap(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]
(heap := ctypes.CDLL(None).mallinfo2).restype = Heap
on_gpu = sys.argv[1] == "cuda"
if on_gpu:
    import torch
def in_use():
    gc.collect()
    sizes = heap().sizes
    with open("/proc/self/maps") as maps:
        host = [sizes[4] + sizes[7], sys.getallocatedblocks(), len(maps.readlines())]  # the bytes mapped and allocated
    return np.array([*host, len(os.listdir("/proc/self/fd")), torch.cuda.memory_allocated() if on_gpu else 0])
function = fw.jit(lambda x, n: fw.sum(x * fw.sum(x * n, axis=0), axis=1))
whole = np.random.default_rng(0).integers(-9, 9, (4000, 8))
given = torch.tensor(whole, device="cuda") if on_gpu else whole
def shapes(first):
    for rows in range(first, first + 1030):
        x = whole[:rows]
        assert function(given[:rows], rows).tolist() == (x * (x * rows).sum(0)).sum(1).tolist()
def calls(count):
    for number in range(count):
        function(given[:1000], number)
shapes(1000), calls(1000), shapes(2050)  # which fills every table
before = in_use()
calls(100_000), shapes(1000)
print(*in_use() - before)
"""


def test_100000_calls_and_1000_shapes_leak_nothing(hardware):
    allocated, objects, mappings, files, on_device = map(int, output_of("-c", LEAKS, hardware).split())
    # One object for each shape would be a thousand, and a word for each call 800 kB.
    assert allocated < 100_000 and objects < 500 and mappings < 20 and files == on_device == 0


def test_a_dropped_function_frees_its_plans():
    def count():
        gc.collect()
        return sum(type(x) is fw.Plan for x in gc.get_objects())

    before, x = count(), integers(9, 40)
    for _ in range(5):
        assert_same(fw.jit(two_kernels)(x, 2), oracle(x, 2))
    assert count() <= before


CAPPED = """
import resource, zipfile, numpy as np, fusewright as fw
from fusewright.ir import limits
with open("/proc/self/statm") as sizes:
    most = int(sizes.read().split()[0]) * 4096 + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (most, most))
def endless(x):
    while True:
        x = -x
with zipfile.ZipFile("bomb", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bomb:
    with bomb.open("document.json", "w") as text:
        for _ in range(257):
            text.write(bytes(2**20))
with open("large", "wb") as large:
    large.truncate(limits.MOST_FILE_BYTES + 1)
nested = []
nested.append(nested)
x = np.ones(3)
for work in (
    lambda: fw.jit(endless)(x),
    lambda: fw.exp(np.ones((1,) * 33)),
    lambda: fw.reshape(x, (1,) * 5000 + (3,)),
    lambda: fw.Fusion().input([None] * 10**6, fw.float32),
    lambda: fw.jit(len)(nested),
    lambda: fw.load("bomb"),
    lambda: fw.load("large"),
):
    try:
        work()
    except fw.FusewrightError as error:
        print(error)
"""


def test_the_limits_refuse_under_a_memory_cap(tmp_path):
    lines = output_of("-c", CAPPED, cwd=tmp_path).splitlines()
    words = [
        f"more than {limits.MOST_OPS} ops",
        "33 axes",
        "5001 axes",
        "1000000 axes",
        "holds itself",
        "of code",
        "of data",
    ]
    assert all(word in line for word, line in zip(words, lines, strict=True)), lines


def test_the_greatest_rank_works(device):
    x = integers(*[2, 1, 1, 1] * (limits.MOST_AXES // 4))
    assert_same(call(device, lambda v: fw.sum(v.mT * 2, axis=(0, 8)), x), (x.swapaxes(-1, -2) * 2).sum((0, 8)))
