"""Whole models on the CPU. They are small and random, unless `--pretrained` fetches the published ones."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.torch.support import compiled, left, trained

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore")]

TEXT = {"vocab_size": 5000, "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
MODELS = {
    "distilbert/distilgpt2": ("GPT2LMHeadModel", TEXT),
    "google-bert/bert-base-uncased": ("BertForMaskedLM", TEXT | {"intermediate_size": 64}),
    "google-t5/t5-small": ("T5ForConditionalGeneration", None),
    "microsoft/resnet-50": ("ResNetForImageClassification", None),
}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
THEIRS = {"mm", "addmm", "bmm", ATTENTION, f"{ATTENTION}_backward"}


@pytest.fixture
def load(request):
    def load(name, **smaller):
        kind, small = getattr(transformers, MODELS[name][0]), MODELS[name][1]
        if request.config.getoption("--pretrained"):
            return kind.from_pretrained(name)
        return trained(kind(kind.config_class(**small | smaller))) if small else pytest.skip("runs with --pretrained")

    return load


def text(length, rows=2):
    tokens, mask = torch.randint(1000, 5000, (rows, length)), torch.ones(rows, length, dtype=torch.long)
    mask[-1, length * 2 // 3 :] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def in_float64(model):
    wide = copy.deepcopy(model).double()
    if model.config.model_type == "gpt2":  # its own loss is always taken in float32
        wide.loss_function = lambda logits, labels, **_: F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
    return wide


def outcome(runner, model, inputs):
    result = runner(**inputs)
    result.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": result.logits, "loss": result.loss, **gradients, **dict(model.named_buffers())}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(2)
def test_outputs_and_gradients(name, load):
    """Eager in float64 is the truth. We may be as far from it as eager in float32 is, within a small factor."""
    model, is_text = load(name), "resnet" not in name
    model.train(not is_text)  # batch norm with its statistics, and no dropout
    inputs = text(24) if is_text else {"pixel_values": torch.randn(4, 3, 224, 224), "labels": torch.arange(4)}
    eager, wide = copy.deepcopy(model), in_float64(model)
    ours, explanation = compiled(model)
    got, want = outcome(ours, model, inputs), outcome(eager, eager, inputs)
    truth = outcome(wide, wide, {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()})
    assert got.keys() == want.keys()
    errors = {key: [(x[key].double() - truth[key]).norm().item() for x in (got, want)] for key in truth}
    for key, (mine, theirs) in errors.items():
        assert mine <= 4 * theirs + 1e-5 * truth[key].double().norm(), key
    sizes = {key: size for key in truth if (size := truth[key].double().norm().item()) > 1e-6}
    worst = [max(errors[key][side] / size for key, size in sizes.items()) for side in (0, 1)]
    print(f"{name}: worst relative error {worst[0]:.1e}, eager's {worst[1]:.1e}; {len(explanation.kernels)} kernels")
    assert left(explanation) <= THEIRS | (set() if is_text else {"convolution", "convolution_backward"})


@pytest.mark.sampled(0)
def test_a_mamba2_step_leaves_nothing_to_pytorch(hardware):
    config = transformers.Mamba2Config(
        vocab_size=64, hidden_size=32, num_heads=4, head_dim=16, n_groups=1, state_size=16, chunk_size=16,
        num_hidden_layers=1,
    )  # fmt: skip
    model = trained(transformers.AutoModelForCausalLM.from_config(config)).to(hardware)
    words = torch.randint(64, (3, 75), device=hardware)  # the last chunk is padded
    ours, explanation = compiled(model, {"library_calls": False})

    def gradients(runner):
        model.zero_grad()
        with torch.backends.cudnn.flags(allow_tf32=False):
            runner(input_ids=words, labels=words, use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    got, again, want = map(gradients, (ours, ours, model))
    assert not left(explanation), explanation
    assert all(map(torch.equal, got, again))
    for mine, theirs in zip(got, want, strict=True):
        assert (mine - theirs).norm() <= 1e-4 * theirs.norm()


def losses(runner, model, batches, rate):
    optimizer, found = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate), []
    torch.manual_seed(1)
    for batch in batches:
        loss = runner(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found)


def follows(model, batches, rate, **settings):
    """Our losses, after checking them against eager's; and what ran."""
    eager = copy.deepcopy(model)
    ours, explanation = compiled(model, **settings)
    got, want = losses(ours, model, batches, rate), losses(eager, eager, batches, rate)
    print(f"loss {got[0]:.4f} to {got[-1]:.4f}, at most {((got - want) / want).abs().max():.1e} from eager's")
    torch.testing.assert_close(got, want, rtol=2e-4, atol=0)
    return got, explanation


@pytest.mark.sampled(0)
def test_twenty_training_steps_follow_eager(load):
    got, explanation = follows(load("distilbert/distilgpt2").eval(), [text(24), text(24)] * 10, 1e-4)
    assert got[-2] < got[0] and left(explanation) <= THEIRS


# Dynamo itself fails on math.pi inside a checkpointed layer if floats are dynamic, whatever the back end.
@torch._dynamo.config.patch(specialize_float=True)
def test_lora_with_checkpointing_dropout_and_varying_lengths(load, thorough):
    if not thorough:
        pytest.skip("runs with --thorough")
    peft = pytest.importorskip("peft")
    base = load("distilbert/distilgpt2", num_hidden_layers=1)  # Dynamo is slow to trace each with dynamic sizes
    base.gradient_checkpointing_enable({"use_reentrant": False})
    base.config.use_cache, base.loss_type = False, "ForCausalLM"
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM")).train()
    batches, twin = [text(length, rows=3) for length in (17, 31, 12, 40, 23, 17, 9, 28)], copy.deepcopy(model)
    want, explanation = follows(model, batches, 1e-3, dynamic=True, options={"eager_random": True})
    assert left(explanation) <= THEIRS | {"native_dropout", "run_and_save_rng_state", "run_with_rng_state"}
    assert explanation.kernels and len(explanation._graphs) < len(batches)

    # With our own dropout, the masks differ, and so the losses do by a little.
    torch.compiler.reset()
    ours, explanation = compiled(twin, dynamic=True)
    torch.testing.assert_close(losses(ours, twin, batches, 1e-3), want, rtol=0.08, atol=0)
    assert left(explanation) <= THEIRS
