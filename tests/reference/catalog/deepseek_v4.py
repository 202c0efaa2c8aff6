import tiny_models as tiny
import torch

from catalog import Row, noise, text
from catalog.deepseek import INDEXER

# As the publisher spells them.
PUBLISHED = {"compress_ratios": [0, 4, 128], "num_hash_layers": 1, "qk_rope_head_dim": 16}
SETTINGS = text(**INDEXER | PUBLISHED, intermediate_size=..., num_key_value_heads=1) | {
    "num_hidden_layers": 3,
    "head_dim": 64,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "index_topk": 3,
    "sliding_window": 8,
    "swiglu_limit": 1.5,
    "rope_scaling": tiny.YARN,
}


def fill_table(model):
    """Three different experts for each token."""
    table = model.model.layers[0].mlp.gate.tid2eid
    table.copy_((torch.arange(len(table))[:, None] * 5 + torch.tensor([0, 4, 7])) % 12)


def add_vision(folder):
    """transformers has no class for it."""
    sizes = {"n_layers": 3, "dim": 32, "n_heads": 2, "inter_dim": 48, "patch_size": 4}
    sizes |= {"downsample_ratio": 3, "min_pixels": 576, "max_n_token": 384, "max_wh_ratio": 8}
    tiny.edit_json(folder / "config.json", **{f"vision_{it}": sizes[it] for it in sizes})
    biased = {"vision.patch_embed.proj": (32, 48), "aligner.w1": (64, 288), "aligner.w2": (64, 64)}
    plain = {"vision.norm": (32,)}
    for block in (f"vision.blocks.{layer}" for layer in range(3)):
        biased |= {f"{block}.attn.wqkv": (96, 32), f"{block}.attn.wo": (32, 32)}
        plain |= {f"{block}.mlp.w1": (96, 32), f"{block}.mlp.w2": (32, 48)}
        plain |= {f"{block}.norm1": (32,), f"{block}.norm2": (32,)}
    shapes = {f"{name}.weight": shape for name, shape in (biased | plain).items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    shapes |= {f"image_{it}": (64,) for it in ("start", "end", "pad", "newline")}
    shapes |= {f"model.layers.{layer}.ffn.gate.bias_vl": (12,) for layer in range(3)}
    shapes |= {"model.layers.0.ffn.gate.bias": (12,)}
    added = {name: (noise(name, shape) / 8).bfloat16() for name, shape in shapes.items()}
    tiny.edit_weights(folder, lambda weights: weights | added)


ROWS = {
    "v4": Row(
        "DeepseekV4ForCausalLM",
        SETTINGS,
        "deepseek-v3",
        add_vision,
        files={"preprocessor_config.json": {}},
        senses=("image",),
        adjust=fill_table,
        no_reference="it takes only MXFP4 experts, on which `test_deepseek_v4.py` compares it",
        back=False,
    )
}
