"""Measures the kernels on this machine's GPU, or else its CPU, and rewrites their tables and chart in docs/."""

import argparse
import collections
import html
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
OURS = "fusewright"
NAMES = {"inductor": "Inductor", "inductor-tuned": "max-autotune", "cudnn": "cuDNN", "liger": "Liger"}
NAMES |= {"cublaslt": "cuBLASLt", "triton": "Triton"}
#: A contender that takes this much longer than another is behind it.
BEHIND = 1.03


def table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (head, ["---", *["--:"] * (len(head) - 1)], *rows))


def us(row: dict, label: str) -> float:
    return row["results"][label]["us"]


def best_peer(row: dict) -> str:
    return min(row["results"].keys() - {OURS}, key=lambda label: us(row, label))


def first_calls(rows: list[dict]) -> str:
    ours, theirs = (median(row["results"][label]["first_call_s"] for row in rows) for label in (OURS, "inductor"))
    return f"The median first call takes {ours:.2f} s, and Inductor's {theirs:.2f} s."


def gpu_section(run: dict) -> str:
    rows, labels = run["workloads"], ["eager", "inductor", "inductor-tuned"]
    lines = []
    for row in rows:
        by_hand = ", ".join(f"{NAMES[x]} {us(row, x):.1f}" for x in ("cudnn", "liger") if x in row["results"])
        share = f"{row['floor_us'] / us(row, OURS):.0%}"
        lines.append([row["name"], f"{us(row, OURS):.1f}", share, *(f"{us(row, x):.1f}" for x in labels), by_hand])
    means = [f"{geometric_mean(row['floor_us'] / us(row, x) for row in rows):.1%}" for x in (OURS, *labels)]
    lines.append(["geometric mean, of the ceiling", "", *means, ""])
    head = ["workload", OURS, "of the ceiling", *(NAMES.get(x, x) for x in labels), "by hand"]
    return f"{run['hardware']}, in microseconds. {first_calls(rows)}\n\n{table(head, lines)}"


def cpu_section(run: dict) -> str:
    rows, labels = run["workloads"], [OURS, "eager", "inductor"]
    gains = [us(row, best_peer(row)) / us(row, OURS) for row in rows]
    lines = [
        [r["name"], *(f"{us(r, x):.0f}" for x in labels), f"{gain:.2f}"] for r, gain in zip(rows, gains, strict=True)
    ]
    lines.append(["geometric mean", "", "", "", f"{geometric_mean(gains):.2f}"])
    head = ["workload", *(NAMES.get(x, x) for x in labels), "times the better one's speed"]
    return f"{run['hardware']}, in microseconds. {first_calls(rows)}\n\n{table(head, lines)}"


def sweep_section(run: dict) -> str:
    cases, kinds = run["cases"], collections.defaultdict(list)
    if failed := [case["name"] for case in cases if "failure" in case or not case["repeats"]]:
        sys.exit(f"these failed, or gave other bits the second time: {failed}")
    for case in cases:
        kinds[re.sub(r"_of_\d+|_block\d+|_add(?=_relu)", "", case["name"].rsplit(" ", 2)[0])].append(case)

    def line(name: str, found: list[dict]) -> list[str]:
        shares, gains = [case["share"] for case in found], [case["inductor"] / case[OURS] for case in found]
        figures = (
            f"{geometric_mean(shares):.1%}",
            f"{min(shares):.0%}",
            f"{geometric_mean(gains):.2f}",
            f"{min(gains):.2f}",
        )
        return [name, str(len(found)), *figures, f"{max(case['error_ratio'] for case in found):.2f}"]

    head = [
        "pattern",
        "cases",
        "of the ceiling",
        "least",
        "times Inductor's speed",
        "least",
        "error over eager's, most",
    ]
    behind = [case["name"] for case in cases if case[OURS] > BEHIND * case["inductor"]]
    lines = [*(line(name, kinds[name]) for name in sorted(kinds)), line("all", cases)]
    verdict = f"More than 3% behind Inductor: {'; '.join(behind) or 'none'}."
    return f"{run['hardware']}. Shares and speeds are geometric means.\n\n{table(head, lines)}\n\n{verdict}"


