from catalog import Row
from catalog.inkling2 import END_OF_TURN, LOOPED, TEXT

VISION = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "patch_size": 4}
VISION |= {"posemb_grid_size": 5, "projection_hidden_dim": 48, "text_hidden_size": 64}

ROWS = {
    name.lower(): Row(
        f"{name}ForConditionalGeneration",
        {"text_config": settings, "vision_config": VISION | {"projector_bias": has_bias}},
        differs=END_OF_TURN,
        senses=("image",),
        back=False,
    )
    for name, settings, has_bias in [("Inkling2", TEXT, False), ("Inkling2Loop", LOOPED, True)]
}
