"""Tokens a second for SmolLM2-135M-Instruct on the CPU, in float32 and with torchao's int8 and int4 weights.

Each step takes one token, with a static cache that starts with a prompt. The contenders take turns, and each one's best
round counts. llama.cpp runs too if it is given `--llama-bench` and a folder of GGUF files.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

import timing
import torch
import transformers
from torchao import quantization
from torchao.prototype.quantization.int4.inference_workflow import Int4WeightOnlyOpaqueTensorConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, CACHE, WARM_UP, TOKENS, ROUNDS = 128, 256, 4, 24, 5
INT8, INT4 = quantization.Int8WeightOnlyConfig(), Int4WeightOnlyOpaqueTensorConfig(group_size=32)
#: The model's dtype, torchao's configuration, and llama.cpp's nearest type. Q4_0 has groups of 32 too. PyTorch's own
#: kernels for int8 and int4 weights are written for bfloat16 activations.
FORMATS = {
    "float32": (torch.float32, None, "F32"),
    "int8-float32": (torch.float32, INT8, "Q8_0"),
    "int4-float32": (torch.float32, INT4, "Q4_0"),
    "int8-bfloat16": (torch.bfloat16, INT8, "Q8_0"),
    "int4-bfloat16": (torch.bfloat16, INT4, "Q4_0"),
}
#: The arguments of torch.compile. Freezing folds the weights into Inductor's graph, and packs them for its libraries.
CONTENDERS = {
    "eager": None,
    "Inductor": {},
    "Inductor, frozen": {"options": {"freezing": True, "cpp_wrapper": True}},
    "fusewright": {"backend": "fusewright"},
}


class Decoder:
    """One contender, with a model and a cache of its own. All are fed the same tokens."""

    def __init__(self, dtype, config, arguments: dict | None, layers: int | None) -> None:
        sizes = {"num_hidden_layers": layers} if layers else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, **sizes).eval()
        if config:
            quantization.quantize_(model, config)
        tokens = torch.randint(model.config.vocab_size, (1, CACHE), generator=torch.Generator().manual_seed(0))
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE)
        model(tokens[:, :PROMPT], past_key_values=self.cache, logits_to_keep=1)
        self.tokens = iter(tokens[:, PROMPT:].split(1, dim=1))
        self.forward = model.forward if arguments is None else torch.compile(model.forward, fullgraph=True, **arguments)
        self.logits = [self.step() for _ in range(WARM_UP)][-1]

    def step(self) -> torch.Tensor:
        logits = self.forward(next(self.tokens).clone(), past_key_values=self.cache).logits
        logits.argmax().item()  # as a loop that looks for the end of the text does
        return logits

    def tokens_a_second(self) -> float:
        seconds = []
        for _ in range(TOKENS):
            start = time.perf_counter()
            self.step()
            seconds.append(time.perf_counter() - start)
        return 1 / statistics.median(seconds)


@torch.no_grad()
def measure(dtype, config, names: list[str], layers: int | None) -> dict[str, float]:
    torch.compiler.reset()
    decoders = {name: Decoder(dtype, config, CONTENDERS[name], layers) for name in names}
    for decoder in decoders.values():
        got, want = decoder.logits.float(), decoders[names[0]].logits.float()
        assert (got - want).norm() < (1e-3 if dtype is torch.float32 else 0.1) * want.norm()
    rounds = [{name: decoder.tokens_a_second() for name, decoder in decoders.items()} for _ in range(ROUNDS)]
    return {name: max(one[name] for one in rounds) for name in names}


def llama_cpp(program: Path, file: Path) -> float:
    options = {"-m": file, "-p": 0, "-d": PROMPT, "-n": TOKENS, "-r": ROUNDS, "-t": torch.get_num_threads()}
    command = [program, "-o", "json", *(str(x) for option in options.items() for x in option)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return max(result["samples_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--layers", type=int, help="keep only so many of the model's layers, for a quick look")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's llama-bench")
    parser.add_argument("--gguf", type=Path, help="a folder with the model as F32.gguf, Q8_0.gguf and Q4_0.gguf")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    rows = {}
    for name in args.formats:
        dtype, config, kind = FORMATS[name]
        rows[name] = measure(dtype, config, args.contenders, args.layers)
        if args.llama_bench and args.gguf:
            rows[name]["llama.cpp"] = llama_cpp(args.llama_bench, args.gguf / f"{kind}.gguf")
        print(f"{name}: {'; '.join(f'{who} {rate:.1f}' for who, rate in rows[name].items())}", flush=True)
    if args.json:
        args.json.write_text(json.dumps({"hardware": timing.hardware("cpu"), "formats": rows}))


if __name__ == "__main__":
    main()
