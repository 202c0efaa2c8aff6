import tiny_models as tiny

from catalog import Row, text
from catalog.pixtral import SEEING, VISION

LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16}
INDEXER = {"index_head_dim": 64, "index_n_heads": 16, "index_topk": 8}
TEXT = text(**tiny.ROUTED, **LATENT, **INDEXER, num_hidden_layers=5, num_key_value_heads=4) | {
    "no_rope_layers": [1, 1, 0, 1, 0],
    "kv_source_layers": [0, 0, 2, 3, 2],
    "indexer_types": ["full", "shared", "full", "shared", "full"],
    "rope_parameters": tiny.YARN | {"rope_theta": 1e4, "attention_factor": 1.0},
    "final_logit_softcapping": 3.0,
}

ROWS = {
    "mistral-large4": Row(
        "MistralLarge4ForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION | {"hidden_act": "silu"}},
        no_reference="it reads only Mistral's own layout, with params.json",
        differs={"projector": "the reference converts none for this class"},
        back=False,
        **SEEING,
    )
}
