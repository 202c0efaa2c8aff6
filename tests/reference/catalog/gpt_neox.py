from catalog import Row, text, tiny


def as_published(folder):
    """Without a `model_type`, the reference reads the file itself, and so finds `rotary_pct`."""
    dropped = ["model_type", "rope_parameters"]
    tiny.edit_json(folder / "config.json", dropped, rotary_pct=0.5, rotary_emb_base=500)


ROWS = {
    "published": Row(
        "GPTNeoXForCausalLM",
        text(num_key_value_heads=...),
        prepare=as_published,
        differs={
            "*.rope.freq_base": "the reference leaves out the base, and llama.cpp assumes 10000",
            "general.file_type": "the reference leaves it out",
        },
    ),
    "sequential": Row(
        "GPTNeoXForCausalLM",
        text(num_key_value_heads=..., use_parallel_residual=False, rotary_pct=1.0),
        no_reference="it looks for `rotary_pct`, which transformers 5 renames",
    ),
}
