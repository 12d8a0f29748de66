"""Hugging Face's `generate` and decode steps. Models are small and random, or with `--pretrained`, SmolLM2."""

import copy
import io
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.torch.support import TOLERANCE, compiled, left, trained

transformers = pytest.importorskip("transformers")
pytest.importorskip("torchao")
pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore")]

CHAT = Path(__file__).parents[2] / "examples/chat.py"
SMOLLM2, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
QUESTION = [{"role": "user", "content": "Why is the sky blue, and why are sunsets red?"}]
WEIGHTS = ["float", "int8", "int4"]
#: In a small model, two orders of the same roundings give errors that differ by up to this factor, either way.
ROUNDING_NOISE = 1.1


def small_model(dtype=torch.float32):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.1, pad_token_id=0, eos_token_id=None,
    )  # fmt: skip
    return trained(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)).eval()


def quantized(model, weights):
    if weights != "float":
        runpy.run_path(str(CHAT))["quantize"](model, weights, model.device.type)
    return model


def prompts(batch, length, device):
    """The first of several is padded on the left."""
    mask = torch.ones(batch, length, dtype=torch.long, device=device)
    mask[0, : length // 2] = batch == 1
    return {"input_ids": torch.randint_like(mask, 1, VOCABULARY) * mask, "attention_mask": mask}


def graphs_traced():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def same_tokens(ours, eager, inputs, compile_config=None, **options):
    """Returns the number of graphs that Dynamo traced."""
    before, options = graphs_traced(), options | {"max_new_tokens": 12}
    torch.manual_seed(1)
    got = ours.generate(**inputs, compile_config=compile_config, **options)
    torch.manual_seed(1)
    assert got.tolist() == eager.generate(**inputs, disable_compile=True, **options).tolist()
    return graphs_traced() - before


def in_float32(weights, device):
    if (weights, device) == ("int4", "cuda"):
        pytest.skip("int4 needs bfloat16 on a GPU, whose roundings may change a token")
    return quantized(small_model().to(device), weights)


@pytest.mark.parametrize("batch", [3, 1])
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.sampled(6)
def test_one_compiled_step_serves_every_prompt_of_a_static_cache(weights, batch, hardware):
    model, config = in_float32(weights, hardware), transformers.CompileConfig(backend="fusewright", fullgraph=True)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "max_cache_len": 40}
    calls = [(9, False), (20, True), (5, False)]
    traced = [same_tokens(model, model, prompts(batch, n, hardware), config, do_sample=s, **options) for n, s in calls]
    assert traced == [1, 0, 0]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("weights", "batch"), [("int8", 1), ("float", 3), ("int4", 2)])
@pytest.mark.sampled(0)
def test_a_compiled_forward_is_not_traced_for_each_token_or_prompt(weights, batch, cache, hardware):
    eager = in_float32(weights, hardware)
    model = copy.copy(eager)
    model.forward = torch.compile(model.forward, backend="fusewright", fullgraph=True)
    calls, options = [(9, False), (20, True), (14, False)], {"cache_implementation": cache, "max_cache_len": 40}
    traced = [same_tokens(model, eager, prompts(batch, n, hardware), do_sample=s, **options) for n, s in calls]
    assert traced[0] <= 3 and traced[1] <= 1 and traced[2] == 0


def exact_weight(weight):
    """A quantised weight in float64. PyTorch's own kernel reads out int4's codes, with scales of 1."""
    if type(weight) is nn.Parameter:
        return weight.double()
    if hasattr(weight, "tensor_impl"):
        return weight.tensor_impl.int_data * weight.tensor_impl.scale.double().view(-1, 1)
    group, pairs, (n, k) = weight.block_size[1], weight.scale_and_zero, weight.shape
    multiply = torch._weight_int4pack_mm if weight.is_cuda else torch._weight_int4pack_mm_for_cpu
    units = torch.stack([torch.ones_like(pairs[..., 0]), torch.zeros_like(pairs[..., 0])], -1)
    identity = torch.eye(k, len(pairs) * group, dtype=pairs.dtype, device=weight.device)
    scale, zero = pairs.double().repeat_interleave(group, 0)[:k].unbind(-1)
    return (multiply(identity, weight.qdata, group, units).double() * scale + zero).T[:n]


def in_float64(model):
    """The model with exact weights. Its own norms and rotary angles would be in float32."""
    with torch.device(model.device):
        wide = type(model)(copy.deepcopy(model.config)).double().eval()
    for name, module in list(wide.named_modules()):
        if type(module).__name__.endswith("RMSNorm"):
            wide.set_submodule(name, module := nn.RMSNorm(len(module.weight), module.variance_epsilon))
        if hasattr(module, "weight"):
            module.weight = nn.Parameter(exact_weight(model.get_submodule(name).weight))

    def rotary(_, position_ids):
        angles = position_ids[..., None] * model.model.rotary_emb.inv_freq.double().repeat(2)
        return angles.cos(), angles.sin()

    wide.model.rotary_emb.forward = rotary
    return wide


