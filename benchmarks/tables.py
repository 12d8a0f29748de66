"""Turns benchmark results into the docs' tables and chart. A table is a list of rows, of which the first is its header.

A result is what a script writes with --json. Some kept results have no raw figure behind a ratio or a median, and hold
that directly, as `share`, `speedups`, `summaries` or `median_first_call_s`.
"""

import html
import json
import re
import sys
from collections.abc import Iterable
from statistics import geometric_mean, median

Table = list[list[str]]

OURS = "fusewright"
NAMES = {
    "inductor": "Inductor",
    "inductor-tuned": "max-autotune",
    "cudnn": "cuDNN",
    "deterministic": "deterministic cuDNN",
    "cublaslt": "cuBLASLt",
    "liger": "Liger",
    "triton": "Triton",
}
#: The groups in which the random shapes are reported. A case belongs to the first whose pattern its name contains.
FAMILIES = {
    "batch, group and instance norms": "(batch|group|instance)_norm",
    "layer and RMS norms": "_norm",
    "softmax and cross-entropy": "softmax|cross_entropy",
    "sums, means and maxima": "sum|mean|max",
    "pointwise ops and transposes": "",
}
#: Likewise for the shapes of attention.
ATTENTION_GROUPS = {
    "decoding": r"x1/\d+x\d+ ",
    "float32": "float32",
    "with a bias": "bias",
    "with dropout": "dropout",
    "16-bit, head size 128 or 256": "x(128|256) ",
    "16-bit, head size up to 64": "",
}


def grouped(rows: list[dict], patterns: dict[str, str]) -> dict[str, list[dict]]:
    groups = {name: [] for name in patterns}
    for row in rows:
        groups[next(name for name, pattern in patterns.items() if re.search(pattern, row["name"]))].append(row)
    return {name: group for name, group in groups.items() if group}


def spread(ratios: Iterable[float]) -> str:
    """Formats the geometric mean, with the range if there are several."""
    ratios = list(ratios)
    if len(ratios) <= 1:
        return "".join(f"{ratio:.2f}" for ratio in ratios)
    return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def optional(row: dict, key: str, form: str) -> str:
    return format(row[key], form) if key in row else ""


def title(name: str, run: dict) -> str:
    return f"`{name}` on {run['hardware']}"


def us(row: dict, label: str) -> float:
    return row.get("results", row)[label]["us"]


def speedup(row: dict, peer: str) -> float:
    return us(row, peer) / us(row, OURS)


def best_peer(row: dict) -> str:
    return min((label for label in row["results"] if label != OURS), key=lambda label: us(row, label))


def over_best_peer(run: dict) -> list[float]:
    return [speedup(row, best_peer(row)) for row in run["workloads"]]


def share(row: dict, label: str) -> float:
    """Returns a contender's share of the bandwidth ceiling."""
    return (row.get("floor_us") or row["share"] * us(row, OURS)) / us(row, label)


def hand_written(row: dict) -> str:
    labels = [label for label in ("cudnn", "cublaslt", "liger", "triton") if label in row["results"]]
    return ", ".join(f"{NAMES[label]} {us(row, label):.1f}" for label in labels)


def first_call_s(run: dict, label: str) -> float:
    if "median_first_call_s" in run:
        return run["median_first_call_s"][label]
    return median(row["results"][label]["first_call_s"] for row in run["workloads"])


def chains(results: dict) -> Table:
    run, peers = results["chains"], ("eager", "inductor", "inductor-tuned")
    rows = run["workloads"]
    head = [title("chains", run), "fusewright, µs", "of the ceiling", *(NAMES.get(x, x) for x in peers), "hand-written"]
    lines = []
    for row in rows:
        times = [f"{us(row, label):.1f}" for label in peers]
        lines.append([row["name"], f"{us(row, OURS):.1f}", f"{share(row, OURS):.0%}", *times, hand_written(row)])
    means = [f"{geometric_mean(share(row, label) for row in rows):.1%}" for label in (OURS, *peers)]
    best = geometric_mean(share(row, best_peer(row)) for row in rows)
    lines.append(["mean share of the ceiling", "", *means, f"best of all peers: {best:.1%}"])
    ours, theirs = (f"{first_call_s(run, label):.2f} s" for label in (OURS, "inductor"))
    return [head, *lines, ["median first call", ours, "", "", theirs, "", ""]]


