import torch

from catalog import Row, add_tokens, text
from catalog.whisper import WHISPER

# With four frames to a token, as published, llama.cpp miscounts the tokens and aborts.
PAIRWISE = WHISPER | {"encoder_ffn_dim": 32, "encoder_layers": 1}
STREAMING = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "head_dim": 8}
STREAMING |= {"num_attention_heads": 2, "sliding_window": 16}
STREAMING |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


def logits_without_sound(model, ids):
    """The whole model adds a frame of sound to each token, so this runs the decoder alone."""
    delay = torch.tensor([float(model.config.default_num_delay_tokens)])
    condition = model.model.time_embedding(delay)[None]
    return model.lm_head(model.model.language_model(input_ids=ids, t_cond=condition)[0])


ROWS = {
    "voxtral": Row(
        "VoxtralForConditionalGeneration",
        {"text_config": text(model_type="llama", head_dim=32), "audio_config": PAIRWISE},
        "tekken",
        differs={"projector": "the reference stacks four frames, whatever the config says"},
        senses=("audio",),
        flags=("--allow-loss", "audio_frames"),
    ),
    "realtime": Row(
        "VoxtralRealtimeForConditionalGeneration",
        {"text_config": text(head_dim=32), "audio_config": STREAMING}
        | {"default_num_delay_tokens": 5},
        "tekken",
        prepare=add_tokens("[STREAMING_PAD]", "[STREAMING_WORD]"),
        differs={"mistral3.attention.sliding_window": "ours records why a context may be capped"},
        expected=logits_without_sound,
        senses=("stream",),
        back=False,
    ),
}
