"""CPU kernels build with any compiler that links, share PyTorch's threads, and survive a fork that came first."""

import shutil
import sys

import pytest

from fusewright.backends.cpu import compiler as cpu
from tests.support import output_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")

#: `team()` checks two large kernels, one with each way to share blocks, and gives the size of their team.
TEAM = """
import os, threading, numpy as np
def team():
    import fusewright as fw
    x = np.random.default_rng(0).integers(-9, 9, (701, 300)).astype(np.float32)
    function, want = fw.jit(lambda x: (x * 3, x @ x.T)), (x * 3, np.einsum("ik,jk", x, x))
    native = lambda: len(os.listdir("/proc/self/task")) - threading.active_count()
    before = native()
    assert all(map(np.array_equal, function(x), want))
    return 1 + native() - before
"""
THREE = {"OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"}


def wrapper(folder, refused):
    """The usual compiler, which fails to link wherever its arguments match."""
    script = folder / "c++"
    script.write_text(
        f'#!/bin/sh\ncase "$* " in *" -E "*) ;; {refused}) echo "ld: cannot find the runtime" >&2; exit 1;; esac\n'
        f'exec {cpu.compiler().command[0]} "$@"\n'
    )
    script.chmod(0o700)
    return str(script)


@pytest.mark.parametrize(("refused", "size"), [('*"-fopenmp "*', "3"), ('*"-fopenmp "*|*gomp*', "1")])
def test_a_compiler_that_accepts_openmp_s_flags_but_lacks_a_runtime(refused, size, tmp_path):
    assert output_of("-c", TEAM + "print(team())", CXX=wrapper(tmp_path, refused), **THREE).strip() == size


IN_THREADS = """
import torch
def report():
    print(team())
torch.set_num_threads(2)
report()
torch.set_num_threads(5)
(other := threading.Thread(target=report)).start(), other.join()
print({line.split("/")[-1].split(".")[0].split("-")[0] for line in open("/proc/self/maps") if "omp.so" in line})
"""


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_every_thread_s_kernels_obey_set_num_threads(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    assert output_of("-c", TEAM + IN_THREADS, CXX=compiler, **THREE).splitlines() == ["2", "5", "{'libgomp'}"]


FORKS = """
import ctypes, signal, time
def in_child(is_orphan=False, first=int):
    finished, finishes = os.pipe()
    if os.fork() == 0:
        parent = os.getpid()
        if is_orphan and os.fork():
            os._exit(0)
        while is_orphan and os.getppid() == parent:
            time.sleep(0.01)
        signal.alarm(120)
        first()
        print(team(), flush=True)
        os._exit(0)
    os.close(finishes), os.read(finished, 1), os.wait()
in_child(first=lambda: ctypes.CDLL("libgomp.so.1"))
import torch
torch.set_num_threads(2)
torch.ones(1000, 1000).exp()
in_child()
in_child(is_orphan=True)
"""


def test_a_forked_child_that_is_the_first_to_import_fusewright():
    """It keeps its threads only where OpenMP was loaded after the fork."""
    assert output_of("-c", TEAM + FORKS, **THREE).split() == ["3", "1", "1"]