def sweep_summaries(run: dict) -> list[dict]:
    """Returns the random shapes in the form that `merged` takes and gives."""
    if "summaries" in run:
        return run["summaries"]
    if failed := [case["name"] for case in run["cases"] if "failure" in case or not case["repeats"]]:
        sys.exit(f"these cases failed, or gave different bits on a second run: {failed}")
    return [
        {"name": case["name"], "cases": 1, "error_ratio": case["error_ratio"]}
        | dict.fromkeys(("share", "least_share"), case["share"])
        | dict.fromkeys(("speedup", "least_speedup", "greatest_speedup"), case["inductor"] / case[OURS])
        for case in run["cases"]
    ]


def merged(summaries: list[dict]) -> dict:
    """Combines summaries of random shapes into one, which has the figures that all of them have."""
    rules = {"share": geometric_mean, "speedup": geometric_mean, "least_share": min, "least_speedup": min}
    rules |= {"greatest_speedup": max, "error_ratio": max}
    cases = [summary for summary in summaries for _ in range(summary["cases"])]
    figures = {key: rule(case[key] for case in cases) for key, rule in rules.items() if key in cases[0]}
    return figures | {"cases": len(cases)}


def sweep(results: dict) -> Table:
    run = results["sweep"]
    summaries = sweep_summaries(run)
    forms = {"cases": "d", "share": ".0%", "least_share": ".0%", "speedup": ".2f", "least_speedup": ".2f"}
    forms |= {"error_ratio": ".2f"}
    lines = [[title("sweep", run), "cases", "of the ceiling", "worst", "speedup over Inductor", "worst", "error ratio"]]
    for name, group in (grouped(summaries, FAMILIES) | {"all": summaries}).items():
        total = merged(group)
        lines.append([name, *(format(total[key], form) for key, form in forms.items())])
    return lines


def by_hand(results: dict) -> Table:
    run = results["by_hand"]
    head = [title("by_hand", run), *(NAMES.get(name, name).replace("_", " ") for name in run["rows"])]
    return [head, ["µs (of the ceiling)", *(f"{row['us']:.1f} ({row['share']:.0%})" for row in run["rows"].values())]]


def matmuls(results: dict) -> Table:
    run = results["products-kernels"]
    head = ["fusewright, µs", "eager", "Inductor", "hand-written", "speedup over the best", "first call, s"]
    lines = [[title("products-kernels", run), *head]]
    for row, ratio in zip(run["workloads"], over_best_peer(run), strict=True):
        times = [f"{us(row, label):.1f}" for label in (OURS, "eager", "inductor")]
        first_call = row["results"][OURS]["first_call_s"]
        lines.append([row["name"], *times, hand_written(row), f"{ratio:.2f}", f"{first_call:.2f}"])
    return lines


def layers(results: dict) -> Table:
    def over_baseline(row: dict, label: str) -> float:
        return row["speedups"][label] if "speedups" in row else row["apart"] / row[label]

    run = results["products-layers"]
    rows, head = run["rows"], [title("products-layers", run), "speedup", "Inductor's", "over 3% behind Inductor"]
    cells = [spread(over_baseline(row, label) for row in rows) for label in (OURS, "inductor")]
    behind = [row["name"] for row in rows if over_baseline(row, "inductor") > 1.03 * over_baseline(row, OURS)]
    return [head, [f"{len(rows)} layers", *cells, "; ".join(behind) or "none"]]


def random_products(results: dict) -> Table:
    run, kinds = results["random-products"], ("forward", "data gradient", "weight gradient")
    groups = grouped(run["rows"], {f"{op}, {kind}": f"^{op} {kind}" for op in ("matmul", "conv") for kind in kinds})
    lines = [[title("random-products", run), "cases", "speedup over cuBLAS or cuDNN", "cases under 0.9"]]
    for name, rows in (groups | {"all": run["rows"]}).items():
        ratios = [row["library"] / row[OURS] for row in rows]
        lines.append([name, str(len(rows)), spread(ratios), str(sum(ratio < 0.9 for ratio in ratios))])
    return lines


