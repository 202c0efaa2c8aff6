from catalog import Row, add_tokens, text

TEXT = text(num_hidden_layers=4, head_dim=16, intermediate_size=32, intermediate_size_mlp=96)
# Scout's two bands meet, so that no frequency lies between them.
BANDS = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 64}
BANDS |= {"factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
SCOUT = TEXT | {"num_local_experts": 12, "rope_parameters": BANDS}
MAVERICK = TEXT | {"num_local_experts": 128, "use_qk_norm": False, "interleave_moe_layer_step": 4}
VISION = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 64, "patch_size": 8}
VISION |= {"projector_input_dim": 48, "projector_output_dim": 48, "vision_output_dim": 48}
MARKS = ["image_start", "image_end", "image", "tile_x_separator", "tile_y_separator"]

ROWS = {
    "scout": Row(
        "Llama4ForConditionalGeneration",
        {"text_config": SCOUT, "vision_config": VISION},
        "gpt-4o",
        prepare=add_tokens(*(f"<|{mark}|>" for mark in MARKS)),
        differs={"projector": "the reference puts each layer's second norm after its attention"},
        senses=("image",),
        flags=("--allow-loss", "tile_order"),
    ),
    "maverick": Row("Llama4ForCausalLM", MAVERICK, "gpt-4o"),
}
