import tiny_models as tiny
import torch

from catalog import Row, noise, text

MIXER = {"mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 8}
NEMOTRON = text(num_hidden_layers=..., head_dim=32, chunk_size=8, norm_eps=1e-5) | MIXER
MOE = NEMOTRON | {"hybrid_override_pattern": "ME*E", "n_routed_experts": 4}
MOE |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
MOE |= {"routed_scaling_factor": 2.5}


def add_mtp_layer(folder):
    """transformers has none. It has the modules of the last two layers, and four more."""

    def add(weights):
        shapes = {"0.enorm.weight": [64], "0.hnorm.weight": [64], "0.eh_proj.weight": [64, 128]}
        shapes["1.final_layernorm.weight"] = [64]
        for name, tensor in weights.items():
            for index, prefix in enumerate(["backbone.layers.2.", "backbone.layers.3."]):
                if name.startswith(prefix):
                    shapes[f"{index}.{name.removeprefix(prefix)}"] = tensor.shape
        added = {f"mtp.layers.{name}": noise(name, shape) for name, shape in shapes.items()}
        return weights | {name: tensor.to(torch.bfloat16) for name, tensor in added.items()}

    tiny.edit_weights(folder, add)


def as_published(folder):
    """With no `model_type`, the reference reads the config without transformers' defaults.

    Those have experts, which makes it take any model for one with experts.
    """
    dropped = ("model_type", "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
    pattern = {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4}
    tiny.edit_json(folder / "config.json", (*dropped, "layers_block_type"), **pattern)


ROWS = {
    "dense": Row(
        "NemotronHForCausalLM", NEMOTRON | {"hybrid_override_pattern": "M-*-"}, prepare=as_published
    ),
    "moe": Row("NemotronHForCausalLM", MOE),
    "latent_with_mtp": Row(
        "NemotronHForCausalLM",
        MOE | {"moe_latent_size": 32, "num_nextn_predict_layers": 1},
        prepare=add_mtp_layer,
        differs={"blk.4.ffn_gate_inp.weight": "the reference narrows only this router from F32"},
    ),
}
