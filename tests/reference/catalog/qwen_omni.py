from catalog import Row, add_tokens, text
from catalog.qwen import EXPERTS
from catalog.qwen_vl import QWEN3_TEXT, QWEN3_VISION

AUDIO = {"d_model": 32, "encoder_ffn_dim": 48, "encoder_layers": 4, "encoder_attention_heads": 2}
AUDIO |= {"downsample_hidden_size": 4, "output_dim": 64}
MARKS = add_tokens("<|vision_start|>", "<|vision_end|>", "<|audio_start|>", "<|audio_end|>")
THINKER = {"text_config": QWEN3_TEXT | EXPERTS, "audio_config": AUDIO}
THINKER |= {"vision_config": QWEN3_VISION}
TOKENS = {"eos_token_id": 2, "pad_token_id": 0}

ROWS = {
    "omni": Row(
        "Qwen3OmniMoeForConditionalGeneration",
        {"thinker_config": THINKER, "enable_audio_output": False},
        "qwen2",
        prepare=MARKS,
        differs={
            "projector": "it has no names for the vision encoder's tensors",
            "*.n_deepstack_layers": "it writes 0, which no projector with a deepstack fits",
        },
        expected=lambda model, ids: model.thinker(input_ids=ids).logits,
        senses=("image", "audio"),
        back=False,
    ),
    "asr": Row(
        "Qwen3ASRForConditionalGeneration",
        {"text_config": text(head_dim=32), "audio_config": AUDIO} | TOKENS,
        "qwen2",
        prepare=MARKS,
        differs={
            "projector": "it knows only the publisher's first layout",
            "*.rope.dimension_sections": "it leaves the key out, and llama.cpp needs it",
            "tokenizer.chat_template": "ours is worded differently",
        },
        senses=("audio",),
        back=False,
    ),
}
