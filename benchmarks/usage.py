"""Other ways in which models are run, beside Inductor: usage.py [--json FILE] [PART ...]

call        the host's time for one small compiled call
lengths     training steps of fifty lengths under dynamic=True, and then of lengths not seen before
depth       our planning time for a model, and for one ten times as deep
cpu         inference on the CPU
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import networks
import timing
import torch
from models import OURS, answer, started

BOTH = ("inductor", OURS)


def seconds(function, *args) -> float:
    start = time.perf_counter()
    function(*args)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def call(_: str) -> dict:
    """The kernel is so short that the queue never fills. The contenders alternate."""
    import workloads

    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows, length = (8, 1600) if device == "cuda" else (2, 32)
    args = workloads.randn((rows, length), (rows, length), (length,), (length,))(device)
    functions = {  # each has code of its own, or Dynamo would try the other's entry first
        "inductor": torch.compile(lambda *args: workloads.mul_layernorm(*args)),
        OURS: torch.compile(lambda *args: workloads.mul_layernorm(*args), backend=OURS),
    }

    def host_us(function) -> float:
        seconds(function, *args)
        start = time.perf_counter()
        for _ in range(500):
            function(*args)
        return (time.perf_counter() - start) / 500 * 1e6

    turns = [{name: host_us(function) for name, function in functions.items()} for _ in range(21)]
    return {f"{name}_us": statistics.median(turn[name] for turn in turns) for name in functions}


def lengths(backend: str, batch: int = 32) -> dict:
    """A GPT-2 of six layers, on lengths from 128 to 1024."""
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=6, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    compiled, losses = torch.compile(model, backend=backend, dynamic=True), []
    inputs = [networks.tokens(config.vocab_size, batch, n) for n in random.Random(0).sample(range(128, 1025), 60)]

    def step(words, model=compiled) -> None:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            losses.append(model(input_ids=words, labels=words, use_cache=False).loss)
        losses[-1].backward()

    seen = [seconds(step, words) for words in inputs[:50]]
    unseen = [[seconds(step, words) for _ in range(4)] for words in inputs[50:]]
    extra = [first / statistics.median(others) - 1 for first, *others in unseen]
    ours = [p.grad for p in model.parameters()]
    step(inputs[-1], model)
    theirs, norm = [p.grad for p in model.parameters()], torch.nn.utils.get_total_norm
    return {
        "fifty_s": sum(seen),
        "first_s": seen[0],
        "warm_ms": statistics.mean(statistics.median(others) for _, *others in unseen) * 1e3,
        "unseen_median_extra": statistics.median(extra),
        "unseen_worst_extra": max(extra),
        "loss_error": abs(losses[-2].item() / losses[-1].item() - 1),
        "gradient_error": float(norm(torch._foreach_sub(ours, theirs)) / norm(theirs)),
        "seen": seen,
        "unseen": unseen,
    }


def depth(_: str) -> dict:
    """All that the back end does with AOTAutograd's graphs but compiling, and the whole of `fw.jit`'s planning."""
    import fusewright as fw
    from fusewright.runtime import building
    from fusewright.torch import aot

    device, spent, program = "cuda" if torch.cuda.is_available() else "cpu", [], aot.Program
    building.begin = lambda *_: None

    def timed_program(*args):
        start = time.perf_counter()
        made = program(*args)
        spent.append(time.perf_counter() - start)
        made.code.run = lambda _: 1 / 0
        return made

    def torch_seconds(layers: int, width: int) -> float:
        layer = torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0, "gelu", batch_first=True)
        model = torch.nn.TransformerEncoder(layer, layers).to(device, torch.bfloat16)
        spent.clear()
        try:
            fw.torch.explain(model, torch.randn(16, 512, width).to(device, torch.bfloat16))
        except ZeroDivisionError:
            return sum(spent)
        raise AssertionError("the graph was not ours")

    def network(x, weights):
        for up, down in weights:
            x = x + fw.gelu(fw.layer_norm(x) @ up) @ down
        return x

    def jit_seconds(layers: int, width: int) -> float:
        x, *weights = (torch.empty(width, width, device=device, dtype=torch.bfloat16) for _ in range(2 * layers + 1))
        return seconds(fw.jit(network).plan, x, list(zip(weights[::2], weights[1::2], strict=True)))

    aot.Program = timed_program
    torch_seconds(1, 256), jit_seconds(1, 256)  # for the imports
    found = {f"torch {layers}": torch_seconds(layers, width) for layers, width in ((4, 512), (40, 768))}
    turns = [{f"jit {layers}": jit_seconds(layers, 768) for layers in (10, 100)} for _ in range(5)]
    return found | {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}


def cpu(_: str) -> dict:
    """In float32. The contenders alternate."""
    import transformers

    timing.keep_freed_memory()
    torch.manual_seed(0)
    models = {
        "distilgpt2": transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False)),
        "bert": transformers.BertModel(transformers.BertConfig()),
    }
    found = {}
    for name, model in models.items():
        for batch, length in ((1, 128), (4, 256)):
            torch.compiler.reset()
            words = torch.randint(30000, (batch, length))
            runners = {"eager": model.eval()} | {x: torch.compile(model, backend=x, dynamic=False) for x in BOTH}
            with torch.no_grad():
                for runner in runners.values():
                    torch.testing.assert_close(runner(words)[0], model(words)[0], rtol=1e-3, atol=1e-3)
                turns = [{x: seconds(run, words) for x, run in runners.items()} for _ in range(40 // batch + 1)]
            label = f"{name} {batch}x{length}"
            found |= {f"{label} {x}_ms": statistics.median(turn[x] for turn in turns) * 1e3 for x in runners}
            found[f"{label} speed"] = statistics.median(turn["inductor"] / turn[OURS] for turn in turns)
    return found


#: Each with the contenders that need a process of their own.
PARTS = {call: ["both"], lengths: BOTH, depth: [OURS], cpu: ["both"]}


def main() -> None:
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("parts", nargs="*", metavar="PART")
    options = parser.parse_args()
    if options.child:
        part, contender = options.child
        found = parts[part](contender)
        return print(
            json.dumps(found | {"hardware": timing.hardware("cuda" if torch.cuda.is_initialized() else "cpu")})
        )
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part called {unknown.pop()}")
    rows = {}
    for name in options.parts or (parts if torch.cuda.is_available() else ["depth", "cpu"]):
        for contender in PARTS[parts[name]]:
            with tempfile.TemporaryDirectory() as cache, started(__file__, [name, contender], Path(cache)) as process:
                rows.setdefault(name, {})[contender] = answer(process, (name, contender))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