@torch.no_grad()
def decoded_logits(model, forward, words):
    cache = transformers.StaticCache(config=model.config, max_cache_len=64)
    model(words[:, :1], past_key_values=cache)
    return torch.cat([forward(word.clone(), past_key_values=cache).logits for word in words[:, 1:].split(1, 1)], 1)


@pytest.fixture
def pretrained(request):
    return request.config.getoption("--pretrained")


def question():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    return tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")


def test_smollm2_gives_eagers_greedy_tokens(pretrained):
    if not pretrained:
        pytest.skip("runs with --pretrained")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    config = transformers.CompileConfig(backend="fusewright", fullgraph=True)
    config._compile_all_devices = True
    options = {"do_sample": False, "min_new_tokens": 200, "max_new_tokens": 200, "cache_implementation": "static"}
    before, got = graphs_traced(), model.generate(**question(), compile_config=config, **options)
    assert graphs_traced() == before + 1 and got.tolist() == model.generate(**question(), **options).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.sampled(4)
def test_quantised_logits_are_as_near_to_float64_as_eagers(weights, dtype, hardware, pretrained):
    if (weights, dtype, hardware) == ("int4", torch.float32, "cuda"):
        pytest.skip("int4 needs bfloat16 on a GPU")
    if pretrained:
        model, words = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype), question()["input_ids"]
    else:
        model, words = small_model(dtype), torch.randint(VOCABULARY, (1, 40))
    model, words = quantized(model.to(hardware), weights), words.to(hardware)
    ours, explanation = compiled(model.forward, fullgraph=True)
    with torch.no_grad():
        truth = in_float64(model)(words).logits[:, 1:]
    mine, theirs = ((decoded_logits(model, run, words) - truth).norm() / truth.norm() for run in (ours, model))
    print(f"{weights} weights, {dtype}: relative error {mine:.2e}, eager's {theirs:.2e}")
    assert mine <= theirs * (1 if pretrained else ROUNDING_NOISE)
    assert theirs < 1000 * torch.finfo(dtype).eps and not left(explanation)


@torch.no_grad()
def rows_are_batch_invariant(weights, device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = quantized(small_model(dtype).to(device), weights)
    ours, explanation = compiled(model.forward, {"batch_invariant": True}, fullgraph=True, dynamic=False)
    words = torch.randint(VOCABULARY, (32, 1), device=device)
    keys, values = torch.randn(2, 32, 2, 300, 32, dtype=dtype, device=device)

    def step(forward, rows):
        cache = transformers.StaticCache(config=model.config, max_cache_len=512)
        cache.update(keys[rows], values[rows], 0)
        return forward(words[rows].clone(), past_key_values=cache).logits

    whole, want = step(ours, slice(32)), step(model, slice(32))
    assert (whole - want).norm() <= TOLERANCE[dtype] * want.norm()
    for rows in (slice(5, 6), slice(3, 11)):
        assert torch.equal(step(ours, rows), whole[rows])
    assert not left(explanation)


@pytest.mark.parametrize("weights", ["int8", "float", "int4"])
@pytest.mark.sampled(0)
def test_a_sequence_has_the_same_bits_in_batches_of_1_8_and_32(weights, hardware):
    rows_are_batch_invariant(weights, hardware)


@pytest.mark.parametrize("weights", ["float", "int8"])
@pytest.mark.sampled(0)
def test_an_emulated_gpu_is_batch_invariant_too(weights, emulated_torch):
    rows_are_batch_invariant(weights, "cpu")


def saved_small_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} w2 {% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    small_model().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("weights", ["int8", "int4", "float"])
@pytest.mark.sampled(3)
def test_the_chat_example_replies_as_eager_does(weights, pretrained, tmp_path, monkeypatch, capsys):
    name = SMOLLM2 if pretrained else saved_small_model(tmp_path)

    def chat():
        options = ["--model", name, "--weights", weights, "--device", "cpu", "--tokens", "8"]
        monkeypatch.setattr(sys, "argv", [str(CHAT), *options])
        monkeypatch.setattr(sys, "stdin", io.StringIO("Say w5 w9.\nAnd w7, please.\n"))
        runpy.run_path(str(CHAT), run_name="__main__")
        return capsys.readouterr().out

    before, got = graphs_traced(), chat()
    assert graphs_traced() == before + 1 and len(got.splitlines()) >= 2
    if weights != "int4":  # which runs in bfloat16, where a rounding may change a token
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
        assert got == chat()
