import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fusewright as fw
from fusewright.ops.trace import operation

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run_and_check_their_results(name, tmp_path):
    """A page's examples are one program."""
    assert all(re.search(r"\bassert\b|\bcheck\(", block) for block in EXAMPLES[name])
    (tmp_path / "example.py").write_text("\n".join(EXAMPLES[name]))
    runpy.run_path(str(tmp_path / "example.py"))


def test_the_api_page_lists_every_op():
    wrapper = operation(print).__code__
    ops = {name for name in fw.__all__ if getattr(getattr(fw, name), "__code__", None) is wrapper}
    assert len(ops) > 100 and ops <= set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))


def test_the_benchmarks_that_the_report_runs_import():
    code = "import report; [__import__(command.split('.')[0]) for command in report.RUNS.values()]"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "benchmarks", check=True)


GENERATED = ("README.md", "docs/performance.md", "docs/speed.svg")


@pytest.fixture
def checkout(tmp_path):
    """A copy of the files that the report reads and writes."""
    for folder in ("benchmarks", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def report(checkout, *options):
    """Runs the report without site-packages, so without PyTorch."""
    command = [sys.executable, "-S", checkout / "benchmarks/report.py", *options]
    return subprocess.run(command, capture_output=True, text=True)


def report_from(checkout, run, result):
    (checkout / f"{run}.json").write_text(json.dumps(result))
    return report(checkout, "--from", checkout)


def test_the_tables_and_the_chart_are_what_the_kept_results_render(checkout):
    for page in GENERATED[:2]:
        emptied, tables = re.subn(r"(?m)^(\| <!-- \w+ -->).*\n(\|.*\n)*", r"\1\n", (ROOT / page).read_text())
        assert tables
        (checkout / page).write_text(emptied)
    (checkout / "docs/speed.svg").unlink()
    assert report(checkout, "--render").stderr == ""
    for page in GENERATED:
        assert (checkout / page).read_text() == (ROOT / page).read_text(), "run benchmarks/report.py --render"


def timed(**microseconds):
    return {label.replace("_", "-"): {"us": us, "first_call_s": us / 100} for label, us in microseconds.items()}


def drawn(name, ours, inductor, share):
    return {"name": name, "fusewright": ours, "inductor": inductor, "share": share, "error_ratio": 1.0, "repeats": True}


@pytest.mark.parametrize(
    ("run", "result", "row"),
    [
        (
            "chains",
            {
                "workloads": [
                    {
                        "name": "w",
                        "floor_us": 8,
                        "results": timed(fusewright=10, eager=40, inductor=20, inductor_tuned=16),
                    }
                ]
            },
            "| mean share of the ceiling |  | 80.0% | 20.0% | 40.0% | 50.0% | best of all peers: 50.0% |",
        ),
        (
            "sweep",
            {"cases": [drawn("softmax float16 8x8", 10, 10, 0.4), drawn("log_softmax float32 9x9", 10, 40, 0.9)]},
            "| softmax and cross-entropy | 2 | 60% | 40% | 2.00 | 1.00 | 1.00 |",
        ),
        (
            "products-layers",
            {"rows": [{"name": "layer", "apart": 12, "fusewright": 6, "inductor": 4}]},
            "| 1 layers | 2.00 | 3.00 | layer |",
        ),
    ],
)
def test_a_new_result_replaces_only_its_own_table(checkout, run, result, row):
    assert report_from(checkout, run, result | {"hardware": "a new card"}).stderr == ""
    old, new = ((root / "docs/performance.md").read_text().split("\n\n") for root in (ROOT, checkout))
    (table,) = set(new) - set(old)
    assert f"`{run}` on a new card" in table and row in table.splitlines()
    assert json.loads((checkout / f"benchmarks/results/{run}.json").read_text())["hardware"] == "a new card"


def test_an_incomplete_result_changes_no_file(checkout):
    refusal = report_from(checkout, "attention", {"hardware": "a new card", "causal": []})
    assert refusal.returncode and "the results lack 'decode'" in refusal.stderr
    for name in (*GENERATED, "benchmarks/results/attention.json"):
        assert (checkout / name).read_text() == (ROOT / name).read_text()


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(r"`([a-z_]+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    folders = ROOT / "src/fusewright", ROOT / "src/fusewright/torch", ROOT
    assert len(paths) > 50 and not [path for path in paths if not any((x / path).exists() for x in folders)]
