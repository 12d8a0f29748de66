"""Trains a small language model on real text, compiled and in eager, and compares the two loss curves.

The text is Python's language reference, which every installation has, and its bytes are the tokens. Training amplifies
rounding, so a second eager run in float32 shows how far two right curves lie apart.
"""

import argparse
import json
import pydoc_data.topics
from pathlib import Path

import timing
import torch
import transformers

#: Each contender's back end, and whether it runs under bfloat16 autocast.
CONTENDERS = {"eager": (None, True), "fusewright": ("fusewright", True), "eager in float32": (None, False)}


def losses(backend: str | None, autocasts: bool, steps: int, device: str) -> list[float]:
    torch.manual_seed(0)
    text = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode()), device=device)
    batch, length, width = (32, 256, 256) if device == "cuda" else (8, 64, 64)
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=3,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).to(device)
    runner = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    optimizer, found = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=30)
    for starts in torch.randint(len(text) - length, (steps, batch, 1)).to(device):
        tokens = text[starts + torch.arange(length, device=device)]
        with torch.autocast(device, torch.bfloat16, enabled=autocasts):
            loss = runner(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    curves = {name: torch.tensor(losses(*given, options.steps, device)) for name, given in CONTENDERS.items()}
    rows = {
        name: {
            "first": float(curve[0]),
            "last": float(curve[-20:].mean()),
            "greatest_gap": float((curve - curves["eager"]).abs().max()),
        }
        for name, curve in curves.items()
    }
    print(*(f"{name:18} {row}" for name, row in rows.items()), sep="\n")
    if options.json:
        options.json.write_text(json.dumps({"hardware": timing.hardware(device), "steps": options.steps, "rows": rows}))


if __name__ == "__main__":
    main()
