from catalog import Row, text, tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def as_published(folder):
    tiny.edit_json(folder / "config.json", ["rope_parameters"], rope_theta=5e5, rope_scaling=YARN)


ROWS = {
    "olmo": Row("OlmoForCausalLM", text(clip_qkv=1.5, tie_word_embeddings=True)),
    "olmo2": Row("Olmo2ForCausalLM", text()),
    "olmo3": Row(
        "Olmo3ForCausalLM", text(num_hidden_layers=4, sliding_window=8), prepare=as_published
    ),
    "olmo3-own-base": Row(
        "Olmo3ForCausalLM",
        text(
            sliding_window=8,
            layer_types=[tiny.FULL, tiny.SLIDING],
            rope_parameters={
                kind: {"rope_type": "default", "rope_theta": 500.0}
                for kind in (tiny.FULL, tiny.SLIDING)
            },
        ),
    ),
    "olmoe": Row(
        "OlmoeForCausalLM", text(num_key_value_heads=4, num_experts=12, num_experts_per_tok=3)
    ),
}
