from catalog import Row, text

ENCODER = {"hidden_size": 16, "depths": [1, 2, 1], "downsampling_ratios": [8, 10]}
SETTINGS = {
    "text_config": text(model_type="qwen2"),
    "acoustic_tokenizer_encoder_config": ENCODER,
    "semantic_tokenizer_encoder_config": ENCODER | {"hidden_size": 24},
}

ROWS = {
    "vibevoice-asr": Row(
        "VibeVoiceAsrForConditionalGeneration",
        SETTINGS,
        "qwen2",
        differs={"tokenizer.chat_template": "ours gives the same prompt in other words"},
        senses=("audio",),
    )
}
