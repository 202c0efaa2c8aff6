from catalog import PIXELS, Row, add_tokens, text

VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
TEXT = text(model_type="llama", architectures=["LlamaForCausalLM"])
SETTINGS = {"text_config": TEXT, "vision_config": VISION, "pad_token_id": 0}
FILES = {"preprocessor_config.json": PIXELS | {"size": {"longest_edge": 64}}}
MARKS = add_tokens("<fake_token_around_image>", "<global-img>")

ROWS = {
    name.lower(): Row(
        f"{name}ForConditionalGeneration", SETTINGS, prepare=MARKS, files=FILES, senses=("image",)
    )
    for name in ("Idefics3", "SmolVLM")
}
