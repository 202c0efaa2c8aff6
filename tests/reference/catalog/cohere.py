import torch

from catalog import Row, noise, text, tiny

NORTH = text(num_hidden_layers=4, head_dim=32, sliding_window=8, sliding_window_pattern=2)
NORTH |= {"num_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 32, "rope_theta": 500.0}
SMALLEST = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def add_zero_biases(folder):
    names = ["self_attn.o_proj.bias", "mlp.down_proj.bias", "input_layernorm.bias"]
    zeros = {f"model.layers.0.{name}": torch.zeros(64, dtype=torch.bfloat16) for name in names}
    tiny.edit_weights(folder, lambda weights: weights | zeros)


def add_mtp_layer(folder):
    def add(weights):
        last = [name for name in weights if ".layers.3." in name]
        shapes = {name.replace(".layers.3.", ".layers.4."): weights[name].shape for name in last}
        own = {"eh_proj": (64, 128), "enorm": (64,), "hnorm": (64,)}
        shapes |= {f"model.layers.4.{name}.weight": shape for name, shape in own.items()}
        return weights | {name: noise(name, shape).bfloat16() for name, shape in shapes.items()}

    tiny.edit_weights(folder, add)
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)


ROWS = {
    "command-r": Row("CohereForCausalLM", text(model_max_length=512)),
    "command-r-plus": Row(
        "CohereForCausalLM",
        text(**SMALLEST, num_key_value_heads=1, num_hidden_layers=64, use_qk_norm=True),
    ),
    "cohere2": Row(
        "Cohere2ForCausalLM", text(num_hidden_layers=4, sliding_window=8, rotary_pct=1.0)
    ),
    "zero-biases": Row(
        "Cohere2ForCausalLM",
        text(sliding_window=8, sliding_window_pattern=2),
        prepare=add_zero_biases,
        no_reference="it fails on any bias, and leaves out the period of full attention",
    ),
    "north": Row(
        "Cohere2MoeForCausalLM",
        NORTH
        | {"first_k_dense_replace": 1, "prefix_dense_intermediate_size": 96, "rms_norm_eps": 1e-6}
        | {"expert_selection_fn": "sigmoid", "norm_topk_prob": False},
        back=False,
    ),
    "shared-experts-and-mtp": Row(
        "Cohere2MoeForCausalLM",
        NORTH | {"num_shared_experts": 2, "norm_topk_prob": False},
        prepare=add_mtp_layer,
        differs={
            "*.expert_weights_norm": "with softmax, transformers always normalizes",
            "*.feed_forward_length": "the reference leaves it out if no layer is dense",
            "*.sliding_window_pattern": "the reference leaves the MTP layer's entry to the default",
        },
        back=False,
    ),
}
