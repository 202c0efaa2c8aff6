from catalog import Row, add_tokens, text

TEXT = text(num_hidden_layers=5, head_dim=32, sliding_window=8)
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "patch_size": 8, "pos_emb_height": 4, "pos_emb_width": 4}
SETTINGS = {"text_config": TEXT, "vision_config": VISION}
SETTINGS |= {"out_hidden_size": 128, "projector_hidden_size": 48}
MUSE = {"tokenizer": "gpt-4o", "prepare": add_tokens("<|eot|>"), "back": False}

ROWS = {
    "muse-glimmer": Row("MuseGlimmerForConditionalGeneration", SETTINGS, senses=("image",), **MUSE)
}
