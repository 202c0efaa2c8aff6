"""Changes to a text model's config, one setting at a time, that leave its tensors as they are."""

import re

# Settings for training, and numbers that name tokens.
IDLE = re.compile("drop|initializer|rescale_|token_i|use_cache|aux_loss|output_|jitter|summary_")
# Whole numbers that give no tensor its shape.
COUNTS = ["num_experts_per_tok", "n_group", "topk_group", "index_topk", "chunk_size"]
OPTIONAL = [*COUNTS, "rope_parameters", "sliding_window", "layer_types", "query_pre_attn_scalar"]
CONTEXT = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN = CONTEXT | {"rope_type": "yarn"}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": CONTEXT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": YARN,
    "yarn.no_context": {"rope_type": "yarn", "factor": 4.0},
    "yarn.attention_factor": YARN | {"attention_factor": 1.5},
    "yarn.beta_fast": YARN | {"beta_fast": 2.0, "beta_slow": 0.1},
    "yarn.mscale": YARN | {"mscale": 3.0},
    "yarn.mscale_all_dim": YARN | {"mscale": 3.0, "mscale_all_dim": 1.0},
    "yarn.truncate": YARN | {"truncate": False},
}


def with_rope(config, change):
    """A model may have a RoPE for each kind of layer. Only that of full attention is changed."""
    rope = config["rope_parameters"]
    if "full_attention" in rope:
        return {"rope_parameters": rope | {"full_attention": change(rope["full_attention"] or {})}}
    return {"rope_parameters": change(rope)}


def rope_changes(config):
    def unscaled(rope):
        kept = ["rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"]
        kept += ["llama_4_scaling_beta"]
        return {key: rope[key] for key in kept if key in rope} | {"rope_type": "default"}

    yield "unscaled", with_rope(config, unscaled)
    if "full_attention" not in config["rope_parameters"]:
        older = unscaled(config["rope_parameters"]) | {"rope_theta": 50.0}
        yield "base in rope_scaling", {"rope_parameters": ..., "rope_scaling": older}
        bare = {key: value for key, value in older.items() if key != "rope_theta"}
        yield "no rope_theta", {"rope_parameters": bare}
    yield "rope_theta", with_rope(config, lambda rope: rope | {"rope_theta": 50.0})
    for name, scaling in ROPES.items():
        yield name, with_rope(config, lambda rope, scaling=scaling: unscaled(rope) | scaling)
    for share in [0.5, 1.0]:
        part = {"partial_rotary_factor": share}
        yield f"rotary {share}", part | with_rope(config, lambda rope, part=part: rope | part)


def changes(config):
    """Each has a name, and new values for some fields of `config`. A `...` removes one."""
    config = config.get("text_config") or config
    yield "nothing", {}
    for key, value in config.items():
        if IDLE.search(key) or key == "tie_word_embeddings":
            continue
        if isinstance(value, bool | float) or key in OPTIONAL:
            yield f"no {key}", {key: ...}
        if isinstance(value, bool):
            yield key, {key: not value}
        elif isinstance(value, float):
            yield key, {key: 0.1 if "eps" in key else value / 3 or 0.5}
        elif key in COUNTS and value:
            yield key, {key: 1 if value > 1 else 2}
        elif re.search("softcapping|clip_qkv", key):
            yield key, {key: 0.5}
        elif re.search("_act$|activation", key):
            yield key, {key: "relu"}
    if "use_bidirectional_attention" in config:
        yield "bidirectional", {"use_bidirectional_attention": True}
    kinds = config.get("layer_types") or []
    if "sliding_window" in config:
        window = {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 0}
        window = {key: value for key, value in window.items() if key in config}
        yield "sliding_window", window
        if kinds and set(kinds) <= {"sliding_attention", "full_attention"}:
            yield "layer_types", window | {"layer_types": kinds[::-1]}
            yield "all slide", window | {"layer_types": ["sliding_attention"] * len(kinds)}
    if config.get("rope_parameters"):
        yield from rope_changes(config)


def changed(config, change):
    if config.get("text_config"):
        return config | {"text_config": changed(config["text_config"], change)}
    return {key: value for key, value in (config | change).items() if value is not ...}
