import torch
from tiny_models import edit_json, edit_weights

from catalog import Row, noise, text

TEXT = text(intermediate_size=..., num_hidden_layers=4, unpadded_vocab_size=620)
TEXT |= {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2}
TEXT |= {"head_dim": 32, "swa_head_dim": 16}
TEXT |= {"swa_num_attention_heads": 6, "swa_num_key_value_heads": 3}
TEXT |= {"d_rel": 8, "rel_extent": 12, "sliding_window_size": 8, "log_scaling_n_floor": 8}
TEXT |= {"qk_l2_clip_threshold": 3.0, "rel_l2_clip_threshold": 2.0}
TEXT |= {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "n_layers_per_attn_res_block": 2}
LOOP = {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 8, "is_varloop": False}
LOOPED = TEXT | {"n_layers_per_attn_res_block": 1, "loop_config": LOOP}
END_OF_TURN = {"tokenizer.ggml.eot_token_id": "llama.cpp stops at the end token anyway"}
EXPERTS = [f"model.llm.layers.{n}.mlp.experts.w{w}_weight" for n in (0, 1) for w in (13, 2)]
NVFP4 = {"weight_transform": "nvfp4_nearest", "weight_scale_format": "amax_denominator"}
GROUPS = [
    NVFP4 | {"tensors": EXPERTS[:2], "weight_block_shape": [1, 16]},
    {"weight_transform": "mxfp8_nearest", "tensors": EXPERTS[2:], "weight_block_shape": [1, 32]},
]
PACKING = {"quant_method": "inkling2", "model": {"parameter_groups": GROUPS}}
DECODED = {
    "blk.[01].*_exps.weight": "decoded weights are not rounded unless a type is asked for",
    "general.file_type": "the reference states NVFP4, although it has decoded that",
}


def pack(folder):
    """NVFP4 experts in the first layer and MXFP8 in the second, as Inkling-2-Mini has both."""

    def change(weights):
        for name in EXPERTS[:2]:
            experts, rows, columns = weights[name].shape
            codes = noise(name, (experts, rows, columns // 2)) * 591
            weights[name] = (codes.round() % 256).to(torch.uint8)
            scales = 2 + noise(f"{name}_scale", (experts, rows, columns // 16))
            weights[f"{name}_scale"] = scales.to(torch.float8_e4m3fn)
            weights[f"{name}_amax"] = 60 + 10 * noise(f"{name}_amax", [experts])
            weights[f"{name}_outer_scale_denominator"] = torch.tensor([2688.0])
        for name in EXPERTS[2:]:
            experts, rows, columns = weights[name].shape
            weights[name] = noise(name, (experts, rows, columns)).to(torch.float8_e4m3fn)
            exponents = 124 + noise(f"{name}_scale", (experts, rows, columns // 32))
            weights[f"{name}_scale"] = exponents.to(torch.uint8)
        return weights

    edit_weights(folder, change)
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    edit_json(folder / "config.json", quantization_config=settings)


ROWS = {
    "inkling2": Row("Inkling2ForCausalLM", TEXT, differs=END_OF_TURN, back=False),
    "loop": Row(
        "Inkling2LoopForCausalLM",
        LOOPED,
        prepare=pack,
        files={"hf_quant_config.json": PACKING},
        differs=END_OF_TURN | DECODED,
        back=False,
    ),
}
