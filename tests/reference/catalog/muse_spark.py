from catalog import Row
from catalog.muse_glimmer import MUSE, SETTINGS, TEXT

EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5}
EXPERTS |= {"moe_hidden_size": 32, "moe_intermediate_size": 64}
AUDIO = {"num_hidden_layers": 2, "depths": [1, 2], "hidden_sizes": [16, 32]}
AUDIO |= {"patch_sizes": [16, 10], "out_hidden_size": 64}

ROWS = {
    "muse-spark": Row(
        "MuseSparkForConditionalGeneration",
        SETTINGS | {"text_config": TEXT | EXPERTS, "audio_config": AUDIO},
        differs={"blk.*_resid_*": "ours are rounded once, and do not depend on the processor"},
        senses=("image", "audio"),
        **MUSE,
    )
}
