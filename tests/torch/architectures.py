"""Tiny configurations of 40 architectures. The list was fixed before any of them was compiled.

Each builder takes its library's module, and returns a model and the keyword arguments of a call.
"""

import dataclasses

import torch

#: By name: the library, and the builder.
ARCHITECTURES = {}


def from_library(library):
    def register(builder):
        ARCHITECTURES[builder.__name__] = library, builder
        return builder

    return register


transformers, timm, diffusers = map(from_library, ("transformers", "timm", "diffusers"))

LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = LAYERS | TOKENS | {"num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
#: In float32, the default is a custom op of transformers, since Dynamo traces `grouped_mm` only in bfloat16.
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "experts_implementation": "batched_mm"}
SEQ2SEQ = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}


def model_of(kind, **settings):
    return kind(kind.config_class(**settings))


def text(length=12):
    """Two rows, of which the second is padded."""
    tokens, mask = torch.randint(3, 96, (2, length)), torch.ones(2, length, dtype=torch.long)
    mask[-1, length * 2 // 3 :] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def images(height=32, width=32):
    return torch.randn(2, 3, height, width)


@transformers
def llama(lib):
    return model_of(lib.LlamaForCausalLM, **DECODER), text()


@transformers
def gpt2(lib):
    return model_of(lib.GPT2LMHeadModel, n_embd=32, n_layer=1, n_head=2, use_cache=False, **TOKENS), text()


@transformers
def gemma3(lib):
    settings = DECODER | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    return model_of(lib.Gemma3ForCausalLM, **settings, sliding_window=6, final_logit_softcapping=30.0), text()


@transformers
def qwen3_moe(lib):
    return model_of(lib.Qwen3MoeForCausalLM, **DECODER, **EXPERTS, num_experts=4, output_router_logits=True), text()


@transformers
def deepseek_v3(lib):
    latent = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    routing = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
    settings = LAYERS | TOKENS | EXPERTS | latent | routing
    return model_of(lib.DeepseekV3ForCausalLM, **settings, num_key_value_heads=2, use_cache=False), text()


@transformers
def llama4(lib):
    settings = DECODER | {"num_hidden_layers": 2, "no_rope_layers": [1, 0], "interleave_moe_layer_step": 2}
    settings |= {"num_local_experts": 4, "intermediate_size_mlp": 48, "attention_chunk_size": 8}
    return model_of(lib.Llama4ForCausalLM, **settings), text()


@transformers
def mamba(lib):
    settings = TOKENS | {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 1, "use_cache": False}
    return model_of(lib.MambaForCausalLM, **settings), text(6)


@transformers
def bert(lib):
    return model_of(lib.BertForMaskedLM, **LAYERS, **TOKENS), text()


@transformers
def modernbert(lib):
    settings = LAYERS | TOKENS | {"num_hidden_layers": 2, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}
    return model_of(lib.ModernBertForMaskedLM, **settings), text()


@transformers
def deberta_v2(lib):
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    settings = LAYERS | TOKENS | relative | {"pooler_hidden_size": 32, "norm_rel_ebd": "layer_norm"}
    return model_of(lib.DebertaV2ForSequenceClassification, **settings), text() | {"labels": torch.tensor([0, 1])}


@transformers
def t5(lib):
    settings = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return model_of(lib.T5ForConditionalGeneration, **settings, vocab_size=96, use_cache=False), text()


@transformers
def clip(lib):
    towers = {"text_config": LAYERS | TOKENS, "vision_config": LAYERS | {"image_size": 32, "patch_size": 8}}
    inputs = {"input_ids": text()["input_ids"], "pixel_values": images(), "return_loss": True}
    return model_of(lib.CLIPModel, **towers, projection_dim=16), inputs


@transformers
def dinov2(lib):
    """The image is not of the configured size, so the position embeddings are resized."""
    model = model_of(lib.Dinov2ForImageClassification, **LAYERS, image_size=32, patch_size=8)
    return model, {"pixel_values": images(40, 24), "labels": torch.tensor([0, 1])}


@transformers
def swin(lib):
    settings = {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
    return model_of(lib.SwinForImageClassification, **settings), {"pixel_values": images()}


@transformers
def segformer(lib):
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32], "patch_sizes": [7, 3]}
    stages |= {"strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "num_encoder_blocks": 2}
    model = model_of(lib.SegformerForSemanticSegmentation, **stages, decoder_hidden_size=16, num_labels=5)
    return model, {"pixel_values": images(), "labels": torch.randint(5, (2, 32, 32))}


@transformers
def dpt(lib):
    neck = {"backbone_out_indices": [0, 1], "reassemble_factors": [2, 0.5], "neck_hidden_sizes": [8, 16]}
    settings = LAYERS | neck | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8, "fusion_hidden_size": 16}
    return model_of(lib.DPTForDepthEstimation, **settings), {"pixel_values": images()}


