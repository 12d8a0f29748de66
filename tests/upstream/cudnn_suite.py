"""Runs the tests and the notebooks of a checkout of NVIDIA/cudnn-frontend on a GPU, and compares two such runs.

    python tests/upstream/cudnn_suite.py run CHECKOUT ours.jsonl
    python tests/upstream/cudnn_suite.py run CHECKOUT real.jsonl --real
    python tests/upstream/cudnn_suite.py compare ours.jsonl real.jsonl

The same file is the pytest plugin that takes the sample.
"""

import argparse
import collections
import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

WHOLE = [
    "batchnorm", "layernorm", "rmsnorm", "instancenorm", "conv_bias", "conv_fprop", "conv_genstats", "conv_reduction",
    "wgrads", "matmul_bias_relu", "silu_and_mul", "apply_rope", "slice", "moe_grouped_matmul", "moe_grouped_matmul_op",
    "kernel_cache", "deviceless_aot_compilation", "flexible_sdpa", "flexible_sdpa_bprop", "sdpa_thd",
    "sdpa_chunked_prefill", "sdpa_with_caching",
]  # fmt: skip
SAMPLED = ["conv_fuzzer", "matmul_fuzzer", "mhas", "mhas_v2"]
SAMPLE, SEED = 300, 0


def pytest_collection_modifyitems(items):
    by_file = collections.defaultdict(list)
    for item in items:
        by_file[item.path.stem.removeprefix("test_")].append(item)
    items[:] = [
        item
        for name, found in by_file.items()
        for item in (random.Random(SEED).sample(found, SAMPLE) if name in SAMPLED else found)
    ]
    random.Random(SEED).shuffle(items)  # so that the workers finish together
    if only := os.environ.get("CUDNN_SUITE_ONLY"):
        wanted = set(json.loads(Path(only).read_text()))
        items[:] = [item for item in items if item.nodeid in wanted]


@pytest.fixture(autouse=True)
def _seeded(request):
    """Some tests draw their sizes from the global generator."""
    random.seed(request.node.nodeid)
    yield
    sys.modules["torch"].cuda.empty_cache()  # the workers share one GPU


def record(log, name, outcome, text, seconds=0.0):
    with open(log, "a") as file:
        print(json.dumps([name, outcome, text[-1500:], seconds]), file=file)


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        record(os.environ["CUDNN_SUITE_LOG"], report.nodeid, report.outcome, report.longreprtext, report.duration)


def run_tests(python, checkout, workers, log):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).resolve().parent)]))
    command = [*python, "-m", "pytest", "-p", Path(__file__).stem, "-m", "", "-q", "--tb=short", "-n", str(workers)]
    command += ["-p", "no:cacheprovider", *(f"test_{name}.py" for name in WHOLE + SAMPLED)]
    environment = os.environ | {"PYTHONPATH": path, "CUDNN_SUITE_LOG": str(log.resolve()), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=checkout / "test/python", env=environment, capture_output=True, text=True)
    print((done.stdout + done.stderr)[-300:])


def run_notebook(python, path, log):
    cells = json.loads(path.read_text())["cells"]
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(*("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), sep="\n", file=script)
        script.flush()
        done = subprocess.run([*python, script.name], capture_output=True, text=True)
    record(log, f"notebooks::{path.stem}", "failed" if done.returncode else "passed", done.stderr)


def run(arguments):
    python = [sys.executable, *([] if arguments.real else ["-m", "fusewright", "run"])]
    arguments.results.write_text("")
    with ThreadPoolExecutor(4) as pool:
        for path in [] if arguments.no_notebooks else sorted(arguments.checkout.glob("samples/python/*.ipynb")):
            pool.submit(run_notebook, python, path, arguments.results)
        run_tests(python, arguments.checkout, arguments.workers, arguments.results)


def outcomes(path):
    return {name: outcome for name, outcome, *_ in map(json.loads, path.read_text().splitlines())}


def compare(arguments):
    ours, real = outcomes(arguments.ours), outcomes(arguments.real)
    counts = collections.defaultdict(collections.Counter)
    for name in sorted(ours.keys() | real.keys()):
        mine, theirs = (results.get(name, "missing") for results in (ours, real))
        file = name.partition("::")[0].removeprefix("test_").removesuffix(".py")
        found = {"cases": 1, "cuDNN passes": theirs == "passed", "we pass of those": mine == theirs == "passed"}
        counts["other files" if file in WHOLE else file].update(
            found | {"we pass in all": mine == "passed", "we fail": mine == "failed"}
        )
        if mine == "failed" or mine != theirs == "passed":
            print(f"{name}: {mine} here, {theirs} on cuDNN")
    columns = list(next(iter(counts.values())))
    print("\n| |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for file, row in counts.items():
        print("|", file, "|", " | ".join(str(int(row[column])) for column in columns), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    running, comparing = commands.add_parser("run"), commands.add_parser("compare")
    running.add_argument("checkout", type=Path)
    running.add_argument("results", type=Path)
    running.add_argument("--real", action="store_true", help="use the installed cudnn package")
    running.add_argument("--workers", type=int, default=14)
    running.add_argument("--no-notebooks", action="store_true")
    running.set_defaults(command=run)
    comparing.add_argument("ours", type=Path)
    comparing.add_argument("real", type=Path)
    comparing.set_defaults(command=compare)
    given = parser.parse_args()
    given.command(given)
