"""Installs the last commit as users would, each time in a clean environment outside the checkout, and runs the demo."""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TIMED_IMPORT = "import numpy, time; start = time.perf_counter(); import fusewright; print(time.perf_counter() - start)"
WITH_EXTRAS = """
import numpy as np, torch, fusewright as fw
x = torch.randn(9, 40)
torch.testing.assert_close(torch.compile(lambda x: (x * 2).softmax(-1), backend="fusewright")(x), (x * 2).softmax(-1))
fw.jit(lambda x: fw.attention(x, x, x) @ x.mT).plan(np.ones((1, 1, 64, 64), np.float16)).save("plan", target="sm_90")
"""


def floors():
    extras = PROJECT["optional-dependencies"]
    needed = (*PROJECT["dependencies"], *extras["cuda"], *extras["torch"])
    return ["==".join(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()) for requirement in needed]


def output(*command, folder):
    return subprocess.run(command, cwd=folder, check=True, text=True, stdout=subprocess.PIPE).stdout


def try_install(source, extras):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        pip, python, fusewright = (f"{folder}/bin/{name}" for name in ("pip", "python", "fusewright"))
        pinned = [x for x in PROJECT["optional-dependencies"]["test"] if x.startswith("torch") and extras]
        # Older pips refuse "name @ git+file:///...", so the extras are asked for apart.
        output(pip, "install", "--quiet", source, f"fusewright{extras}", *pinned, folder=folder)
        assert "agree with the float64 reference" in output(fusewright, "demo", folder=folder)
        assert "C++ compiler" in output(fusewright, "doctor", folder=folder)
        if extras:
            output(python, "-c", WITH_EXTRAS, folder=folder)
        seconds = statistics.median(float(output(python, "-c", TIMED_IMPORT, folder=folder)) for _ in range(9))
        kind = "git" if source.startswith("git") else "wheel"
        print(f"{kind}{extras}: the demo ran; the import adds {seconds:.3f} s to NumPy's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--floors", action="store_true", help="only print the oldest versions that are declared")
    if parser.parse_args().floors:
        return print(*floors())
    repository = f"git+{ROOT.as_uri()}"
    with tempfile.TemporaryDirectory() as folder:
        output(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", repository, folder=folder)
        (wheel,) = Path(folder).glob("*.whl")
        for source in (wheel.as_uri(), repository):
            for extras in ("", "[cuda,torch]", "[cuda12,torch]"):
                try_install(source, extras)


if __name__ == "__main__":
    main()
