"""A decode step of Hugging Face's models, planned for a GPU: how many kernels it takes, and that it gives eager's."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support import fuzz_seeds
from tests.torch.support import agrees, assert_alike, compiled, observe, trained

transformers = pytest.importorskip("transformers")

LAYERS = 3
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": LAYERS}
SIZES |= {"num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
GROUPED = SIZES | {"num_key_value_heads": 2}
#: Each family's configuration, and the most kernels in one of its layers.
FAMILIES = {
    "Llama": (GROUPED, 5),
    "Qwen2": (GROUPED, 5),
    "Mistral": (GROUPED | {"sliding_window": 24}, 5),
    "Phi3": (GROUPED, 5),
    "Phi": (SIZES, 4),
    "GPT2": ({key: value for key, value in SIZES.items() if key != "intermediate_size"}, 5),
    "GPTNeoX": (SIZES, 5),
    "Gemma": (GROUPED | {"head_dim": 32}, 5),
    "Qwen3": (GROUPED | {"head_dim": 32}, 6),  # q and k have norms
    "Gemma2": (GROUPED | {"head_dim": 32, "sliding_window": 24}, 5),  # each branch ends in a norm
    "Gemma3Text": (GROUPED | {"head_dim": 32, "sliding_window": 24}, 6),  # both
    "Olmo2": (GROUPED, 6),  # both, and the norms of q and k span all heads
}
#: The embedding with the positions and the mask, the counters, and the logits.
OTHER_KERNELS = 3


def most_kernels(family, rows):
    """With several rows, OLMo 2's norm over all heads does not share a kernel with the cache write, which goes by head.

    Gemma 2 has two float masks, which each step makes once and searches for rows with no keys.
    """
    in_layer = FAMILIES[family][1] + (family == "Olmo2" and rows > 1)
    return LAYERS * in_layer + OTHER_KERNELS + 3 * (family == "Gemma2")


def decoded(family, batch, tokens, device, quantize=None):
    """The plans of a step, after two steps have been compared with eager's."""
    config = getattr(transformers, f"{family}Config")(**FAMILIES[family][0])
    model = trained(transformers.AutoModelForCausalLM.from_config(config)).eval().to(device)
    if quantize:
        quantize(model)
    words = torch.randint(config.vocab_size, (3, batch, tokens), device=device)
    caches = [transformers.StaticCache(config=config, max_cache_len=64) for _ in range(2)]
    # By default, attention between tensors on the CPU may be left to PyTorch, even if they count as the emulator's.
    options = {"library_calls": device == "cuda", "fuse_attention": family == "Gemma2"}  # SDPA has no soft cap
    ours, explanation = compiled(model.forward, options, fullgraph=True)
    with torch.no_grad():
        for cache in caches:
            model(words[0], past_key_values=cache)
        for step in words[1:]:
            got = ours(step.clone(), past_key_values=caches[0]).logits
            torch.testing.assert_close(got, model(step, past_key_values=caches[1]).logits, atol=2e-5, rtol=1e-4)
    assert caches[0].get_seq_length() == caches[1].get_seq_length()
    assert not explanation.fallbacks
    _, plans = explanation._graphs[-1]  # a sliding window's cache counts in Python, so the second step has its own
    return plans


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(16)
def test_a_layer_takes_few_kernels(emulated_torch, family, batch, tokens):
    plans = decoded(family, batch, tokens, "cpu")
    assert sum(len(plan.kernels) for plan in plans) <= most_kernels(family, batch * tokens)


@pytest.mark.parametrize(("family", "batch", "norms"), [("Qwen2", 8, 0), ("Llama", 32, 1)])
@pytest.mark.sampled(0)
def test_a_quantised_layer_takes_few_kernels(emulated_torch, family, batch, norms):
    """With many rows, each norm has a kernel of its own."""
    quantization = pytest.importorskip("torchao.quantization")
    config = quantization.Int8WeightOnlyConfig(set_inductor_config=False)
    plans = decoded(family, batch, 1, "cpu", lambda model: quantization.quantize_(model, config))
    assert sum(len(plan.kernels) for plan in plans) <= LAYERS * (5 + 2 * norms) + OTHER_KERNELS + norms


