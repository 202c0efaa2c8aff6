from catalog import Row
from catalog.granite import GRANITE

VISION = {"model_type": "siglip_vision_model", "hidden_size": 64, "intermediate_size": 48}
# The reference needs a layer for each Q-Former.
VISION |= {"num_hidden_layers": 6, "num_attention_heads": 2, "image_size": 32, "patch_size": 4}
Q_FORMER = {"model_type": "blip_2_qformer", "num_hidden_layers": 1, "intermediate_size": 32}
SETTINGS = {
    "text_config": GRANITE | {"model_type": "granite", "num_hidden_layers": 7},
    "vision_config": VISION | {"vision_use_head": False},
    "qformer_config": Q_FORMER,
    "deepstack_layer_map": [[-2, 2], [-1, 0]],
    "spatial_target_layers": [3, 4, 5, 6],
    "downsample_rate": "2/4",
    "image_grid_pinpoints": [[32, 64], [64, 64]],
    "vision_feature_select_strategy": "full",
}

ROWS = {
    "granite": Row("Granite4VisionForConditionalGeneration", SETTINGS, senses=("image",)),
}