def loss(results: dict) -> Table:
    run = results["products-loss"]
    cells = [f"{row['ms']:.1f} ms, {row['mb']:.0f} MB, {row['first_call_s']:.1f} s" for row in run["rows"].values()]
    head = [title("products-loss", run), *(NAMES.get(label, label) for label in run["rows"])]
    return [head, ["time, peak memory beyond the inputs, first call", *cells]]


def attention(results: dict) -> Table:
    run = results["attention"]
    lines = [[title("attention", run), "fusewright, µs", "peers, µs (our speedup)"]]
    for row in run["causal"]:
        peers = [f"{NAMES[x]} {us(row, x):.1f} ({speedup(row, x):.2f})" for x in NAMES if x in row]
        lines.append([row["name"], f"{us(row, OURS):.1f}", ", ".join(peers)])
    return lines


def flex_attention(results: dict) -> Table:
    run = results["flex"]
    lines = [[title("flex", run), "Inductor, µs", "`torch.compile`, µs (speedup)", "`fw.attention`, µs (speedup)"]]
    for row in run["flex"]:
        ours = [f"{us(row, x):.1f} ({us(row, 'flex') / us(row, x):.2f})" for x in ("compiled", OURS)]
        name = f"{row['name']}, {'forward and backward' if row['trained'] else 'forward'}"
        lines.append([name, f"{us(row, 'flex'):.1f}", *ours])
    return lines


def attention_speedups(rows: list[dict], peer: str, is_training: bool) -> list[float]:
    return [speedup(row, peer) for row in rows if peer in row and row["name"].endswith("trained") == is_training]


def attention_shapes(results: dict) -> Table:
    run = results["attention"]
    lines = [[title("attention", run), "forward, over SDPA", "training", "forward, over its flash kernel", "training"]]
    columns = [(peer, is_training) for peer in ("pytorch", "flash") for is_training in (False, True)]
    groups = {"paged decoding": run["decode"]} | grouped(run["shapes"], ATTENTION_GROUPS)
    for name, rows in reversed(groups.items()):
        lines.append([name, *(spread(attention_speedups(rows, *column)) for column in columns)])
    return lines


def attention_memory(results: dict) -> Table:
    lines = [["peak memory of a training step, MB", *(f"{x['tokens']} tokens" for x in results["attention"]["memory"])]]
    for name, heads in (("attention", "16 heads"), ("cpu-attention", "1 head")):
        run = results[name]
        lines.append([f"{title(name, run)}; {heads}", *(f"{row['mb']:.1f}" for row in run["memory"])])
    return lines


def irregular(results: dict) -> Table:
    run = results["irregular"]
    lines = [
        [title("irregular", run), "fusewright, µs", "of the ceiling", "eager", "Inductor", "speedup over the best"]
    ]
    for row, ratio in zip(run["workloads"], over_best_peer(run), strict=True):
        ours, *peers = (f"{us(row, label):.1f}" for label in (OURS, "eager", "inductor"))
        lines.append([row["name"], ours, f"{share(row, OURS):.0%}", *peers, f"{ratio:.2f}"])
    return lines


def few_rows(results: dict) -> Table:
    run, peers = results["few_rows"], ("eager", "inductor", "tinygemm")
    lines = [[title("few_rows", run), "fusewright, µs", "of the ceiling", "eager", "Inductor", "tinygemm"]]
    for row in run["workloads"]:
        others = (optional(row["results"].get(label, {}), "us", ".1f") for label in peers)
        lines.append([row["name"], f"{us(row, OURS):.1f}", f"{share(row, OURS):.0%}", *others])
    return lines


def decode(results: dict) -> Table:
    """A contender that failed, or replayed no graph, leaves its cells empty."""
    run = results["decode"]
    head = ["fusewright, ms a token", "Inductor", "speedup", "fusewright's replay", "Inductor's", "speedup"]
    lines = [[title("decode", next(iter(run.values()))[OURS]), *head]]
    for case, model in run.items():
        cells = ["{}, {}, batch {}".format(*case.split())]
        for key in ("ms", "replay_ms"):
            ours, theirs = (model.get(label, {}).get(key) for label in (OURS, "inductor"))
            cells += (f"{x:.2f}" if x else "" for x in (ours, theirs, ours and theirs and theirs / ours))
        lines.append(cells)
    return lines