def products_section(run: dict) -> str:
    rows, lines = run["workloads"], []
    labels = [x for x in (OURS, "eager", "inductor", "inductor-tuned") if x in rows[0]["results"]]
    for row in rows:
        by_hand = ", ".join(f"{NAMES[x]} {us(row, x):.1f}" for x in row["results"] if x not in labels)
        gain, first = us(row, best_peer(row)) / us(row, OURS), row["results"][OURS]["first_call_s"]
        lines.append([row["name"], *(f"{us(row, x):.1f}" for x in labels), by_hand, f"{gain:.2f}", f"{first:.2f}"])
    head = ["workload", *(NAMES.get(x, x) for x in labels), "by hand", "times the best one's speed", "first call, s"]
    return f"{run['hardware']}, in microseconds.\n\n{table(head, lines)}"


def choices_section(run: dict) -> str:
    rows = run["rows"]
    gains = [[row["apart"] / row[x] for x in ("chosen", "forced", "inductor")] for row in rows]
    lines = [
        [row["name"], f"{row['apart']:.1f}", "library" if row["library"] else "ours", *(f"{x:.2f}" for x in each)]
        for row, each in zip(rows, gains, strict=True)
    ]
    lines.append(["geometric mean", "", "", *(f"{geometric_mean(column):.2f}" for column in zip(*gains, strict=True))])
    head = ["layer, M x N x K", "baseline, us", "the choice", "its speed", "with library calls off", "Inductor's"]
    behind = (
        f"More than 3% behind {name}: {'; '.join(x['name'] for x in rows if x['chosen'] > BEHIND * x[peer]) or 'none'}."
        for peer, name in (("apart", "the baseline"), ("inductor", "Inductor"))
    )
    return "\n\n".join([f"{run['hardware']}. Speeds are multiples of the baseline's.", table(head, lines), *behind])


def loss_section(run: dict) -> str:
    lines = [
        [NAMES.get(x, x), f"{row['ms']:.1f}", f"{row['mb']:.1f}", f"{row['first_call_s']:.1f}"]
        for x, row in run["rows"].items()
    ]
    return f"{run['hardware']}.\n\n{table(['', 'ms', 'peak beyond the inputs, MB', 'first call, s'], lines)}"


def attention_sections(run: dict) -> dict[str, str]:
    """By the name of the part that each shows."""

    def timed(rows: list[dict], peers: dict[str, str], mean: bool = False) -> str:
        lines = []
        for row in rows:
            own = row[OURS]["us"]
            others = (f"{row[x]['us']:.1f} ({row[x]['us'] / own:.2f})" if x in row else "" for x in peers)
            lines.append(
                [row["name"], f"{own:.1f}", *others, *[f"{row.get('floor_us', 0) / own:.0%}"] * ("floor_us" in row)]
            )
        if mean:
            lines.append(
                [
                    "geometric mean",
                    "",
                    *(f"({geometric_mean(r[x]['us'] / r[OURS]['us'] for r in rows):.2f})" for x in peers),
                ]
            )
        head = ["", OURS, *peers.values(), *["our share of the ceiling"] * ("floor_us" in rows[0])]
        units = "in microseconds, with our speed as a multiple of each peer's"
        return f"{run['hardware']}, {units}.\n\n{table(head, lines)}"

    peers = {
        "causal": {"cudnn": "cuDNN", "deterministic": "deterministic cuDNN"},
        "flex": {"flex": "FlexAttention"},
        "decode": {"pytorch": "PyTorch"},
        "shapes": {"pytorch": "PyTorch"} | ({"flash": "flash"} if "causal" in run else {}),
    }
    found = {part: timed(run[part], names, part == "flex") for part, names in peers.items() if part in run}
    if rows := run.get("memory"):
        sizes = [[run["hardware"], *(f"{row['mb']:.1f} MB" for row in rows)]]
        found["memory"] = table(["tokens", *(str(row["tokens"]) for row in rows)], sizes)
    return found


