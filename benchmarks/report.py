"""Runs benchmarks, keeps their results in benchmarks/results/, and regenerates the docs' tables and chart from them.

    report.py                 measures every run of this machine's GPU, or of its CPU if it has no GPU
    report.py chains sweep    measures these runs only
    report.py --from FOLDER   takes the files RUN.json that the scripts wrote with --json, perhaps on another machine
    report.py --render        measures nothing

The last two need neither a GPU nor PyTorch.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tables

HERE = Path(__file__).parent
ROOT, RESULTS = HERE.parent, HERE / "results"

#: Each run's command. The runs whose names start with "cpu-" do not see the GPU.
RUNS = {
    "chains": "chains.py --tuned",
    "sweep": "sweep.py",
    "by_hand": "by_hand.py",
    "products-kernels": "products.py kernels",
    "products-layers": "products.py layers",
    "random-products": "random_products.py",
    "products-loss": "products.py loss",
    "attention": "attention.py causal decode shapes memory",
    "flex": "attention.py flex",
    "irregular": "irregular.py",
    "few_rows": "few_rows.py",
    "decode": "decode.py",
    "graph_api": "graph_api.py",
    "models": "models.py",
    "first-steps": "models.py --first-steps",
    "models-others": "models.py --suite others",
    "models-irregular": "models.py --suite irregular",
    "loss-curve": "loss_curve.py",
    "usage": "usage.py call lengths",
    "latency": "latency.py",
    "cpu-chains": "chains.py",
    "cpu-sweep": "sweep.py --device cpu --scale 0.05 --rounds 2",
    "cpu-products-kernels": "products.py kernels",
    "cpu-attention": "attention.py",
    "cpu-irregular": "irregular.py",
    "cpu-decode": "decode_cpu.py",
    "cpu-usage": "usage.py depth cpu",
    "cpu-latency": "latency.py",
}

#: A generated table runs from the header row that starts with its name, in a comment, to its last row.
TABLE = re.compile(r"^\| <!-- (\w+) -->.*\n(?:\|.*\n)*", re.MULTILINE)


def read_results(folder: Path) -> dict[str, dict]:
    return {name: json.loads(path.read_text()) for name in RUNS if (path := folder / f"{name}.json").exists()}


def one_case_per_line(result: dict) -> str:
    """Returns the result as JSON that reads and diffs as a table does, with five significant digits."""
    result = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))
    fields = []
    for key, value in result.items():
        text = json.dumps(value)
        if isinstance(value, list):
            text = "[\n" + ",\n".join(f"  {json.dumps(case)}" for case in value) + "\n ]"
        elif isinstance(value, dict):
            text = "{\n" + ",\n".join(f'  "{name}": {json.dumps(case)}' for name, case in value.items()) + "\n }"
        fields.append(f' "{key}": {text}')
    return "{\n" + ",\n".join(fields) + "\n}\n"


def render(results: dict[str, dict]) -> dict[Path, str]:
    """Returns the text that each generated file should have."""

    def table(match: re.Match) -> str:
        head, *rows = tables.TABLES[match[1]](results)
        head[0] = f"<!-- {match[1]} --> {head[0]}"
        alignment = ["---", *["--:"] * (len(head) - 1)]
        return "".join(f"| {' | '.join(row)} |\n" for row in (head, alignment, *rows))

    pages = {path: TABLE.sub(table, path.read_text()) for path in (ROOT / "README.md", ROOT / "docs/performance.md")}
    return pages | {ROOT / "docs/speed.svg": tables.chart(results["chains"])}


def update(new: dict[str, dict]) -> None:
    """Replaces the kept results of these runs and regenerates the docs. An incomplete result changes no file."""
    kept = {name: one_case_per_line(result) for name, result in new.items()}
    try:
        pages = render(read_results(RESULTS) | {name: json.loads(text) for name, text in kept.items()})
    except KeyError as missing:
        sys.exit(f"the results lack {missing}: a part was left out or failed. Measure the whole run again.")
    for path, text in (pages | {RESULTS / f"{name}.json": text for name, text in kept.items()}).items():
        path.write_text(text)


def measure(name: str) -> dict:
    """Runs one benchmark with empty caches."""
    script, *options = RUNS[name].split()
    with tempfile.TemporaryDirectory() as folder:
        settings = {f"{tool}_CACHE_DIR": f"{folder}/{tool}" for tool in ("FUSEWRIGHT", "TORCHINDUCTOR", "TRITON")}
        if name.startswith("cpu-"):
            settings["CUDA_VISIBLE_DEVICES"] = ""
        output = Path(folder, "result.json")
        subprocess.run(
            [sys.executable, HERE / script, *options, "--json", output], check=True, env=os.environ | settings
        )
        return json.loads(output.read_text())


def main() -> None:
    listing = "runs:\n" + "\n".join(f"  {name:22}{command}" for name, command in RUNS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("runs", nargs="*", default=[], metavar="RUN")
    source.add_argument("--from", dest="saved", type=Path, metavar="FOLDER")
    source.add_argument("--render", action="store_true")
    options = parser.parse_args()
    if options.render:
        return update({})
    if options.saved:
        return update(read_results(options.saved) or parser.error(f"{options.saved} has no file named RUN.json"))
    if unknown := set(options.runs) - RUNS.keys():
        parser.error(f"there is no run called {unknown.pop()}; the runs are {', '.join(RUNS)}")
    import torch

    has_gpu = torch.cuda.is_available()
    if not has_gpu and (needy := [name for name in options.runs if not name.startswith("cpu-")]):
        parser.error(f"{needy[0]} needs a GPU; the runs whose names start with cpu- do not")
    for name in options.runs or [name for name in RUNS if name.startswith("cpu-") != has_gpu]:
        update({name: measure(name)})


if __name__ == "__main__":
    main()