def cpu_decode(results: dict) -> Table:
    run = results["cpu-decode"]
    contenders = list(next(iter(run["formats"].values())))
    rows = ([name, *(optional(row, label, ".1f") for label in contenders)] for name, row in run["formats"].items())
    return [[f"{title('cpu-decode', run)}; tokens a second", *contenders], *rows]


def over_cudnn(run: dict, pattern: str) -> list[float]:
    return [row["cudnn"] / row[OURS] for row in run["norms"] if re.match(pattern, row["name"])]


def cudnn_norms(results: dict) -> Table:
    run, norms = results["graph_api"], ("layernorm", "rmsnorm", "adalayernorm", "instancenorm", "batchnorm")
    lines = [[title("graph_api", run), *norms]]
    for name, pattern in (("forward", "{} forward"), ("backward", "{} backward"), ("mul, norm, GELU", "mul, {},")):
        lines.append([f"speedup, {name}", *(spread(over_cudnn(run, pattern.format(norm))) for norm in norms)])
    return lines


def cudnn_host(results: dict) -> Table:
    run = results["graph_api"]
    execute = {row["name"]: f"{row[OURS]:.1f} ({row['cudnn']:.1f})" for row in run["execute"]}
    head = ["`execute`, µs", "with new arrays", "build for a new batch size, ms", "slowest build"]
    lines = [["host time, with cuDNN's in brackets", *head]]
    for row in run["rebuild"]:
        calls = [execute[f"{row['name']}, {arrays} arrays"] for arrays in ("the same", "new")]
        builds = [
            "{} ({})".format(*(optional(row[label], key, ".1f") or "refused" for label in (OURS, "cudnn")))
            for key in ("median", "slowest")
        ]
        lines.append([row["name"], *calls, *builds])
    return lines


def model_speedup(model: dict, key: str = "ms") -> float:
    return model["inductor"][key] / model[OURS][key]


def figures(model: dict, key: str, form: str, *labels: str) -> str:
    return " / ".join(format(model[label][key], form) for label in labels if label in model)


def models(results: dict) -> Table:
    lines, timed = [], (OURS, "inductor", "eager")
    for run_name in ("models", "models-others", "models-irregular"):
        run = results[run_name]
        lines.append([title(run_name, next(iter(run.values()))[OURS]), *[""] * 5])
        for name, model in run.items():
            step = [figures(model, "ms", ".1f", *timed), f"{model_speedup(model):.2f}"]
            work = (optional(model[OURS], key, ".1f") for key in ("kernels_ms", "library_ms"))
            lines.append([name, *step, figures(model, "peak_gb", ".2f", *timed), *work])
    lines[0][1:4] = "step, ms: ours / Inductor / eager", "speedup over Inductor", "peak memory, GB"
    lines[0][4:] = "our step's kernels, ms", "cuBLAS's and cuDNN's among them"
    return lines


def first_steps(results: dict) -> Table:
    run, pairs = results["first-steps"], ((OURS, "inductor"), ("warm", "inductor-warm"))
    head = [title("first-steps", next(iter(run.values()))[OURS]), "cold, s: ours / Inductor", "warm, s"]
    return [head, *([name, *(figures(x, "first_step_s", ".1f", *pair) for pair in pairs)] for name, x in run.items())]


def loss_curve(results: dict) -> Table:
    run = results["loss-curve"]
    head = ["first loss", f"mean of the last 20 of {run['steps']}", "greatest gap from eager's"]
    rows = ([name, *(f"{figure:.3f}" for figure in row.values())] for name, row in run["rows"].items())
    return [[title("loss-curve", run), *head], *rows]


