"""Whole models with random weights. Each function returns the model, and a function that computes its loss."""

import torch
import torch.nn.functional as F
from torch import nn

#: A dropout rate that costs as much as any other, but is so small that results can be compared with eager's.
DROPOUT = 1e-9


def tokens(vocabulary, batch, length):
    return torch.randint(vocabulary, (batch, length), device="cuda")


def language_model(config, batch, length, **options):
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    words = tokens(config.vocab_size, batch, length)
    return model, lambda m: m(input_ids=words, labels=words, use_cache=False).loss


def gpt2():
    import transformers

    return language_model(transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), 16, 1024)


def llama_config(layers=8):
    import transformers

    return transformers.LlamaConfig(
        vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=layers,
        num_attention_heads=32, num_key_value_heads=8,
    )  # fmt: skip


def image_model(name, batch=128, **options):
    import timm

    model = timm.create_model(name, **options).to(memory_format=torch.channels_last)
    images = torch.randn(batch, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    return model, lambda m: m(images).float().square().mean()


def bert():
    import transformers

    model, words = (
        transformers.BertForMaskedLM(
            transformers.BertConfig(hidden_dropout_prob=DROPOUT, attention_probs_dropout_prob=DROPOUT)
        ),
        tokens(30522, 32, 512),
    )
    return model, lambda m: m(input_ids=words, labels=words).loss


def t5():
    import transformers

    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(decoder_start_token_id=0, dropout_rate=DROPOUT)
    )
    source, target = tokens(32128, 32, 512), tokens(32128, 32, 128)
    return model, lambda m: m(input_ids=source, labels=target, use_cache=False).loss


class DiffusionBlock(nn.Module):
    """One level of a latent diffusion U-Net: a residual block with a time embedding, then self- and cross-attention."""

    def __init__(self, width=640, heads=10, text=1024, time=1280):
        super().__init__()
        self.heads = heads
        self.groups = nn.ModuleList(nn.GroupNorm(32, width) for _ in range(3))
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.queries = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(2))
        self.others = nn.ModuleList(nn.Linear(source, 2 * width, bias=False) for source in (width, text))
        self.outs = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.time, self.up, self.down = nn.Linear(time, width), nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def attend(self, which, x, source):
        projections = (self.queries[which](x), *self.others[which](source).chunk(2, -1))
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in projections)
        return self.outs[which](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x, time, text):
        h = self.convs[0](F.silu(self.groups[0](x))) + self.time(F.silu(time))[..., None, None]
        x = x + self.convs[1](F.silu(self.groups[1](h)))
        h = self.outs[2](self.groups[2](x).flatten(2).transpose(1, 2))
        h = h + self.attend(0, normed := self.norms[0](h), normed)
        h = h + self.attend(1, self.norms[1](h), text)
        value, gate = self.up(self.norms[2](h)).chunk(2, -1)
        h = h + self.down(value * F.gelu(gate))
        return x + self.outs[3](h).transpose(1, 2).reshape(x.shape)


def diffusion():
    x, time, text = (torch.randn(shape, device="cuda") for shape in [(16, 640, 48, 48), (16, 1280), (16, 77, 1024)])
    return DiffusionBlock(), lambda m: m(x, time, text).float().square().mean()


def qwen2():
    import transformers

    config = transformers.Qwen2Config(
        vocab_size=151936, hidden_size=896, intermediate_size=4864, num_hidden_layers=8,
        num_attention_heads=14, num_key_value_heads=2, tie_word_embeddings=True,
    )  # fmt: skip
    return language_model(config, 8, 1024)


def whisper():
    import transformers

    sizes = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    model = transformers.WhisperModel(transformers.WhisperConfig(**sizes)).encoder
    sound = torch.randn(16, 80, 3000, device="cuda")
    return model, lambda m: m(sound).last_hidden_state.float().abs().mean()


def qwen3_moe():
    import transformers

    config = transformers.Qwen3MoeConfig(
        vocab_size=32000, hidden_size=2048, moe_intermediate_size=768, num_experts=32, num_experts_per_tok=4,
        num_hidden_layers=3, num_attention_heads=16, num_key_value_heads=4,
    )  # fmt: skip
    return language_model(config, 4, 2048, dtype=torch.bfloat16)


def mamba2():
    import transformers

    config = transformers.Mamba2Config(
        vocab_size=32000, hidden_size=768, num_heads=24, head_dim=64, n_groups=1, state_size=64, chunk_size=64,
        num_hidden_layers=3,
    )  # fmt: skip
    return language_model(config, 4, 1024)


def graphsage(nodes=200_000, edges=4_000_000, width=128):
    import torch_geometric

    x, index = torch.randn(nodes, width, device="cuda"), torch.randint(nodes, (2, edges), device="cuda")
    return torch_geometric.nn.GraphSAGE(width, width, 3), lambda m: m(x, index).float().square().mean()


MAIN = {
    "gpt2 train": gpt2,
    "llama train": lambda: language_model(llama_config(), 4, 2048),
    "resnet50 train": lambda: image_model("resnet50"),
    "vit-base infer": lambda: image_model("vit_base_patch16_224"),
}
OTHERS = {
    "bert train": bert,
    "t5-small train": t5,
    "convnext-tiny train": lambda: image_model("convnext_tiny"),
    "diffusion train": diffusion,
    "swin-tiny train": lambda: image_model("swin_tiny_patch4_window7_224", 64, drop_path_rate=0),
    "mobilenetv2 train": lambda: image_model("mobilenetv2_100"),
    "qwen2 train": qwen2,
    "whisper-encoder infer": whisper,
}
IRREGULAR = {"qwen3-moe train": qwen3_moe, "mamba2 train": mamba2, "graphsage train": graphsage}
SUITES = {"main": MAIN, "others": OTHERS, "irregular": IRREGULAR}
MODELS = MAIN | OTHERS | IRREGULAR