@transformers
def deformable_detr(lib):
    stages = {"hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic", "out_indices": [1, 2]}
    settings = SEQ2SEQ | {"backbone_config": lib.ResNetConfig(embedding_size=16, **stages), "d_model": 64}
    settings |= {"decoder_layers": 2, "num_queries": 5, "num_feature_levels": 2}
    model = model_of(lib.DeformableDetrForObjectDetection, **settings)
    return model, {"pixel_values": images()}


@transformers
def sam(lib):
    sizes = {"image_size": 32, "patch_size": 8}
    vision = LAYERS | sizes | {"num_hidden_layers": 2, "window_size": 3, "global_attn_indexes": [1], "mlp_dim": 48}
    model = model_of(
        lib.SamModel,
        vision_config=vision | {"output_channels": 32, "num_pos_feats": 16, "initializer_range": 0.02},
        prompt_encoder_config=sizes | {"hidden_size": 32},
        mask_decoder_config=LAYERS | {"mlp_dim": 48, "iou_head_hidden_dim": 32},
    )
    return model, {"pixel_values": images(), "input_points": torch.rand(2, 1, 2, 2) * 32}


@transformers
def whisper(lib):
    settings = SEQ2SEQ | TOKENS | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16}
    model = model_of(lib.WhisperForConditionalGeneration, **settings, decoder_start_token_id=1, use_cache=False)
    return model, {"input_features": torch.randn(2, 8, 20), "labels": text()["labels"]}


@transformers
def wav2vec2(lib):
    features = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    return model_of(lib.Wav2Vec2ForCTC, **LAYERS, **features, **positions), {"input_values": torch.randn(2, 160)}


@timm
def resnet(lib):
    settings = {"layers": (1, 1, 1, 1), "channels": (4, 4, 8, 8), "stem_width": 8}
    return lib.create_model("resnet50d", **settings, num_classes=10), {"x": images(96, 96)}


@timm
def densenet(lib):
    return lib.create_model("densenet121", growth_rate=8, block_config=(2, 2), num_classes=10), {"x": images()}


def efficient_blocks(lib, stages):
    return lib.models._efficientnet_builder.decode_arch_def([[block] for block in stages])


@timm
def efficientnet(lib):
    blocks = efficient_blocks(lib, ["ds_r1_k3_s1_e1_c8_se0.25", "ir_r2_k5_s2_e4_c16_se0.25"])
    settings = {"stem_size": 8, "num_features": 32, "pad_type": "same", "act_layer": torch.nn.SiLU}
    return lib.models.EfficientNet(blocks, **settings, num_classes=10), {"x": images()}


@timm
def mobilenetv3(lib):
    blocks = efficient_blocks(lib, ["ds_r1_k3_s1_e1_c8_nre", "ir_r1_k5_s2_e3_c16_se0.25", "cn_r1_k1_s1_c32"])

    def excite(*args, **kwargs):
        return lib.models._efficientnet_blocks.SqueezeExcite(*args, gate_layer="hard_sigmoid", **kwargs)

    settings = {"stem_size": 8, "num_features": 32, "act_layer": torch.nn.Hardswish, "se_layer": excite}
    return lib.models.MobileNetV3(blocks, **settings, num_classes=10), {"x": images()}


@timm
def regnet(lib):
    config = lib.models.regnet.RegNetCfg(depth=4, w0=8, wa=8.0, wm=1.4, group_size=4, se_ratio=0.25, stem_width=8)
    return lib.models.RegNet(config, num_classes=10), {"x": images(64, 64)}


@timm
def nfnet(lib):
    small = {"depths": (1, 1), "channels": (16, 32), "stem_chs": 16, "group_size": 8, "num_features": 32}
    config = dataclasses.replace(lib.models.nfnet.model_cfgs["dm_nfnet_f0"], **small)
    return lib.models.NormFreeNet(config, num_classes=10), {"x": images()}


@timm
def convnext_v2(lib):
    model = lib.create_model("convnextv2_tiny", depths=(1, 1, 0, 0), dims=(16, 32, 32, 32), num_classes=10)
    return model, {"x": images(64, 64)}


@timm
def vit(lib):
    settings = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 1, "num_heads": 2, "dynamic_img_size": True}
    return lib.create_model("vit_tiny_patch16_224", **settings, num_classes=10), {"x": images(24, 40)}