def chart(run: dict) -> str:
    """A group of bars for each workload, as shares of the ceiling."""
    series = {OURS: "#0b6e4f", "the best peer": "#e0a030", "Inductor": "#9aa3ad"}
    left, scale, top, bar, pitch = 250, 460, 62, 7, 28
    bottom = top + pitch * len(run["workloads"])
    parts = [
        f'<text x="12" y="22" font-size="14">Share of the streaming ceiling: {html.escape(run["hardware"])}</text>'
    ]
    for place, (name, colour) in enumerate(series.items()):
        x = left + 130 * place
        parts.append(
            f'<rect x="{x}" y="36" width="12" height="12" fill="{colour}"/><text x="{x + 17}" y="46">{name}</text>'
        )
    for share in range(0, 101, 25):
        x = left + scale * share / 100
        parts.append(f'<path d="M{x} {top - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{share}%</text>')
    for number, row in enumerate(run["workloads"]):
        y = top + pitch * number
        parts.append(f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{html.escape(row["name"])}</text>')
        for place, (label, colour) in enumerate(zip((OURS, best_peer(row), "inductor"), series.values(), strict=True)):
            width = scale * row["floor_us"] / us(row, label)
            parts.append(f'<rect x="{left}" y="{y + bar * place}" width="{width:.1f}" height="{bar}" fill="{colour}"/>')
    size = f'width="{left + scale + 40}" height="{bottom + 26}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


SECTIONS = {"gpu": gpu_section, "sweep": sweep_section, "cpu": cpu_section}
SECTIONS |= {
    "products": products_section,
    "choices": choices_section,
    "loss": loss_section,
    "cpu-products": cpu_section,
}


def measure(folder: Path) -> None:
    """Each run starts with empty caches, and its figures are written as soon as it ends."""
    import torch

    runs = {"cpu": ["chains.py"], "cpu-products": ["products.py", "kernels"], "cpu-attention": ["attention.py"]}
    if torch.cuda.is_available():
        runs = {"gpu": ["chains.py", "--tuned"], "sweep": ["sweep.py"], "products": ["products.py", "kernels"]}
        runs |= {part: ["products.py", part] for part in ("choices", "loss")} | {"attention": ["attention.py"]}
    for name, (script, *options) in runs.items():
        caches = {f"{tool}_CACHE_DIR": str(folder / name / tool) for tool in ("FUSEWRIGHT", "TORCHINDUCTOR", "TRITON")}
        command = [sys.executable, str(HERE / script), *options, "--json", str(folder / f"{name}.json")]
        subprocess.run(command, check=True, env=os.environ | caches)
        rewrite(folder)


def rewrite(folder: Path) -> None:
    runs = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    texts = {name: SECTIONS[name](run) for name, run in runs.items() if name in SECTIONS}
    for name in runs.keys() & {"attention", "cpu-attention"}:
        texts |= {f"{name}-{part}": text for part, text in attention_sections(runs[name]).items()}
    page = (DOCS / "performance.md").read_text()
    for name, text in texts.items():
        before, start, rest = page.partition(f"<!-- {name} -->\n")
        page = f"{before}{start}{text}\n{rest[rest.index('<!-- end -->') :]}"
    (DOCS / "performance.md").write_text(page)
    if "gpu" in runs:
        (DOCS / "speed.svg").write_text(chart(runs["gpu"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--from", dest="saved", type=Path, help="a folder with the figures to use, as gpu.json and so on"
    )
    options = parser.parse_args()
    if options.saved:
        return rewrite(options.saved)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder))


if __name__ == "__main__":
    main()
