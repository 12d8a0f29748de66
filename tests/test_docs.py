import re
import runpy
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


def test_the_benchmarks_that_the_docs_name_exist_and_import():
    named = set(re.findall(r"benchmarks/(\w+)\.py", (ROOT / "docs/performance.md").read_text()))
    assert len(named) > 3
    subprocess.run([sys.executable, "-c", f"import report, {', '.join(named)}"], cwd=ROOT / "benchmarks", check=True)