@timm
def eva02(lib):
    settings = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 1, "num_heads": 3}
    return lib.create_model("eva02_tiny_patch14_224", **settings, num_classes=10), {"x": images()}


@timm
def maxvit(lib):
    config = lib.models.maxxvit.model_cfgs["maxvit_tiny_tf"]
    windows = dataclasses.replace(config.transformer_cfg, dim_head=16, window_size=(4, 4), grid_size=(4, 4))
    small = {"embed_dim": (32,), "depths": (1,), "block_type": ("M",), "stem_width": 16, "head_hidden_size": 32}
    config = dataclasses.replace(config, **small, transformer_cfg=windows)
    return lib.models.MaxxVit(config, img_size=32, num_classes=10), {"x": images()}


@timm
def mobilevit(lib):
    """The feature map's size is odd, so the block resizes it to whole patches and back."""
    blocks = lib.models.mobilevit._mobilevit_block(1, 16, 2, transformer_dim=32, transformer_depth=1, patch_size=2)
    config = dataclasses.replace(lib.models.mobilevit.model_cfgs["mobilevit_xxs"], blocks=blocks, num_features=32)
    return lib.models.ByobNet(config, num_classes=10), {"x": images(28, 28)}


@timm
def volo(lib):
    stages = {"layers": (1, 1), "embed_dims": (16, 32), "num_heads": (2, 2), "post_layers": ("ca",)}
    return lib.models.VOLO(**stages, img_size=32, stem_hidden_dim=8, num_classes=10), {"x": images()}


@timm
def mlp_mixer(lib):
    return lib.models.MlpMixer(img_size=32, patch_size=8, num_blocks=1, embed_dim=32, num_classes=10), {"x": images()}


STAGES = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16}


@diffusers
def unet_2d_condition(lib):
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
    blocks |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
    model = lib.UNet2DConditionModel(**STAGES, **blocks, cross_attention_dim=16, attention_head_dim=2)
    latents, prompt = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 16)
    return model, {"sample": latents, "timestep": torch.tensor([3, 40]), "encoder_hidden_states": prompt}


@diffusers
def autoencoder_kl(lib):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return lib.AutoencoderKL(**STAGES, **blocks), {"sample": images(8, 8)}


@diffusers
def dit(lib):
    model = lib.DiTTransformer2DModel(**HEADS, sample_size=8, num_embeds_ada_norm=10)
    conditions = {"timestep": torch.tensor([3, 40]), "class_labels": torch.tensor([1, 7])}
    return model, {"hidden_states": torch.randn(2, 4, 8, 8), **conditions}


@diffusers
def flux(lib):
    settings = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (4, 6, 6)}
    model = lib.FluxTransformer2DModel(**HEADS, **settings, in_channels=8, num_single_layers=1)
    places = {"img_ids": torch.randint(4, (12, 3)).float(), "txt_ids": torch.zeros(5, 3)}
    prompt = {"encoder_hidden_states": torch.randn(2, 5, 16), "pooled_projections": torch.randn(2, 16)}
    return model, {"hidden_states": torch.randn(2, 12, 8), "timestep": torch.rand(2) / 20, **places, **prompt}


@diffusers
def qwen_image(lib):
    settings = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 16, "axes_dims_rope": (4, 6, 6)}
    prompt = {"encoder_hidden_states": torch.randn(2, 5, 16), "encoder_hidden_states_mask": text(5)["attention_mask"]}
    inputs = {"hidden_states": torch.randn(2, 12, 16), "timestep": torch.rand(2) / 20, "img_shapes": [(1, 3, 4)] * 2}
    return lib.QwenImageTransformer2DModel(**HEADS, **settings), inputs | prompt


@diffusers
def wan(lib):
    settings = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 48}
    conditions = {"timestep": torch.tensor([3, 40]), "encoder_hidden_states": torch.randn(2, 5, 16)}
    model = lib.WanTransformer3DModel(**HEADS, **settings, rope_max_seq_len=16)
    return model, {"hidden_states": torch.randn(2, 4, 2, 4, 6), **conditions}


@diffusers
def cogvideox_vae(lib):
    blocks = {"down_block_types": ("CogVideoXDownBlock3D",) * 2, "up_block_types": ("CogVideoXUpBlock3D",) * 2}
    settings = STAGES | {"block_out_channels": (8, 8), "latent_channels": 4, "temporal_compression_ratio": 2}
    return lib.AutoencoderKLCogVideoX(**settings, **blocks), {"sample": torch.randn(1, 3, 5, 8, 8)}
