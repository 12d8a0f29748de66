"""The command line, each time in a process of its own."""

import os
import sys

import pytest

from tests.support import python

PROGRAM = """
import sys
import cudnn
import numpy as np

handle = cudnn.create_handle(device="cpu")
kind = cudnn.data_type.FLOAT
graph = cudnn.pygraph(io_data_type=kind, compute_data_type=kind, handle=handle)
x, y = np.float32([[1, -2, 3]]), np.zeros((1, 3), np.float32)
Y = graph.relu(X := graph.tensor_like(x)).set_output(True)
graph.build([cudnn.heur_mode.A])
graph.execute({X: x, Y: y}, 0)
print(__name__, cudnn.__name__, y.tolist(), sys.argv[1:])
sys.exit(7)
"""


@pytest.fixture
def device(hardware):
    return hardware


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]])
def test_run_resolves_cudnn_and_passes_everything_on(tmp_path, how):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = python("-m", "fusewright", "run", *how, "-m", "--help", "a b", cwd=tmp_path)
    assert (done.stdout, done.returncode) == (
        "__main__ fusewright.cudnn [[1.0, 0.0, 3.0]] ['-m', '--help', 'a b']\n",
        7,
    )


PARENT = """
import multiprocessing, subprocess, sys

def report():
    import cudnn, cutlass_cppgen, neighbour
    print(cudnn.__name__, cutlass_cppgen.__name__, neighbour.__name__, flush=True)

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=report)
    worker.start()
    worker.join()
    subprocess.run([sys.executable, "-c", "import parent; parent.report()"])
"""


def test_run_serves_child_processes_ahead_of_an_installed_library(tmp_path):
    (tmp_path / "parent.py").write_text(PARENT)
    (installed := tmp_path / "installed").mkdir()
    for name in ("cudnn", "cutlass_cppgen", "neighbour"):
        (installed / f"{name}.py").touch()
    path = os.pathsep.join([str(installed), *sys.path])
    done = python("-m", "fusewright", "run", "parent.py", cwd=tmp_path, PYTHONPATH=path)
    assert done.stdout == 2 * "fusewright.cudnn fusewright.cutlass neighbour\n", done.stderr


@pytest.mark.parametrize("how", [["absent.py"], ["-m", "absent.module"]])
def test_run_names_a_missing_program(how):
    done = python("-m", "fusewright", "run", *how)
    assert done.returncode == 1 and done.stderr.startswith("error: there is no") and how[-1] in done.stderr


def test_demo(device):
    done = python("-m", "fusewright", "demo", "--device", device)
    assert done.returncode == 0, done.stderr
    assert all(
        words in done.stdout for words in (f"Plan for {device}", "1 kernel", "agree with the float64", "unfused")
    )


def test_doctor(tmp_path):
    done = python("-m", "fusewright", "doctor", FUSEWRIGHT_CACHE_DIR=str(tmp_path), COLUMNS="300")
    assert all(words in done.stdout for words in ("C++ compiler", "GPU", "NVRTC", str(tmp_path), "of at most 1 GB"))


def test_importing_leaves_the_planner_for_later_and_still_shows_every_name():
    program = """
import sys, fusewright as fw
print([name for name in ("schedule", "lower", "products") if f"fusewright.{name}" in sys.modules])
print(set(fw.__all__) - set(dir(fw)), all(hasattr(fw, name) for name in fw.__all__))
"""
    assert python("-c", program).stdout == "[]\nset() True\n"


def test_importing_loads_no_extra():
    extras = "{'torch', 'jax', 'cupy', 'cuda', 'cudnn', 'typer', 'rich', 'ml_dtypes'}"
    assert python("-c", f"import sys, fusewright.cudnn; print(set(sys.modules) & {extras})").stdout == "set()\n"


@pytest.mark.gpu
def test_a_bad_index_on_the_gpu_is_a_device_assertion():
    done = python(
        "-c",
        """
import numpy as np, fusewright as fw
from tests.support import to_device, to_host
to_host(fw.take(to_device(np.ones(4), "cuda"), to_device(np.array([1, 4]), "cuda")))
""",
    )
    assert "an index is out of range" in done.stderr and "CUDA_ERROR_ASSERT" in done.stderr