def test_layers_share_their_plans(emulated_torch):
    before, *layers, logits, counters = decoded("Llama", 1, 1, "cpu")
    assert layers == layers[:2] * LAYERS
    assert [len(plan.kernels) for plan in (before, *layers[:2], logits, counters)] == [1, 3, 2, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (8, 2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_takes_few_kernels_by_default(fresh_torch, family, batch, tokens):
    plans = decoded(family, batch, tokens, "cuda")
    assert sum(len(plan.kernels) for plan in plans) <= most_kernels(family, batch * tokens)


@pytest.mark.parametrize("start", [0, 5, -2, 6])
@pytest.mark.parametrize("count", [3, 10])
def test_consecutive_indices_need_no_search_for_repeats(emulated_torch, start, count):
    """Negative indices count from the end, so a run that is longer than its axis does have repeats."""

    def write(cache, start, values):
        cache[torch.arange(len(values)) + start] = values

    args = torch.randn(8, 4), torch.tensor(start), torch.randn(count, 4)
    ours, explanation = compiled(write, fullgraph=True)
    if start + count > 8:
        with pytest.raises(IndexError):
            ours(*args)
        return
    want = args[0].clone()
    for at, value in enumerate(args[2]):
        want[start + at] = value
    ours(*args)
    assert torch.equal(args[0], want)
    assert len(explanation.kernels) == 1 or count > 8


@pytest.mark.parametrize("is_emulated", [False, True])
def test_an_input_may_be_padded_to_the_weights_depth(request, fresh_torch, is_emulated):
    """As torchao does for its int4 weights. The padding of the first is after a norm, and is not part of its mean."""

    def mlp(x, gain, bias, gate, up, down):
        h = F.pad(F.layer_norm(x, gain.shape, gain, bias), (0, 56))
        return x + F.linear(F.pad(F.silu(F.linear(h, gate)) * F.linear(h, up), (0, 32)), down)

    if is_emulated:
        request.getfixturevalue("emulated_torch")
    weights = (torch.randn(shape) / 16 for shape in ((96, 256), (96, 256), (200, 128)))
    explanation = agrees(mlp, torch.randn(3, 200) + 1, *torch.randn(2, 200), *weights)
    assert ["silu" in kernel.ops for kernel in explanation.kernels] == [True, False]


@pytest.mark.parametrize("is_emulated", [False, True])
def test_a_residual_after_a_norm_is_stored_by_the_next_gemv(request, fresh_torch, is_emulated):
    """The second GEMV's input is padded, and the residual is not."""

    def layers(x, gain, first, second):
        h = x + F.rms_norm(F.linear(F.pad(x, (0, 56)), first), gain.shape, gain)
        return h, F.linear(F.pad(h, (0, 56)), second)

    if is_emulated:
        request.getfixturevalue("emulated_torch")
    explanation = agrees(layers, torch.randn(3, 200), torch.randn(200), *torch.randn(2, 200, 256) / 16)
    assert len(explanation.kernels) == 2


#: Each defines a new value from the older `{a}` and `{b}`, or writes to an input. All have the shape [rows, 128].
VALUES = [
    "F.linear({a}, {w})",
    "F.linear({a}, {w}, gain)",
    "{a} + F.linear({b}, {w})",
    "{a} + F.linear(F.rms_norm({a}, (128,), gain), {w})",
    "F.linear(F.layer_norm({a}, (128,), gain + 1), {w})",
    "F.silu(F.linear({a}, {w})) * F.linear({a}, {v})",
    "F.linear({a}, {w} * 0.5)",
    "F.linear({a}, {w}.softmax(-1))",
    "{a} + F.rms_norm({b}, (128,))",
    "{a} + F.rms_norm(F.linear({a}, {w}), (128,), gain)",
    "F.layer_norm({a} + F.linear({a}, {w}), (128,), gain)",
    "{a} * (count + torch.arange(len(x), device=x.device))[:, None].cos()",
    "{a} + cache[: len(x)]",
    "torch.special.bessel_j0({a})",
]
WRITES = [
    "count += 1",
    "cache[count % 4 + torch.arange(len(x), device=x.device)] = {a}",
    "{w}[3] = {a}[0] / 16",
    "{w} *= 0.5",
    "{w}.copy_({v}.T)",
    "gain += {a}[0] / 16",
    "x += {a}",
]


def random_program(rng):
    names, lines = ["x"], []
    for number in range(rng.randint(4, 12)):
        w, v = rng.sample(["w0", "w1", "w2"], 2)
        operands = {"a": rng.choice(names[-2:]), "b": rng.choice(names), "w": w, "v": v}
        if rng.random() < 0.25:
            lines.append(rng.choice(WRITES).format(**operands))
        else:
            lines.append(f"y{number} = {rng.choice(VALUES).format(**operands)}")
            names.append(f"y{number}")
    return "\n    ".join(
        ["def function(x, gain, cache, count, w0, w1, w2):", *lines, f"return {names[-1]}, {rng.choice(names)}"]
    )


@pytest.mark.parametrize("is_emulated", [False, True])
def test_random_programs_of_few_rows(request, hardware, fresh_torch, is_emulated):
    """Only a second call starts kernels early, where the emulator would catch a weight that is still being written."""
    if is_emulated and hardware != "cpu":
        pytest.skip("the emulator takes tensors on the CPU")
    if is_emulated:
        request.getfixturevalue("emulated_torch")
    for seed in fuzz_seeds(request, request.config.getoption("--examples") // (16 if is_emulated else 8)):
        rng, scope = random.Random(seed), {"torch": torch, "F": F}
        exec(source := random_program(rng), scope)
        torch.manual_seed(seed)
        with torch.device(hardware):
            state = torch.randn(rng.choice([1, 3]), 128), torch.randn(128), torch.randn(8, 128), torch.tensor(2)
            args = *state, *(torch.randn(128, 128) / 12 for _ in range(3))
        torch.compiler.reset()
        ours, _ = compiled(scope["function"], fullgraph=True, dynamic=seed % 5 == 4)
        want = observe(scope["function"], args)
        try:
            for _ in range(2):
                assert_alike(observe(ours, args), want, 1e-3)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}:\n{source}") from error


def test_an_optimizer_s_tiny_parameters_are_not_taken_for_counters(emulated_torch):
    def step(parameters, momenta, gradients):
        for parameter, momentum, gradient in zip(parameters, momenta, gradients, strict=True):
            parameter -= 0.1 * momentum.mul_(0.9).add_(gradient)

    explanation = agrees(step, *([torch.randn(n) for n in (64, 4096, 128)] for _ in range(3)))
    assert len(explanation.kernels) == 1
