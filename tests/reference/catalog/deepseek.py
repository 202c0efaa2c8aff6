import json

import tiny_models as tiny

from catalog import Row, noise, text

ROUTED = tiny.ROUTED | {"scoring_func": "sigmoid"}
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
# With fewer heads, many scores would tie at zero.
INDEXER = {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 8}


def add_mtp_layer(folder, without=(), like=-1):
    """Adds what publishers ship and transformers leaves out: a layer `like` another, to draft."""
    config = json.loads((folder / "config.json").read_text())
    sizes = config.get("text_config", config)
    count, hidden = sizes["num_hidden_layers"], sizes["hidden_size"]
    own = {"eh_proj": (hidden, 2 * hidden), "enorm": (hidden,), "hnorm": (hidden,)}
    own |= {"shared_head.norm": (hidden,)}

    def change(weights):
        other = f"layers.{range(count)[like]}."
        names = [name for name in weights if other in name and "model." in name]
        prefix = names[0].split(other)[0] + f"layers.{count}."
        shapes = {name.split(other)[1]: weights[name].shape for name in names}
        shapes |= {f"{name}.weight": shape for name, shape in own.items()}
        kept = [name for name in shapes if not name.startswith(without)]
        return weights | {prefix + name: noise(name, shapes[name]).bfloat16() for name in kept}

    tiny.edit_weights(folder, change)
    sizes["num_nextn_predict_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))


def rename(folder, *pairs):
    """Replaces pieces of the weights' names."""

    def renamed(name):
        for old, new in pairs:
            name = name.replace(old, new)
        return name

    tiny.edit_weights(folder, lambda weights: {renamed(it): weights[it] for it in weights})


ROWS = {
    "v2": Row(
        "DeepseekV2ForCausalLM",
        text(**tiny.FAMILIES["deepseek-v2"][2]),
        "deepseek-llm",
        differs={"deepseek2.attention.q_lora_rank": "without it, llama.cpp loads few depths"},
    ),
    "v3": Row("DeepseekV3ForCausalLM", text(**tiny.LATENT | ROUTED), "deepseek-v3"),
}
