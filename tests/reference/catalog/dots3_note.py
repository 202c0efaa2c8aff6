import json

import tiny_models as tiny

from catalog import PIXELS, Row, add_tokens, noise, text
from catalog.deepseek import INDEXER, ROUTED, add_mtp_layer

# As the publisher spells them.
TEXT = text(**tiny.LATENT | ROUTED | INDEXER | {"rope_parameters": ...}) | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-5,
    "moe_shared_expert_intermediate_size": 32,
    "apply_mla_qkv_lora_rescale": True,
    "rope_theta": 2000.0,
    "sliding_window_size": 9,
    "swa_rope_theta": 300.0,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_q_lora_rank": 48,
    "swa_kv_lora_rank": 40,
    "swa_head_dim": 48,
    "swa_qk_nope_head_dim": 40,
    "swa_qk_rope_head_dim": 8,
    "swa_v_head_dim": 24,
}
VISION = {"embed_dim": 32, "adapter_in_dim": 32, "adapter_out_dim": 64, "intermediate_size": 48}
VISION |= {"num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
VISION |= {"moe_intermediate_size": 16, "pyramid_num_routed": [-1, 3, 4]}
WHISPER = {"d_model": 32, "encoder_ffn_dim": 48, "encoder_layers": 2}
WHISPER |= {"encoder_attention_heads": 2, "num_mel_bins": 128}
AUDIO = {"whisper_config": WHISPER, "downsample_hidden_size": 4}
AUDIO |= {"whisper_adapter_in_dim": 32, "whisper_adapter_out_dim": 64}
LIMITS = {"min_pixels": 256, "max_pixels": 4096}
MARKS = add_tokens(
    "<|endofassistant|>", "<|img|>", "<|endofimg|>", "<|audio_comp_start|>", "<|audio_comp_end|>"
)


def publish(folder):
    """Without `model_type`, the reference reads the settings as they are, and finds its own."""
    config = TEXT | {"architectures": ["Dots3NoteForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    add_mtp_layer(folder, like=0)
    embeddings = {"model.mtp.embed_tokens.weight": noise("mtp", (640, 64)).bfloat16()}
    tiny.edit_weights(folder, lambda weights: weights | embeddings)
    MARKS(folder)


ROWS = {
    "published": Row(
        "Dots3NoteForCausalLM",
        TEXT,
        "qwen2",
        publish,
        differs={
            f"*.indexer.{name}.*": "the reference leaves the rows paired as llama.cpp does not"
            for name in ("attn_q_b", "attn_k", "k_norm")
        },
        back=False,
    ),
    "saved": Row(
        "Dots3NoteForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION, "audio_config": AUDIO},
        "qwen2",
        MARKS,
        files={"preprocessor_config.json": PIXELS | LIMITS},
        no_reference="it reads only the publisher's settings, which transformers does not save",
        differs={"projector": "likewise"},
        senses=("image", "audio"),
        back=False,
    ),
}
