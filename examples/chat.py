"""Chats with a Hugging Face model, whose decode step fusewright compiles. The first reply waits for that.

Each prompt runs in eager, which is slow for int4 weights on a CPU.

pip install transformers torchao
python examples/chat.py --weights int8
"""

import argparse
import sys
import time

import torch
import transformers

CONTEXT = 1024  # the cache's length is fixed, so every token of every turn runs the same compiled step


def quantize(model: torch.nn.Module, weights: str, device: str) -> None:
    from torchao import quantization
    from torchao.prototype.quantization.int4.inference_workflow import Int4WeightOnlyOpaqueTensorConfig

    if weights == "int8":
        config = quantization.Int8WeightOnlyConfig()
    elif device == "cpu":
        config = Int4WeightOnlyOpaqueTensorConfig(group_size=32)
    else:
        config = quantization.Int4WeightOnlyConfig(group_size=32, int4_packing_format="tile_packed_to_4d")
    quantization.quantize_(model, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", choices=["float", "int8", "int4"], default="float")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=200, help="the longest reply")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    # The prompt runs in eager, whose int4 matmul is very slow in float32.
    dtype = torch.float32 if args.device == "cpu" and args.weights != "int4" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    if args.weights != "float":
        quantize(model, args.weights, args.device)

    compile_config = transformers.CompileConfig(backend="fusewright", fullgraph=True)
    compile_config._compile_all_devices = True  # otherwise transformers compiles only for a GPU
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    messages = []
    print("Type a message, and end with Ctrl-D.", file=sys.stderr)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        if length + args.tokens > CONTEXT:
            sys.exit(f"The conversation no longer fits in {CONTEXT} tokens.")
        start = time.perf_counter()
        reply = model.generate(
            **inputs.to(args.device),
            cache_implementation="static",
            max_cache_len=CONTEXT,
            compile_config=compile_config,
            max_new_tokens=args.tokens,
            streamer=streamer,
        )[0, length:]
        print(f"[{len(reply)} tokens in {time.perf_counter() - start:.2f} s, with the prompt]", file=sys.stderr)
        messages.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})


if __name__ == "__main__":
    main()
