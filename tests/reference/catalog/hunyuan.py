from catalog import PIXELS, Row, text
from catalog.layer_lists import add_mtp_within, in_turn, published

NTK = {"rope_type": "dynamic", "rope_theta": 10000.0, "alpha": 1000.0, "factor": 1.0}
# The reference accepts only the published context, and takes its end token from `eod_token_id`.
DENSE = text(head_dim=16, rope_parameters=NTK, max_position_embeddings=262144, eod_token_id=2)
MOE = DENSE | {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
MOE |= {"head_dim": 128, "num_experts": 4, "moe_topk": 2}
HY3 = text(head_dim=32, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
OCR = DENSE | {"rope_parameters": NTK | {"rope_type": "xdrope", "xdrope_section": [2, 2, 2, 2]}}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
VISION |= {"num_attention_heads": 2, "max_image_size": 32, "patch_size": 4}
FILES = {"preprocessor_config.json": PIXELS | {"min_pixels": 256, "max_pixels": 4096}}

ROWS = {
    "dense": Row("HunYuanDenseV1ForCausalLM", DENSE),
    "moe": Row(
        "HunYuanMoEV1ForCausalLM",
        MOE,
        prepare=published(
            moe_topk=[2, 2], moe_intermediate_size=[96, 96], num_shared_expert=[1, 1]
        ),
        # Its own way needs the publisher's code for the tokenizer.
        reference_flags={"set_vocab": lambda converter: converter._set_vocab_gpt2()},
    ),
    "hy3": Row(
        "HYV3ForCausalLM",
        HY3,
        prepare=in_turn(
            published(num_nextn_predict_layers=1),
            add_mtp_within("model.layers.1.", "model.layers.2.", "final_layernorm"),
        ),
    ),
    "ocr": Row(
        "HunYuanVLForConditionalGeneration",
        {"text_config": OCR, "vision_config": VISION},
        files=FILES,
        senses=("image",),
        back=False,
    ),
}
