"""Times decoding on a GPU beside Inductor, with random weights: decode.py [--json FILE] [FILTER ...]

Each model takes one token a step, with a static cache of 1024 and `mode="reduce-overhead"`, after a prompt of 128. The
clock includes the host, which reads each token back. The replay is the GPU's time for the step's CUDA graph alone.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import networks
import timing
import torch
import transformers
from models import OURS, collect, started

PROMPT, TOKENS, RUNS, CACHE_LENGTH = 128, 32, 11, 1024
MOST_SECONDS = 1.5  # a slow contender gets fewer runs


def gemma3() -> transformers.PretrainedConfig:
    """The shape of Gemma 3 1B."""
    return transformers.Gemma3TextConfig(
        vocab_size=262144, hidden_size=1152, intermediate_size=6912, num_hidden_layers=26, num_attention_heads=4,
        num_key_value_heads=1, head_dim=256, sliding_window=CACHE_LENGTH,
    )  # fmt: skip


def olmo2() -> transformers.PretrainedConfig:
    """The shape of OLMo 2 1B."""
    return transformers.Olmo2Config(
        vocab_size=100352, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=16
    )


def qwen3() -> transformers.PretrainedConfig:
    """The shape of Qwen3 1.7B."""
    return transformers.Qwen3Config(
        hidden_size=2048, intermediate_size=6144, num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=8,
        tie_word_embeddings=True,
    )  # fmt: skip


def stablelm() -> transformers.PretrainedConfig:
    """The shape of Stable LM 2 1.6B."""
    return transformers.StableLmConfig(
        vocab_size=100352, hidden_size=2048, intermediate_size=5632, num_hidden_layers=24, use_qkv_bias=True
    )


FAMILIES = {"llama": lambda: networks.llama_config(16)} | {x.__name__: x for x in (gemma3, olmo2, qwen3, stablelm)}
#: A family, its weights' dtype and the batch.
CASES = [f"llama {weights} 1" for weights in ("bf16", "int8", "int4")] + ["gemma3 bf16 1"]
CASES += [f"{family} bf16 {batch}" for family in ("stablelm", "olmo2", "qwen3") for batch in (1, 8, 32)]
#: This many cases are compiled together. Their models and caches fit in 80 GB.
CASES_AT_ONCE = 7
#: Inductor takes minutes to warm up with these.
OURS_ALONE = ["llama int8 1"]


def quantize(model: torch.nn.Module, weights: str) -> None:
    from torchao import quantization

    int4 = quantization.Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d")
    quantization.quantize_(model, int4 if weights == "int4" else quantization.Int8WeightOnlyConfig())


class Contender:
    """One model under one back end. The parent process asks for `first`, and later for `timed`."""

    def __init__(self, case: str, backend: str) -> None:
        family, weights, batch = case.split()
        config = FAMILIES[family]()
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            self.words = torch.randint(config.vocab_size, (int(batch), CACHE_LENGTH))
        if weights != "bf16":
            quantize(self.model, weights)
        self.cache = transformers.StaticCache(config=self.model.config, max_cache_len=CACHE_LENGTH)
        self.model(self.words[:, :PROMPT], past_key_values=self.cache, logits_to_keep=1)
        self.forward = torch.compile(self.model.forward, backend=backend, mode="reduce-overhead", fullgraph=True)
        self.position = PROMPT

    def decode(self, tokens: int) -> float:
        """Returns the seconds for each token."""
        start = time.perf_counter()
        for at in range(self.position, self.position + tokens):
            self.logits = self.forward(self.words[:, at, None].clone(), past_key_values=self.cache).logits
            self.logits.argmax().item()  # as a loop that looks for the end of the text does
        self.position += tokens
        return (time.perf_counter() - start) / tokens

    def first(self) -> dict:
        first = self.decode(1)
        self.decode(8)
        return {"first_step_s": first}

    def _replay_ms(self) -> float | None:
        """Times the replays of real steps. There are none if Inductor meets a sliding window's changing counter."""
        replay, events = torch.cuda.CUDAGraph.replay, []

        def timed_replay(graph: torch.cuda.CUDAGraph) -> None:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(2_000_000)  # so that the submission is not timed
            start.record()
            replay(graph)
            end.record()
            events.append((start, end))

        samples = []
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed_replay):
            for _ in range(RUNS):
                self.decode(1)
                samples.append(sum(start.elapsed_time(end) for start, end in events))
                events.clear()
        return statistics.median(samples) or None

    def timed(self) -> dict:
        """The error is that of the last logits, relative to eager's on the whole text."""
        samples = []
        while len(samples) < RUNS and sum(samples) * TOKENS < MOST_SECONDS:
            samples.append(self.decode(TOKENS))
        clock = statistics.median(samples)
        want = self.model(self.words[:, : self.position], use_cache=False, logits_to_keep=1).logits.float()
        error = float((self.logits - want).norm() / want.norm())
        return {"ms": clock * 1e3, "replay_ms": self._replay_ms(), "error": error, "hardware": timing.hardware("cuda")}


@torch.no_grad()
def serve(case: str, backend: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    contender = Contender(case, backend)
    for turn in sys.stdin:
        print(json.dumps(getattr(contender, turn.strip())()), file=answers, flush=True)
        torch.cuda.empty_cache()


def measure(pairs: list[tuple[str, str]], rows: dict, path: Path | None) -> None:
    """Compiles each case under each back end in a process of its own, and then times one at a time."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        processes = {pair: started(__file__, list(pair), Path(folder, *pair)) for pair in pairs}
        for word, chosen in (("first", pairs), *(("timed", [pair]) for pair in pairs)):
            collect(processes, rows, path, word, chosen)
        for process in processes.values():
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", default=f"inductor,{OURS}")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("filters", nargs="*")
    options = parser.parse_args()
    if options.child:
        return serve(*options.child)
    cases = [case for case in CASES if any(word in case for word in options.filters or [""])]
    rows = {case: {} for case in cases}
    for first in range(0, len(cases), CASES_AT_ONCE):
        pairs = itertools.product(cases[first : first + CASES_AT_ONCE], options.contenders.split(","))
        measure([(case, x) for case, x in pairs if x == OURS or case not in OURS_ALONE], rows, options.json)


if __name__ == "__main__":
    main()
