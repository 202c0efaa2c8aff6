import tiny_models as tiny
import torch

from catalog import Row, add_tokens, noise
from catalog.nemotron_h import MOE

ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
ENCODER |= {"num_attention_heads": 2, "num_mel_bins": 16}
DIARIZATION = {
    "model_type": "nemotron3_diarization",
    "audio_config": ENCODER,
    "head_config": {"hidden_size": 16, "audio_hidden_size": 32},
    "streaming_config": {"speaker_cache_length": 188},
    "chunk_length": 500,
    "chunk_left_context": 50,
    "chunk_right_context": 50,
}
# The same in NeMo's terms, which the published config has too, and the reference reads.
NEMO = {"d_model": 32, "ff_expansion": 2, "n_layers": 1, "n_heads": 2, "feat_in": 16}
NEMO |= {"self_attention_model": "rope", "subsampling_factor": 8}
CACHE = {"num_spks": 8, "spkcache_sil_frames_per_spk": 1, "pred_score_threshold": 0.25}
CACHE |= {"scores_boost_latest": 0.05, "strong_boost_rate": 0.75, "weak_boost_rate": 1.5}
CACHE |= {"min_pos_scores_rate": 0.5, "use_learnable_sil_emb": True}
SETTINGS = {
    "text_config": MOE | {"model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"]},
    "audio_config": {"asr_config": ENCODER, "diarization_config": DIARIZATION},
    "word_timestamp_config": ENCODER | {"vocab_size": 8, "blank_token_id": 7},
    "audio_token_id": 640,
    "pe_encoder_config": {
        "asr_encoder_type": "transformer",
        "asr_normalize_type": "per_feature",
        "asr_encoder_cfg": NEMO | {"rotary_fraction": 0.5},
        "diarization_model_cfg": {
            "encoder": NEMO,
            "high_resolution": True,
            "sortformer_modules": CACHE,
        },
    },
}


def as_nemo_exports(folder):
    """With the mel filters, a head for training, and each layer's experts in two tensors."""

    def change(weights):
        for layer in (1, 3):
            experts = f"llm.model.layers.{layer}.mixer.experts"
            for single, fused in [("up_proj", "gate_and_up_projs"), ("down_proj", "down_projs")]:
                each = [weights.pop(f"{experts}.{index}.{single}.weight").T for index in range(4)]
                weights[f"{experts}.{fused}"] = torch.stack(each)
        shapes = {
            "preprocessor.featurizer.fb": [1, 16, 257],
            "preprocessor.featurizer.window": [400],
            "encoder.diarization_model.sortformer_modules.hidden_to_spks.weight": [8, 32],
        }
        return weights | {f"perception.{n}": noise(n, shape).abs() for n, shape in shapes.items()}

    tiny.edit_weights(folder, change)
    add_tokens("<spk:0>", "<ev:laughter>", "<sty:stt:whisper>")(folder)


ROWS = {
    "transcribe": Row(
        "Nemotron3_5TranscribeForConditionalGeneration",
        SETTINGS,
        prepare=as_nemo_exports,
        senses=("audio",),
        differs={"a.fusion.spk_kernel": "the reference works out these sinusoids in F32"},
    ),
    "without_filters": Row(
        "Nemotron3_5TranscribeForConditionalGeneration",
        SETTINGS,
        senses=("audio",),
        differs={"projector": "transformers saves no mel filters, and the reference makes none"},
    ),
}
