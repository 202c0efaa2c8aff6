from catalog import Row, text

VISION = {"hidden_size": 32, "mlp_ratio": 1.5, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 64, "patch_size": 8, "projection_dim": 64, "num_image_tokens": 64}
CODEBOOK = {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1}
CODEBOOK |= {"latent_channels": 8, "num_embeddings": 16}
DRAWING = CODEBOOK | {"projection_dim": 64, "image_token_embed_dim": 16}

ROWS = {
    "janus": Row(
        "JanusForConditionalGeneration",
        {"text_config": text(model_type="llama"), "vision_config": VISION, "vq_config": DRAWING},
        "deepseek-llm",
        senses=("image",),
    )
}
