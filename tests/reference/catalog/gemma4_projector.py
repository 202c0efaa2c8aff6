from catalog import Row, noise
from catalog.gemma4 import DENSE, EMBEDDING, EXPERTS

VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 4}
VISION |= {"position_embedding_size": 32}
AUDIO = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
AUDIO |= {"subsampling_conv_channels": [128, 4], "output_proj_dims": 48}
PATCHES = {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 16}
SEES_AHEAD = {"use_bidirectional_attention": "vision"}
SOFTPLUS = {"*.per_dim_scale.weight": "the last bit of torch's softplus depends on the processor"}


def set_buffers(model):
    """Bounds that clip some values, and statistics in place of uninitialized memory."""
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.fill_((2 + noise(name, ()) / 4) * (1 if name.endswith("max") else -1))
        elif name.endswith(("std_bias", "std_scale")):
            buffer.copy_(1 + noise(name, buffer.shape) / 4)


ROWS = {
    "vision-and-audio": Row(
        "Gemma4ForConditionalGeneration",
        {
            "text_config": DENSE | SEES_AHEAD,
            "vision_config": VISION | {"use_clipped_linears": True},
            "audio_config": AUDIO,
        },
        "gemma4",
        adjust=set_buffers,
        differs=SOFTPLUS,
        senses=("image", "audio"),
    ),
    "vision": Row(
        "Gemma4ForConditionalGeneration",
        {"text_config": EXPERTS | SEES_AHEAD, "vision_config": VISION | {"standardize": True}},
        "gemma4",
        adjust=set_buffers,
        senses=("image",),
    ),
    "unified": Row(
        "Gemma4UnifiedForConditionalGeneration",
        {
            "text_config": DENSE | SEES_AHEAD | {"hidden_size_per_layer_input": 0},
            "vision_config": PATCHES,
            "audio_config": {},
        },
        "gemma4",
        senses=("image", "audio"),
    ),
    "embedding": Row(
        "EmbeddingGemma2Model",
        {"text_config": EMBEDDING, "vision_config": VISION, "audio_config": AUDIO},
        "gemma4",
        adjust=set_buffers,
        differs=SOFTPLUS,
        inexact="llama.cpp takes GELU from a table of f16",
        output="embeddings",
        senses=("image", "audio"),
        back=False,
    ),
}
