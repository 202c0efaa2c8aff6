from catalog import Row, text

# The reference knows `conv2` only in an encoder of three layers or more.
WHISPER = {"d_model": 16, "encoder_ffn_dim": 64, "encoder_layers": 3}
WHISPER |= {"encoder_attention_heads": 2, "num_mel_bins": 80}
SETTINGS = {"text_config": text(model_type="qwen2"), "audio_config": WHISPER}

ROWS = {
    name.lower(): Row(f"{name}ForConditionalGeneration", SETTINGS, "qwen2", senses=("audio",))
    for name in ("Qwen2Audio", "AudioFlamingo3")
}