def usage(results: dict) -> Table:
    run = results["usage"]
    head = ["host time of a small call, µs", "50 lengths, s", "the first of them"]
    lines = [[title("usage", run["call"]["both"]), *head, "median extra time for a new length"]]
    for label in (OURS, "inductor"):
        call, lengths = run["call"]["both"], run["lengths"][label]
        times = [f"{x:.1f}" for x in (call[f"{label}_us"], lengths["fifty_s"], lengths["first_s"])]
        lines.append([NAMES.get(label, label), *times, optional(lengths, "unseen_median_extra", ".1%")])
    return lines


def cpu(results: dict) -> Table:
    lines = [["run", "workloads", "baseline", "speedup", "median first call, s: ours / Inductor"]]
    for name, workloads in (("cpu-chains", "memory-bound kernels"), ("cpu-products-kernels", "linear + GELU")):
        run = results[name]
        first = " / ".join(f"{first_call_s(run, label):.2f}" for label in (OURS, "inductor"))
        lines.append(
            [title(name, run), workloads, "the faster of eager and Inductor", spread(over_best_peer(run)), first]
        )
    run = results["cpu-sweep"]
    total = merged(sweep_summaries(run))
    workloads = "{cases} random shapes, error ratio {error_ratio:.2f}".format(**total)
    ratios = "{speedup:.2f} ({least_speedup:.2f} to {greatest_speedup:.2f})".format(**total)
    lines.append([title("cpu-sweep", run), workloads, "Inductor", ratios, ""])
    run = results["cpu-attention"]
    ratios = "; ".join(spread(attention_speedups(run["shapes"], "pytorch", x)) for x in (False, True))
    lines.append([title("cpu-attention", run), "attention: forward; training", "SDPA", ratios, ""])
    run = results["cpu-irregular"]
    ratios = spread(speedup(row, "eager") for row in run["workloads"])
    lines.append([title("cpu-irregular", run), "scans, sorts, scatters and experts", "eager", ratios, ""])
    run = results["cpu-usage"]["cpu"]["both"]
    ratios = spread(value for key, value in run.items() if key.endswith(" speed"))
    return [*lines, [title("cpu-usage", run), "distilgpt2 and BERT inference, float32", "Inductor", ratios, ""]]


def latency(results: dict) -> Table:
    lines = [
        ["run", "first call, ms", "new row count, ms", "warm call, µs", "eager's two ops, µs", "retraced call, ms"]
    ]
    for name in ("latency", "cpu-latency"):
        run = results[name]
        first, warm = run["ms"], run["warm_us"]
        times = [f"{x:.1f}" for x in (first["new row count"], warm[OURS], warm["eager"])]
        retraced = f"{warm['retraced'] / 1e3:.1f}" if "retraced" in warm else ""
        lines.append([title(name, run), f"{first['first call']:.0f}", *times, retraced])
    return lines


def planning(results: dict) -> Table:
    run = results["cpu-usage"]["depth"][OURS]
    head = [title("cpu-usage", run), "`torch.compile`, 4 layers", "40 layers", "`fw.jit`, 10 layers", "100 layers"]
    return [head, ["planning time, s", *(f"{run[key]:.1f}" for key in ("torch 4", "torch 40", "jit 10", "jit 100"))]]


