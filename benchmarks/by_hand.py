"""Times each step of the softmax in docs/scheduling.md on the GPU, beside the automatic schedule and PyTorch."""

import argparse
import contextlib
import io
import json
import re
import statistics
from pathlib import Path

import timing
import torch

import fusewright as fw

STEPS = ["thread_per_row", "block_per_row", "vectors", "in_registers"]
ROWS = 16384


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    page, scope = Path(__file__).parents[1] / "docs/scheduling.md", {}
    with contextlib.redirect_stdout(io.StringIO()):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), scope)
    input_sets = [(torch.randn(ROWS, 4096, device="cuda"),) for _ in range(2)]
    (x,), contenders = input_sets[0], {}
    for name in STEPS:
        scope[name](s := fw.Schedule(scope["fusion"]))
        contenders[name] = s.compile("cuda")
    best = fw.tune(scope["fusion"], scope["in_registers"], {"threads": [128, 256, 512, 2048]}, x[: ROWS // 8])
    contenders[f"tuned ({best.parameters['threads']} threads)"] = best
    contenders |= {"automatic": fw.jit(fw.softmax), "eager": lambda v: v.softmax(-1)}
    contenders["inductor"] = torch.compile(contenders["eager"], dynamic=False)
    rate, rows = timing.ceiling("cuda"), {}
    print(f"{timing.hardware('cuda')}, ceiling {rate / 1e3:.0f} GB/s; float32 {ROWS}x4096\n{best}")
    for name, function in contenders.items():
        torch.testing.assert_close(function(x), x.softmax(-1), rtol=1e-4, atol=0)
        us = statistics.median(timing.gpu_us(function, input_sets) for _ in range(3))
        rows[name] = {"us": us, "share": 2 * timing.size(x) / rate / us}
        print(f"{name}: {us:.1f} us ({rows[name]['share']:.0%})", flush=True)
    if options.json:
        options.json.write_text(json.dumps({"hardware": timing.hardware("cuda"), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