def headlines(results: dict) -> Table:
    """Returns the README's table."""
    kernels, matmul_run, norms = (results[name] for name in ("chains", "products-kernels", "graph_api"))
    causal, flex = results["attention"]["causal"], results["flex"]["flex"]
    forward = [speedup(row, "cudnn") for row in causal if row["name"].startswith("forward")]
    backward = [speedup(row, "deterministic") for row in causal if row["name"].startswith("backward")]
    steps, others = ([model_speedup(x) for x in results[name].values()] for name in ("models", "models-others"))
    irregular_steps = [model_speedup(model) for model in results["models-irregular"].values()]
    cold = [model_speedup(model, "first_step_s") for model in results["first-steps"].values()]
    tokens = [
        model_speedup(model) for model in results["decode"].values() if model.get("inductor", {}).get("replay_ms")
    ]
    cpu_tokens = [
        x[OURS] / max(x["Inductor"], x["Inductor, frozen"]) for x in results["cpu-decode"]["formats"].values()
    ]
    unfused = [row["library"] / row[OURS] for row in results["random-products"]["rows"]]
    drawn = merged(sweep_summaries(results["sweep"]))
    rows = {
        "memory-bound kernels": ("the fastest of PyTorch, cuDNN and Liger", over_best_peer(kernels)),
        f"the same on {drawn['cases']} random shapes": ("Inductor", [drawn["speedup"]]),
        "matmuls with epilogues": ("the fastest of PyTorch, cuBLASLt, cuDNN and Triton", over_best_peer(matmul_run)),
        f"{len(unfused)} random matmuls and convolutions, with no epilogue": ("cuBLAS or cuDNN", unfused),
        "causal attention, forward": ("cuDNN", forward),
        "causal attention, backward": ("deterministic cuDNN", backward),
        "`flex_attention`, forward and backward": (
            "Inductor",
            [us(row, "flex") / us(row, "compiled") for row in flex if row["trained"]],
        ),
        "scans, sorts, scatters and experts": (
            "the faster of eager and Inductor",
            over_best_peer(results["irregular"]),
        ),
        "layer and RMS norms through the cuDNN API": ("cuDNN", over_cudnn(norms, "(layer|rms)norm")),
        "batch norms through the cuDNN API": ("cuDNN", over_cudnn(norms, "batchnorm")),
        "a step of GPT-2, Llama, ResNet-50 and ViT": ("Inductor", steps),
        f"a step of {len(others)} other models": ("Inductor", others),
        "a step of Qwen3-MoE, Mamba-2 and GraphSAGE": ("Inductor", irregular_steps),
        f"the first step of {len(cold)} models, which compiles": ("Inductor", cold),
        "a generated token, where both replay a CUDA graph": ("Inductor", tokens),
        "a token of SmolLM2 on a CPU, in 32, 8 and 4 bits": ("Inductor", cpu_tokens),
        "memory-bound kernels on a CPU": ("the faster of eager and Inductor", over_best_peer(results["cpu-chains"])),
    }
    gpus = sorted(set(re.findall(r'"hardware": "(NVIDIA [^ ,"]+)', json.dumps(results))))
    head = [f"workload, on {' or '.join(gpus)}", "compared with", "speedup: geometric mean (range)"]
    return [head, *([name, peer, spread(ratios)] for name, (peer, ratios) in rows.items())]


TABLES = {
    table.__name__: table
    for table in (
        chains, sweep, by_hand, matmuls, layers, loss, attention, flex_attention, attention_shapes, attention_memory,
        cudnn_norms, cudnn_host, irregular, few_rows, decode, cpu_decode, models, first_steps, usage, cpu, latency,
        planning, loss_curve, random_products, headlines,
    )
}  # fmt: skip


def chart(run: dict) -> str:
    """Returns an SVG chart with a group of bars for each workload, as shares of the bandwidth ceiling."""
    series = {OURS: "#0b6e4f", "the best peer": "#e0a030", "Inductor": "#9aa3ad"}
    left, scale, top, bar, pitch = 250, 460, 62, 7, 28
    bottom = top + pitch * len(run["workloads"])
    parts = [
        f'<text x="12" y="22" font-size="14">Share of the bandwidth ceiling: {html.escape(run["hardware"])}</text>'
    ]
    for place, (name, colour) in enumerate(series.items()):
        x = left + 130 * place
        parts.append(
            f'<rect x="{x}" y="36" width="12" height="12" fill="{colour}"/><text x="{x + 17}" y="46">{name}</text>'
        )
    for percent in range(0, 101, 25):
        x = left + scale * percent / 100
        parts.append(f'<path d="M{x} {top - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{percent}%</text>')
    for number, row in enumerate(run["workloads"]):
        y = top + pitch * number
        parts.append(f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{html.escape(row["name"])}</text>')
        for place, (label, colour) in enumerate(zip((OURS, best_peer(row), "inductor"), series.values(), strict=True)):
            width = scale * share(row, label)
            parts.append(f'<rect x="{left}" y="{y + bar * place}" width="{width:.1f}" height="{bar}" fill="{colour}"/>')
    size = f'width="{left + scale + 40}" height="{bottom + 26}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
